"""obstore's clients for a bucket, set up from the environment and from AWS's and Google's files.

A `StorageError` from here has two arguments, a reason and a remedy, to which `Bucket` adds the location.
"""

import functools
import os
import re
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from rlstash.errors import StorageError, import_extra
from rlstash.storage.bucket_google import google_settings


class _Cloud(NamedTuple):
    store: str  # obstore's class
    prefix: str  # of its environment variables
    settings: str  # what to check if they are unusable


_GOOGLE_SETTINGS = (
    "the GOOGLE_* variables. GOOGLE_SERVICE_ACCOUNT takes only a service account's key, and any other file of "
    "credentials goes in GOOGLE_APPLICATION_CREDENTIALS"
)
_CLOUDS = {
    "s3": _Cloud("S3Store", "AWS_", "the AWS_* variables and the profile"),
    "gs": _Cloud("GCSStore", "GOOGLE_", _GOOGLE_SETTINGS),
    "az": _Cloud("AzureStore", "AZURE_", "the AZURE_* variables, such as AZURE_STORAGE_ACCOUNT_NAME"),
}
_PREFIXES = tuple(cloud.prefix for cloud in _CLOUDS.values())
# obstore stops reading these from the environment once it is given any of them.
_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "read_timeout",
    "timeout",
    "proxy_url",
    "proxy_ca_certificate",
    "proxy_excludes",
)
_REQUEST_TIMEOUT = "1day"  # obstore's own 30 s for a whole request would fail a pack on a slow link
_KEY_LIFETIME = timedelta(minutes=10)  # boto renews keys that have less left, so its keys last at least this long


class Clients(NamedTuple):
    usual: Any
    upload: Any  # the wait for a reply starts before the body is sent, so this one waits longer

    def __repr__(self) -> str:
        return "<clients>"  # their own would show credentials


def connect(scheme: str, bucket: str) -> Clients:
    """They are shared while the environment stays the same, so that an unpickled handle costs no new connections."""
    return _shared_clients(scheme, bucket, _hash_of_variables())


def forget_all() -> None:
    """Have `connect` look for credentials afresh."""
    _shared_clients.cache_clear()


def _hash_of_variables() -> int:
    """A hash, since their values must not show in a traceback."""
    return hash(frozenset((name, os.environ[name]) for name in os.environ if name.startswith(_PREFIXES)))


@functools.lru_cache(maxsize=32)
def _shared_clients(scheme: str, bucket: str, hash_of_variables: int) -> Clients:
    cloud = _CLOUDS[scheme]
    store = getattr(import_extra("obstore.store", "cloud"), cloud.store)
    try:
        options = _client_options(scheme)
        settings = _own_settings(scheme)
        settings["retry_config"] = {"max_retries": 0}  # `Bucket` retries
        usual = store(bucket, client_options={"read_timeout": "30s", **options}, **settings)
        upload = store(bucket, client_options={"read_timeout": "15min", **options}, **settings)
    except (ImportError, StorageError):
        raise
    except Exception as error:
        reason = f"the settings are unusable ({type(error).__name__})"
        raise StorageError(reason, f"Check {cloud.settings}.") from None
    return Clients(usual, upload)


def _own_settings(scheme: str) -> dict[str, Any]:
    if scheme == "s3":
        return aws_settings()
    return google_settings() if scheme == "gs" else {}


def _client_options(scheme: str) -> dict[str, str]:
    options = {"timeout": _REQUEST_TIMEOUT}
    for name in _CLIENT_OPTIONS:
        if value := os.environ.get(_CLOUDS[scheme].prefix + name.upper()):
            options[name] = value
    certificates = os.environ.get("AWS_CA_BUNDLE")
    if scheme == "s3" and certificates:
        options["root_certificate"] = Path(certificates).expanduser().read_text()
    return options


def aws_settings() -> dict[str, Any]:
    """Return what obstore would not find by itself: profiles, single sign-on and the rest of boto's search for keys."""
    settings: dict[str, Any] = {"disable_bulk_delete": True}  # not every S3 server has the bulk call
    endpoint = _endpoint_in_variables()
    config_file = os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    if _needs_keys() or os.path.isfile(config_file):
        session = import_extra("botocore.session", "cloud").Session()
        profile = session.get_scoped_config()  # which raises if there is no such profile
        endpoint = endpoint or _endpoint_in_profile(session, profile)
        if region := os.environ.get("AWS_REGION") or session.get_config_variable("region"):
            settings["region"] = region
        if _needs_keys():
            settings["credential_provider"] = _credential_provider(session)
    if endpoint:
        if not re.fullmatch(r"https?://\S+", endpoint):
            raise StorageError("the endpoint is not a URL", "Write AWS_ENDPOINT_URL as https://host:port.")
        settings["endpoint"] = endpoint
    return settings


def _endpoint_in_variables() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT")


def _endpoint_in_profile(session: Any, profile: dict[str, Any]) -> str | None:
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    endpoint: str | None = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
    return endpoint


def _needs_keys() -> bool:
    is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1", "yes")
    return not is_anonymous and not os.environ.get("AWS_ACCESS_KEY_ID")


def _credential_provider(session: Any) -> Any:
    if session.get_credentials() is None:
        remedy = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or AWS_SKIP_SIGNATURE=true."
        raise StorageError("no AWS credentials were found", remedy)
    return import_extra("obstore.auth.boto3", "cloud").Boto3CredentialProvider(session, ttl=_KEY_LIFETIME)
