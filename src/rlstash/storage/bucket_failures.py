"""What a failed request to a bucket means, and what can safely be said of it.

obstore's and boto's messages can quote credentials, so only a status, a code and a server's name are taken from them.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from rlstash.errors import StorageError

_NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound")
_NO_FILE_CODES = ("NoSuchKey", "BlobNotFound", "PathNotFound")
_TEMPORARY_CODES = (
    "ConditionalRequestConflict",
    "IncompleteBody",
    "KMS.DependencyTimeoutException",
    "KMS.KMSInternalException",
    "KMS.KeyUnavailableException",
    "OperationAborted",
    "RequestTimeout",
)
_TOO_FAST = re.compile("Throttl|SlowDown|TooManyRequests|RequestLimitExceeded")  # such codes can come with a 400
_TEMPORARY_STATUSES = (404, 408, 429)  # a 404 that names no cause may be a gateway's, while its server restarts
_PREFIXES = {"GCS": "GOOGLE", "MicrosoftAzure": "AZURE"}  # of the variables, by obstore's name for the cloud
_DENIED_STATUSES = (401, 403)
_FIRST_SERVER_ERROR = 500
_NOT_IMPLEMENTED = 501
_PAST_THE_END = 416


class Cause(Enum):
    TEMPORARY = auto()  # the same request may work next time
    MISSING = auto()  # no file has the name
    TAKEN = auto()  # a file has the name already
    PAST_THE_END = auto()  # the file ends before the range starts
    DENIED = auto()
    OTHER = auto()


class Failure(NamedTuple):
    reason: str
    remedy: str
    cause: Cause = Cause.OTHER


class NoToken(Exception):
    """From a provider of credentials. obstore passes on only its text, from which `diagnose` reads it back."""

    def __init__(self, code: str, may_pass: bool) -> None:
        super().__init__(f"no token for {'now' if may_pass else 'good'}: {code}")


def is_failure(error: BaseException) -> bool:
    """Say whether the request failed. A missing extra, or a KeyboardInterrupt, is not its failure."""
    if isinstance(error, Exception):
        return not isinstance(error, ImportError)
    return type(error).__name__ == "PanicException"  # Rust's, at a setting that cannot go into a request


def diagnose(error: BaseException) -> Failure:
    if isinstance(error, StorageError):  # from `bucket_clients`, which gives a reason and a remedy
        return Failure(*error.args)
    clues = _Clues(error)
    return _without_a_token(clues) or _expected(clues) or _refusal(clues) or _without_a_reply(clues)


class _Clues:
    """obstore has few classes of error, so the rest is read from its message."""

    def __init__(self, error: BaseException) -> None:
        self.kind = type(error).__name__
        self.text = str(error)
        self.status = int(self._find(r"returned non-2xx status code: (\d+)") or 0)  # 0 if there is none
        self.code = self._find(r"<Code>([\w.]{1,64})</Code>")
        self.server = self._find(r"Error performing [A-Z]+ https?://(?:[^/\s]*@)?([^/?\s]+)") or "the server"
        self.answer = f"{self.server} answered {self.status} {self.code}".strip()

    def _find(self, pattern: str) -> str:
        match = re.search(pattern, self.text)
        return match[1] if match else ""


def _without_a_token(clues: _Clues) -> Failure | None:
    found = re.search(r"NoToken\W+no token for (now|good): (\w{1,64})", clues.text)
    if found is None:
        return None
    reason = f"the credentials gave no access token ({found[2]})"
    if found[1] == "now":
        return Failure(reason, "Check their token server and the network, then try again.", Cause.TEMPORARY)
    return Failure(reason, "Check or renew them, and the file or the account that they name.", Cause.DENIED)


def _expected(clues: _Clues) -> Failure | None:
    """What happens even when every setting is right."""
    if clues.code in _NO_BUCKET_CODES:  # first, since it comes as a 404 too
        return Failure("the bucket does not exist", "Create it, or check its name and the endpoint.")
    if clues.kind == "FileNotFoundError" and (clues.code in _NO_FILE_CODES or not clues.status):
        return Failure("it was deleted meanwhile", "Try again.", Cause.MISSING)
    if clues.code in _TEMPORARY_CODES or _TOO_FAST.search(clues.code) or is_temporary(clues.status):
        return Failure(clues.answer, "Check the endpoint and the service, then try again.", Cause.TEMPORARY)
    if clues.kind in ("AlreadyExistsError", "PreconditionError"):
        return Failure(clues.answer, "Try again.", Cause.TAKEN)
    return None


def is_temporary(status: int) -> bool:
    return status in _TEMPORARY_STATUSES or (status >= _FIRST_SERVER_ERROR and status != _NOT_IMPLEMENTED)


def _refusal(clues: _Clues) -> Failure | None:
    if clues.code.startswith("KMS."):
        return Failure(clues.answer, "Check the bucket's encryption key, and who may use it.")
    if clues.status in _DENIED_STATUSES or "Token" in clues.code or clues.kind == "UnauthenticatedError":
        reason = clues.answer if clues.status else "the credentials could not be renewed"
        return Failure(reason, "Check the credentials and what they permit.", Cause.DENIED)
    if clues.status == _NOT_IMPLEMENTED:
        return Failure(clues.answer, "The server must support conditional writes: upgrade it.")
    remedy = "Check the region (AWS_REGION) and the endpoint."
    if clues.status == _PAST_THE_END:
        return Failure(clues.answer, remedy, Cause.PAST_THE_END)
    if clues.status:
        return Failure(clues.answer, remedy)
    if "redirect" in clues.text:
        return Failure("the bucket is in another region", remedy)
    return None


def _without_a_reply(clues: _Clues) -> Failure:
    if "builder error" in clues.text:
        prefix = next((prefix for name, prefix in _PREFIXES.items() if f"Generic {name} error" in clues.text), "AWS")
        return Failure("the endpoint is not HTTPS", f"To allow plain HTTP, set {prefix}_ALLOW_HTTP=true.")
    if clues.kind == "InvalidPathError" or "Could not parse path" in clues.text:
        return Failure("a name holds '//', '..' or a control character", "Rename it.")
    if clues.kind in ("GenericError", "ConnectionError"):
        reason = f"no whole reply came from {clues.server}"
        return Failure(reason, "Check the endpoint, its certificate and the network.", Cause.TEMPORARY)
    return Failure(f"the client failed with {clues.kind}", "Check the cloud's environment variables.")
