"""Application default credentials that need google-auth, against a token server on loopback."""

import ipaddress
import json
import ssl
import traceback
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rlstash.errors import StorageError
from rlstash.storage import bucket, bucket_clients, locate
from servers import NOWHERE, Proxy, serving

IMPERSONATION = "/v1/projects/-/serviceAccounts/trainer@lab.invalid:generateAccessToken"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A file with a key and its certificate, since google-auth impersonates only over HTTPS."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=tokens")
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path = tmp_path_factory.mktemp("tls") / "tokens.pem"
    path.write_bytes(private + builder.sign(key, hashes.SHA256()).public_bytes(pem))
    return path


def grant(request, seconds=3600):
    if request.path == IMPERSONATION:
        expiry = datetime.now(UTC) + timedelta(seconds=seconds)
        reply = {"accessToken": "trainers-token", "expireTime": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}
    else:
        reply = {"access_token": "own-token", "expires_in": seconds}
    return 200, json.dumps(reply).encode()


@pytest.fixture
def tokens(certificate, monkeypatch):
    server = Proxy()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.url = server.url.replace("http:", "https:")
    server.fault = grant
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(server):
        yield server


@pytest.fixture
def google(monkeypatch, tmp_path):
    """A bucket's server that takes any deletion."""
    bucket_clients.forget_all()
    monkeypatch.setattr(bucket, "_LONGEST_PAUSE", 0.001)
    with serving(Proxy()) as server:
        server.fault = lambda request: (200, b"")
        monkeypatch.setenv("GOOGLE_BASE_URL", server.url)
        monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
        yield server


def write_credentials(folder, url, kind="federated", name="credentials.json"):
    (folder / "identity").write_text("hunter2-identity")
    federated = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{url}/token",
        "credential_source": {"file": str(folder / "identity")},
    }
    # A plain "authorized_user" would be renewed at Google's own server, whatever the file says.
    user = {
        "type": "external_account_authorized_user",
        "token_url": f"{url}/token",
        "refresh_token": "hunter2-identity",
        "client_id": "client",
        "client_secret": "hunter2-secret",
    }
    impersonation = {"service_account_impersonation_url": url + IMPERSONATION}
    kinds = {
        "federated": federated,
        "federated, impersonating": federated | impersonation,
        "user": user,
        "user, impersonating": {"type": "impersonated_service_account", "source_credentials": user} | impersonation,
    }
    (folder / name).write_text(json.dumps(kinds[kind]))


def refusal(match):
    with pytest.raises(StorageError, match=match) as caught:
        locate("gs://lab/run").delete("file")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("kind", ["federated", "federated, impersonating", "user", "user, impersonating"])
def test_requests_carry_the_token_that_the_credentials_are_exchanged_for(google, tokens, tmp_path, kind):
    write_credentials(tmp_path, tokens.url, kind)
    for name in "ab":
        locate("gs://lab/run").delete(name)
    exchange, *impersonations = tokens.requests
    assert ["hunter2-identity"] in parse_qs(exchange.body.decode()).values()
    expected = "Bearer own-token"
    if kind.endswith("impersonating"):
        (impersonation,) = impersonations
        assert impersonation.headers["authorization"] == expected
        assert b"cloud-platform" in impersonation.body
        expected = "Bearer trainers-token"
    assert [request.headers["authorization"] for request in google.requests] == [expected] * 2


def test_gclouds_own_file_is_found(google, tokens, tmp_path, monkeypatch):
    folder = tmp_path / ".config" / "gcloud"
    folder.mkdir(parents=True)
    write_credentials(folder, tokens.url, "user, impersonating", "application_default_credentials.json")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", "")  # else google-auth would ask a real gcloud for the project
    locate("gs://lab/run").delete("file")
    assert google.requests[0].headers["authorization"] == "Bearer trainers-token"


def test_a_token_is_renewed_when_it_has_expired(google, tokens, tmp_path):
    write_credentials(tmp_path, tokens.url)
    tokens.fault = lambda request: grant(request, seconds=-1)
    storage = locate("gs://lab/run")
    storage.delete("file")
    (tmp_path / "identity").write_text("rotated")
    storage.delete("file")
    assert b"subject_token=rotated" in tokens.requests[-1].body


@pytest.mark.parametrize(
    ("kind", "path", "error", "code"),
    [
        ("federated", "/token", {"error": "invalid_grant", "error_description": "hunter2"}, "invalid_grant"),
        (
            "user, impersonating",
            IMPERSONATION,
            {"error": {"code": 403, "message": "hunter2", "status": "PERMISSION_DENIED"}},
            "PERMISSION_DENIED",
        ),
    ],
)
def test_a_refusal_says_why_and_is_not_retried(google, tokens, tmp_path, kind, path, error, code):
    write_credentials(tmp_path, tokens.url, kind)
    tokens.fault = lambda request: (403, json.dumps(error).encode()) if request.path == path else grant(request)
    refusal(rf"gave no access token \({code}\)\. Check or renew them")
    assert [request.path for request in tokens.requests].count(path) == 1
    assert google.requests == []


@pytest.mark.parametrize("fault", ["lost request", (503, b"<html>busy</html>")], ids=str)
def test_a_token_server_that_fails_for_a_while_goes_unnoticed(google, tokens, tmp_path, fault):
    write_credentials(tmp_path, tokens.url)
    tokens.fault = lambda request: fault if len(tokens.requests) < 3 else grant(request)
    locate("gs://lab/run").delete("file")
    assert len(google.requests) == 1


def test_a_token_server_that_is_down(google, tokens, tmp_path):
    write_credentials(tmp_path, f"https://{NOWHERE}")
    refusal(r"gave no access token \(TransportError\), 10 times")


@pytest.mark.parametrize("text", ["hunter2", '{"type": "hunter2"}', '{"type": "external_account"}'])
def test_an_unusable_file_is_named(google, tmp_path, text):
    (tmp_path / "credentials.json").write_text(text)
    refusal(r"credentials\.json' are unusable.*gcloud auth")


def test_credentials_in_the_wrong_variable(google, tokens, tmp_path, monkeypatch):
    write_credentials(tmp_path, tokens.url)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", (tmp_path / "credentials.json").read_text() + "hunter2")
    refusal("credentials in GOOGLE_APPLICATION_CREDENTIALS are unusable")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", str(tmp_path / "credentials.json"))
    refusal("any other file of credentials goes in GOOGLE_APPLICATION_CREDENTIALS")
