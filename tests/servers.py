"""Real servers on loopback: MinIO, a proxy that breaks its traffic, Azurite, and a Ray cluster. A pytest plugin."""

import atexit
import base64
import email.utils
import hmac
import http.client
import http.server
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

KEY, SECRET, BUCKET = "dummy-key-id", "dummy-secret-key", "test"
AZURE_ACCOUNT, AZURE_KEY = "dummy", "ZHVtbXk="

# Bound and never listening: connections to it are refused, and nothing else can take the port.
_nowhere = socket.socket()
_nowhere.bind(("127.0.0.1", 0))
atexit.register(_nowhere.close)
NOWHERE = f"127.0.0.1:{_nowhere.getsockname()[1]}"

# No test may use the developer's accounts, or look for a cloud's metadata service. Child processes inherit this.
for _name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_", "AZURE_", "RAY_"))]:
    del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID=KEY,
    AWS_SECRET_ACCESS_KEY=SECRET,
    AWS_ALLOW_HTTP="true",
    AWS_ENDPOINT_URL=f"http://{NOWHERE}",
    AWS_METADATA_ENDPOINT=f"http://{NOWHERE}",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    GOOGLE_BASE_URL=f"http://{NOWHERE}",
    # A key that needs no token. GOOGLE_SKIP_SIGNATURE is not enough: a put still asks the metadata service for one.
    GOOGLE_SERVICE_ACCOUNT_KEY='{"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true}',
    GCE_METADATA_HOST=NOWHERE,
    GCE_METADATA_ROOT=NOWHERE,
    GCE_METADATA_IP=NOWHERE,
    AZURE_STORAGE_ENDPOINT=f"http://{NOWHERE}",
    AZURE_STORAGE_ACCOUNT_NAME=AZURE_ACCOUNT,
    AZURE_STORAGE_ACCOUNT_KEY=AZURE_KEY,
    IDENTITY_ENDPOINT=f"http://{NOWHERE}",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # else Ray asks the network for a routable address; it applies to Linux too
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL=f"http://{NOWHERE}",
)


def _installed(name, folder, command):
    """Return a program in that folder of .tools, or else on the PATH."""
    tools = Path(__file__).parents[1] / ".tools" / folder
    program = shutil.which(name, path=f"{tools}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed: {command}")
    return program


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A running MinIO with an empty bucket. Gives a boto3 client, and points the AWS variables at it."""
    program = _installed("minio", "minio/bin", "make minio")
    import boto3

    folder = tmp_path_factory.mktemp("minio")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with (folder / "log").open("w") as log:
        command = [program, "server", folder / "data", "--address", address, "--quiet"]
        server = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
            deadline = time.monotonic() + 60
            while not _ready(address):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, "MinIO did not start"
                time.sleep(0.1)
            client = boto3.Session().client("s3", region_name="us-east-1")
            client.create_bucket(Bucket=BUCKET)
            yield client
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder / "data", ignore_errors=True)


def _ready(address):
    connection = http.client.HTTPConnection(address, timeout=10)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@pytest.fixture
def s3(minio):
    """The URL of an unused location in MinIO."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"


@pytest.fixture
def proxy(minio, monkeypatch):
    """A `Proxy` in front of MinIO, which locations made from now on go through."""
    with serving(Proxy(minio.meta.endpoint_url.removeprefix("http://"))) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """The endpoint of a running Azurite, the emulator of Azure's blob service, with an empty container."""
    program = _installed("azurite-blob", "azurite/node_modules/.bin", "make azurite")
    command = [program, "--disableTelemetry", "--blobHost", "127.0.0.1", "--blobPort", "0"]
    command += ["--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
    settings = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    folder = tmp_path_factory.mktemp("azurite")
    with subprocess.Popen(command, cwd=folder, env=settings, stdout=subprocess.PIPE, text=True) as server:
        try:
            ready = next((line for line in server.stdout if "successfully listens on" in line), None)
            assert ready, "Azurite did not start"
            address = ready.rpartition("http://")[2].strip()
            _create_container(address)
            yield f"http://{address}/{AZURE_ACCOUNT}"
        finally:
            server.kill()


def _create_container(address):
    """obstore cannot, so the request is signed here."""
    path = f"/{AZURE_ACCOUNT}/{BUCKET}"
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    absent_headers = [""] * 11
    own_headers = [f"{name}:{value}" for name, value in headers.items()]
    signed = "\n".join(["PUT", *absent_headers, *own_headers, f"/{AZURE_ACCOUNT}{path}", "restype:container"])
    signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), signed.encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{signature}"
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("PUT", f"{path}?restype=container", headers=headers)
        assert connection.getresponse().status == 201


@pytest.fixture
def az(azurite, monkeypatch):
    """The URL of an unused location in Azurite. Mark a test that uses it `azurite`."""
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", azurite)
    monkeypatch.setenv("AZURE_ALLOW_HTTP", "true")
    return f"az://{BUCKET}/{uuid.uuid4().hex[:12]}"


@contextmanager
def private_ray():
    """Give Ray a home of its own. Enter it before Ray is started in any way, also by a library or a child process."""
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, pytest.MonkeyPatch.context() as patch:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # else Ray probes the clouds' metadata services
        Path(home, "ray").mkdir()
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")  # a full host is no reason to kill these small workers
        yield patch


@pytest.fixture(scope="module")
def cluster(request):
    """A Ray cluster that this process has joined: one node with the resource "head", one with "spare" and a GPU.

    Ray only counts GPUs, so none is needed.
    """
    with suppress(pytest.skip.Exception):
        request.getfixturevalue("minio")  # first, so that the workers inherit its address
    with private_ray() as patch:
        import ray
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        try:
            previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as for a node that a script starts with `&`
            try:
                nodes.add_node(resources={"head": 1}, include_dashboard=False, node_ip_address="127.0.0.1")
            finally:
                signal.signal(signal.SIGINT, previous)
            nodes.add_node(resources={"spare": 1}, num_gpus=1, node_ip_address="127.0.0.1")
            patch.setenv("RAY_ADDRESS", nodes.address)
            ray.init(log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


class Request(NamedTuple):
    method: str
    path: str
    headers: dict  # by lower-case name
    body: bytes


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on, unless `fault(request)` gives a (status, body) to answer with, or names a fault:

    - "busy": a 503 in place of the request, and "late 503": in place of the reply;
    - "lost request", "lost reply": the connection closes before, or after, the server has acted;
    - "cut": it closes halfway through the reply's body;
    - "short": half of the body comes, under a length that agrees with it;
    - "unconditional": `If-None-Match` is dropped;
    - "small page": a listing asks the server for 10 names, not 1,000.
    """

    request_queue_size = 128

    def __init__(self, upstream=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.requests, self.faults, self.downloads = [], [], []  # the last holds the size of each reply

    def fail(self, *faults, method=None):
        """Give the next requests, or the next of one method, these faults in turn."""
        left = list(faults)
        self.fault = lambda request: left.pop(0) if left and method in (None, request.method) else None

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # clients get killed
            super().handle_error(request, address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, size = self.server, int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(size))
        proxy.requests.append(request._replace(body=request.body[:1024]))
        if fault := proxy.fault(request):
            proxy.faults.append(fault)
        self.close_connection = fault in ("lost request", "lost reply", "cut")
        if isinstance(fault, tuple):
            return self.answer(fault[0], {}, fault[1])
        if fault == "lost request" or len(request.body) < size:
            return None
        if fault != "busy":
            status, headers, body = self.forward(request, fault)
        if fault in ("busy", "late 503"):
            return self.answer(503, {}, b"<Error><Code>SlowDown</Code></Error>")
        if fault == "short" and status in (200, 206):
            body = body[: len(body) // 2]
            headers["content-length"] = str(len(body))
        if fault == "cut":
            body = body[: len(body) // 2]
        return None if fault == "lost reply" else self.answer(status, headers, body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, request, fault):
        headers = dict(request.headers)
        if fault == "unconditional" and "if-none-match" in headers:
            del headers["if-none-match"]
            headers = _signed_again(request, headers)
        if fault == "small page":
            request = request._replace(path=f"{request.path}&max-keys=10")
            headers = _signed_again(request, headers)
        connection = http.client.HTTPConnection(self.server.upstream)
        try:
            with suppress(ConnectionError):  # MinIO refuses a put without waiting for its body
                connection.request(request.method, request.path, request.body, headers)
            reply = connection.getresponse()
            return reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read()
        finally:
            connection.close()

    def answer(self, status, headers, body):
        self.server.downloads.append(len(body))
        self.send_response_only(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _signed_again(request, headers):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    fresh = AWSRequest(request.method, f"http://{headers['host']}{request.path}", {}, request.body)
    S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(fresh)
    return {"host": headers["host"], **fresh.headers}


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
