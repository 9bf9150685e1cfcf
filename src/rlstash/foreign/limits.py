"""How much a file may ask for, and the errors for files that are not what they claim."""

import errno
import lzma
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, Error, StorageError, UnsupportedFormat

MAX_DEPTH = 200
MAX_LAYERS = 8  # of archives and compression, one inside another
_MAX_CAUSE_LENGTH = 300
_OPCODES_PER_VALUE = 4  # one or two to make it, one to note it, and one to put it in its container
_GIB = 1 << 30

# What parsers raise at malformed input.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NotImplementedError,
    SyntaxError,
    TypeError,
    ValueError,
    lzma.LZMAError,
    msgspec.DecodeError,
    struct.error,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class OverLimit(Exception):
    """Becomes an `UnsupportedFormat` that names the file."""


class NotRead(Exception):
    """The file may well be sound, but there is no reader for something in it. Becomes an `UnsupportedFormat` too."""


class Budget:
    """What one file may expand to. It grows with the file, so that a small file cannot ask for much."""

    def __init__(self, stored: int) -> None:
        self.max_nodes = 3_000_000 + 10 * stored
        self.max_text = 10 * self.max_nodes  # bytes of JSON and the like, which grow several times once parsed
        # Deflate shrinks the zeros of an unfilled replay buffer 1,030 times.
        when_compressed = min(_GIB + 4000 * stored, 64 * _GIB)
        self.max_bytes = max(when_compressed, 4 * stored)
        self.nodes = 0
        self.opcodes = 0
        self.bytes = 0
        self.depth = 0

    def count(self, nodes: int) -> None:
        """Charge for values, or for work that takes as long as making that many."""
        self.nodes += nodes
        if self.nodes > self.max_nodes:
            raise OverLimit(f"it expands to more than {self.max_nodes:,} values, the limit for a file of its size")

    def count_opcodes(self, opcodes: int) -> None:
        """Charge for parsing a pickle, which comes before any value is made."""
        self.opcodes += opcodes
        most = _OPCODES_PER_VALUE * self.max_nodes
        if self.opcodes > most:
            raise OverLimit(f"its pickles have more than {most:,} opcodes, the limit for a file of its size")

    def check(self, size: int) -> None:
        """Raise unless `size` more bytes are within the limit."""
        if self.bytes + size > self.max_bytes:
            raise OverLimit(f"it expands to more than {self.max_bytes:,} bytes, the limit for a file of its size")

    def spend(self, size: int) -> None:
        """Charge for bytes."""
        self.check(size)
        self.bytes += size


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise OverLimit(f"its nesting is deeper than the limit of {MAX_DEPTH}")


@contextmanager
def reading(where: str) -> Iterator[None]:
    """Turn whatever a parser raises into an error that names the file and the cause."""
    remedy = "If it is still being written, wait; else copy or download it again."
    try:
        yield
    except Error:
        raise
    except OverLimit as error:
        raise UnsupportedFormat(f"Refusing to read {where}: {error}. Check where the file came from.") from None
    except NotRead as error:
        raise UnsupportedFormat(f"rlstash cannot read {where}: {error}.") from None
    except RecursionError:
        raise UnsupportedFormat(f"Refusing to read {where}: its nesting is deeper than Python's limit.") from None
    except EOFError as error:
        raise CorruptCheckpoint(f"{where} is cut off (truncated): {error}. {remedy}") from error
    except FileNotFoundError as error:
        raise CheckpointNotFound(f"{where} does not exist, or was deleted after it was opened.") from error
    except (OSError, *_MALFORMED) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # parsers give no number
            raise StorageError(f"Cannot read {where}: {error}. Check its file system, then try again.") from error
        cause = str(error) if type(error) in (ValueError, OSError) else f"{type(error).__name__}: {error}"
        raise CorruptCheckpoint(f"{where} is damaged: {cause[:_MAX_CAUSE_LENGTH]}. {remedy}") from error
