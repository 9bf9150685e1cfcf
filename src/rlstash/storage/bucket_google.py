"""Google credentials of the types that obstore cannot use, such as workload identity federation, through google-auth.

A `StorageError` from here has a reason and a remedy, as one from `bucket_clients` has.
"""

import functools
import json
import os
import re
import sys
from collections.abc import Callable
from datetime import UTC
from pathlib import Path
from typing import Any

from rlstash.errors import StorageError, import_extra
from rlstash.storage.bucket_failures import NoToken, is_temporary

_OBSTORES_TYPES = ("service_account", "authorized_user")
_PREFERRED_VARIABLES = (
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
)
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# Without a key, obstore reads the default credentials' file even when it has a provider, and fails at the type.
_EMPTY_KEY = json.dumps({"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True})
_REFUSAL_CODE = re.compile(r"""(?:Error code |"error": *"|"status": *"|^\(')([a-z]+_[a-z_]+|[A-Z_]+)\b""")


def google_settings() -> dict[str, Any]:
    """Return a provider of tokens, if the application default credentials need one."""
    if any(os.environ.get(name) for name in _PREFERRED_VARIABLES):
        return {}
    path = _credentials_file()
    if path is None:
        return {}
    try:
        kind = json.loads(path.read_bytes())["type"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _unusable(path, error) from None
    if kind in _OBSTORES_TYPES:
        return {}
    send = import_extra("google.auth.transport.requests", "cloud").Request()
    provider = functools.partial(_token, _credentials(path), send)
    return {"service_account_key": _EMPTY_KEY, "credential_provider": provider}


def _credentials_file() -> Path | None:
    if named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Path(named)
    usual = os.path.expandvars("%APPDATA%/gcloud") if sys.platform == "win32" else "~/.config/gcloud"
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser(usual)
    path = os.path.join(folder, "application_default_credentials.json")
    return Path(path) if os.path.isfile(path) else None


def _credentials(path: Path) -> Any:
    auth = import_extra("google.auth", "cloud")
    try:
        credentials, _ = auth.default()  # with scopes, it would also ask a server for the project's name
    except Exception as error:
        raise _unusable(path, error) from None
    return import_extra("google.auth.credentials", "cloud").with_scopes_if_required(credentials, _SCOPES)


def _unusable(path: Path, error: Exception) -> StorageError:
    # A key is sometimes pasted into the variable in place of its path.
    name = repr(str(path)) if os.path.isfile(path) else "GOOGLE_APPLICATION_CREDENTIALS"
    return StorageError(
        f"the Google credentials in {name} are unusable ({type(error).__name__})",
        "Set GOOGLE_APPLICATION_CREDENTIALS to a file that gcloud made, or run: gcloud auth application-default login",
    )


def _token(credentials: Any, send: Callable[..., Any]) -> dict[str, Any]:
    """obstore calls it whenever the last token is about to expire."""
    statuses = [0]

    def send_and_note(*args: Any, **options: Any) -> Any:
        reply = send(*args, **options)
        statuses.append(reply.status)  # google-auth's errors leave it out
        return reply

    try:
        credentials.refresh(send_and_note)
    except Exception as error:
        kind = type(error).__name__
        code = _REFUSAL_CODE.search(str(error))  # the rest can quote a token
        may_pass = kind == "TransportError" or is_temporary(statuses[-1])
        raise NoToken(code[1] if code else kind, may_pass) from None
    expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
    return {"token": credentials.token, "expires_at": expiry}
