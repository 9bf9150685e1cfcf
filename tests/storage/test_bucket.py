"""What only a bucket can get wrong: credentials, endpoints, forks and a network that fails."""

import io
import os
import pickle
import random
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlstash.errors import StorageError
from rlstash.storage import bucket, bucket_clients, locate
from servers import KEY, NOWHERE, SECRET, Proxy, serving

DATA = bytes(range(256)) * 100
CALLS = {
    "prepare": lambda storage: storage.prepare(),
    "create": lambda storage: storage.create("file", [b"x"]),
    "read": lambda storage: storage.read("file"),
    "read nothing": lambda storage: storage.read("file", 0, 0),
    "read_into": lambda storage: storage.read_into("file", 0, [memoryview(bytearray(1))]),
    "open": lambda storage: storage.open("file"),
    "list": lambda storage: storage.list(),
    "delete": lambda storage: storage.delete("file"),
    "stat": lambda storage: storage.stat("file"),
    "stat the root": lambda storage: storage.stat(""),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(bucket, "_LONGEST_PAUSE", 0.001)


def refusal(call, storage, match):
    """Expect a one-line error that names the location and chains to nothing. Return all that it would print."""
    with pytest.raises(StorageError, match=match) as caught:
        call(storage)
    assert storage.url in str(caught.value)
    assert "\n" not in str(caught.value)
    assert caught.value.__cause__ is caught.value.__context__ is None
    inside = caught.value.__traceback__.tb_next
    return "".join(traceback.TracebackException(StorageError, caught.value, inside, capture_locals=True).format())


def error(status, code, more=""):
    return status, f"<Error><Code>{code}</Code>{more}</Error>".encode()


def test_making_and_unpickling_send_nothing(proxy, s3):
    storage = pickle.loads(pickle.dumps(locate(s3)))
    assert proxy.requests == []
    storage.list()
    assert len(proxy.requests) == 1


@every_call
@pytest.mark.parametrize("url", ["s3://absent", "s3://absent/run"])
def test_a_missing_bucket_never_looks_empty(minio, url, call):
    refusal(call, locate(url), "the bucket does not exist")


@every_call
def test_a_wrong_secret(s3, monkeypatch, call):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
    assert "hunter2" not in refusal(call, locate(s3), "403 SignatureDoesNotMatch. Check the credentials")


def test_secrets_stay_out_of_errors_reprs_and_pickles(proxy, s3, monkeypatch):
    token = "dummy-session-token"
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    storage, shown = locate(s3), ""
    for status in (400, 403, 404, 500):  # S3 quotes the request's headers back
        proxy.fault = lambda request, status=status: error(status, "Refused", str(request.headers))
        shown += "".join(refusal(call, storage, f"{status} Refused") for call in CALLS.values())
    assert token in str(proxy.requests[0].headers)
    shown += f"{storage!r} {vars(storage)} {pickle.dumps(storage)}"
    assert [secret for secret in (KEY, SECRET, token) if secret in shown] == []


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("AWS_ENDPOINT_URL", f"http://{NOWHERE}", f"no whole reply came from {NOWHERE}, 10 times"),
        ("AWS_ENDPOINT_URL", f"http://me:hunter2@{NOWHERE}", f"no whole reply came from {NOWHERE}"),
        ("AWS_ENDPOINT_URL", NOWHERE, "the endpoint is not a URL"),
        ("AWS_ALLOW_HTTP", "false", "set AWS_ALLOW_HTTP=true"),
        ("AWS_SESSION_TOKEN", "hunter2\n", "Check the cloud's environment variables"),
        ("AWS_CA_BUNDLE", "no-such-file.pem", "FileNotFoundError.*Check the AWS_"),
        ("AWS_READ_TIMEOUT", "soon", "Check the AWS_"),
    ],
    ids=["dead", "password", "no scheme", "http", "token", "bundle", "timeout"],
)
def test_a_bad_setting(s3, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    assert "hunter2" not in refusal(CALLS["read"], locate(s3), message)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((301, b""), "AWS_REGION"),
        (error(501, "NotImplemented"), "conditional writes"),
        (error(400, "Odd"), "400 Odd"),
        (error(400, "KMS.DisabledException"), "KMS.DisabledException. Check the bucket's encryption key"),
    ],
)
def test_a_lasting_refusal_is_not_retried(proxy, s3, answer, message):
    proxy.fault = lambda request: answer
    refusal(CALLS["create"], locate(s3), message)
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("code", ["KMS.ThrottlingException", "KMS.KMSInternalException", "ThrottlingException"])
def test_a_busy_key_service_is_waited_for_though_it_answers_400(proxy, s3, code):
    storage = locate(s3)
    for call, expected in (CALLS["create"], None), (CALLS["read"], b"x"):
        proxy.fail(error(400, code), error(400, code))
        assert call(storage) == expected
    assert len(proxy.faults) == 4


def test_a_server_that_ignores_conditions(proxy, s3):
    proxy.fault = lambda request: "unconditional"
    refusal(CALLS["prepare"], locate(s3), "ignores conditional writes")
    assert locate(s3).list() == []


@pytest.fixture
def profiles(proxy, monkeypatch, tmp_path):
    """Keys in files only. The environment's endpoint stays, unless a test removes it."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))

    def write(name, secret=SECRET, config=""):
        (tmp_path / "credentials").write_text(f"[{name}]\naws_access_key_id={KEY}\naws_secret_access_key={secret}\n")
        (tmp_path / "config").write_text(f"[profile {name}]\n{config}\n")

    return write


def test_a_named_profile_gives_keys_and_region(profiles, proxy, s3, monkeypatch):
    profiles("lab", config="region=eu-north-1")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    locate(s3).prepare()
    assert "/eu-north-1/s3/" in proxy.requests[0].headers["authorization"]


@pytest.mark.parametrize("config", ["endpoint_url={}", "services=own\n[services own]\ns3=\n  endpoint_url={}"])
def test_a_profile_gives_the_endpoint(profiles, proxy, monkeypatch, config):
    profiles("default", config=config.format(proxy.url))
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert bucket_clients.aws_settings()["endpoint"] == proxy.url  # no request: were this wrong, it would go to AWS


def test_keys_that_were_renewed_on_disk_are_picked_up(profiles, s3):
    profiles("default", secret="expired-secret")
    storage = locate(s3)
    refusal(CALLS["list"], storage, "403")
    profiles("default")
    assert storage.list() == []


def test_no_credentials_and_no_such_profile(profiles, proxy, s3, monkeypatch):
    refusal(CALLS["list"], locate(s3), "no AWS credentials were found")
    monkeypatch.setenv("AWS_PROFILE", "absent")
    refusal(CALLS["list"], locate(s3), "ProfileNotFound")
    assert proxy.requests == []
    monkeypatch.delenv("AWS_PROFILE")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "true")
    refusal(CALLS["list"], locate(s3), "403 AccessDenied")
    assert "authorization" not in proxy.requests[0].headers


CONFLICT, GATEWAY = error(409, "ConditionalRequestConflict"), (404, b"404 page not found")
FAULTS = ["busy", "late 503", "lost request", "lost reply", CONFLICT, GATEWAY, (429, b"")]


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_create_does_not_lose_to_itself(proxy, s3, fault):
    proxy.fail(fault, fault, None, "short", "cut")  # the last two hit the reading back
    locate(s3).create("file", [DATA[:5], DATA[5:]])
    proxy.fail()
    assert proxy.faults[:2] == [fault, fault]
    assert locate(s3).read("file") == DATA


@pytest.mark.parametrize("fault", FAULTS, ids=str)
@pytest.mark.parametrize("mine", [DATA[:-1] + b"!", DATA[:-1], DATA + b"!"], ids=["same size", "shorter", "longer"])
def test_a_retried_create_does_not_claim_anothers_file(proxy, s3, fault, mine):
    locate(s3).create("file", [DATA])
    proxy.fail(fault)
    with pytest.raises(FileExistsError):
        locate(s3).create("file", [mine])
    assert locate(s3).read("file") == DATA


def test_a_create_whose_outcome_stays_unknown_is_an_error(proxy, s3):
    proxy.fail("lost reply", *[None, "busy"] * 9)
    refusal(CALLS["create"], locate(s3), "503 SlowDown, 10 times")


@pytest.mark.parametrize("fault", [*FAULTS, "cut", "short"], ids=str)
def test_reads_are_retried_and_never_short(proxy, s3, fault):
    storage, target = locate(s3), bytearray(len(DATA))
    storage.create("file", [DATA])
    for call, expected in [
        (lambda: storage.read("file"), DATA),
        (lambda: storage.read("file", 10, 1000), DATA[10:1010]),
        (lambda: storage.read("file", 10, 1 << 20), DATA[10:]),
        (lambda: storage.read_into("file", 0, [memoryview(target)]), len(DATA)),
        (lambda: storage.stat("file").size, len(DATA)),
        (lambda: storage.list(), ["file"]),
    ]:
        proxy.fail(fault, fault)
        assert call() == expected
    assert target == DATA
    proxy.fault = lambda request: fault
    refusal(CALLS["read"], storage, "10 times")


def test_a_stalled_reply_is_given_up_and_asked_for_again(proxy, s3, monkeypatch):
    monkeypatch.setenv("AWS_READ_TIMEOUT", "500ms")
    storage = locate(s3)
    storage.create("file", [DATA])
    with ThreadPoolExecutor(1) as thread:
        stalls = [lambda: reading.exception() or "lost request"]  # holds the first request until the read has ended
        proxy.fault = lambda request: stalls.pop()() if stalls else None
        reading = thread.submit(storage.read, "file")
        assert reading.result() == DATA


def test_retries_leave_the_global_generator_alone(proxy, s3):
    before = random.getstate()
    proxy.fail("busy", "busy")
    assert locate(s3).list() == []
    assert random.getstate() == before


def test_a_listing_of_several_pages(proxy, s3):
    names = sorted(f"{n}/" if n % 7 == 0 else str(n) for n in range(25))
    for name in names:
        locate(s3).create(name + "x" * name.endswith("/"), [b""])
    proxy.requests.clear()
    proxy.fail("small page", "cut", *["small page"] * 3)
    assert sorted(locate(s3).list()) == names
    assert ["continuation-token" in request.path for request in proxy.requests] == [False, True, False, True, True]


def test_a_folder_marker_is_not_listed(minio, s3):
    for key in ("/", "/packs/", "/packs/1"):
        minio.upload_fileobj(io.BytesIO(), "test", s3.removeprefix("s3://test/") + key)
    assert locate(s3).list() == ["packs/"]
    assert locate(s3).list("packs") == ["1"]


FORKS = """
import multiprocessing, sys
from rlstash.errors import StorageError
from rlstash.storage import locate

def child():
    try:
        print(locate(sys.argv[1]).list(), flush=True)
    except StorageError as error:
        print(error, flush=True)

storage = locate(sys.argv[1])
for name in "ab":
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    storage.create(name, [])
print(sorted(storage.list()))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_works_before_the_first_request_and_raises_after_it(s3):
    result = subprocess.run([sys.executable, "-c", FORKS, s3], capture_output=True, text=True, check=True)
    before, after, parent = result.stdout.splitlines()
    assert (before, parent) == ("[]", "['a', 'b']")
    assert "forked" in after
    assert "spawn" in after


@pytest.mark.parametrize(
    ("scheme", "variable", "condition", "taken", "no_file", "no_bucket"),
    [
        ("gs", "GOOGLE_BASE_URL", ("x-goog-if-generation-match", "0"), (412, "Failed"), "NoSuchKey", "NoSuchBucket"),
        (
            "az",
            "AZURE_STORAGE_ENDPOINT",
            ("if-none-match", "*"),
            (409, "BlobAlreadyExists"),
            "BlobNotFound",
            "ContainerNotFound",
        ),
    ],
)
def test_other_clouds_against_canned_answers(monkeypatch, scheme, variable, condition, taken, no_file, no_bucket):
    with serving(Proxy()) as server:
        monkeypatch.setenv(variable, server.url)
        monkeypatch.setenv(variable.partition("_")[0] + "_ALLOW_HTTP", "true")
        storage = locate(f"{scheme}://lab/run")
        server.fail(error(*taken), error(404, no_file), error(404, no_bucket))
        with pytest.raises(FileExistsError):
            storage.create("file", [b"x"])
        with pytest.raises(FileNotFoundError):
            storage.read("file")
        refusal(CALLS["stat"], storage, "the bucket does not exist")
    assert server.requests[0].path.replace("%2F", "/") == "/lab/run/file"
    assert condition in server.requests[0].headers.items()
