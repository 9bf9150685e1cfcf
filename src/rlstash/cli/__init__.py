"""The `rlstash` command. `app` names the commands; each imports what it needs when it runs."""

import os
import sys
import warnings
from collections.abc import Sequence

from rlstash.cli import output
from rlstash.errors import Error

_INTERRUPTED = 130  # as shells report Ctrl-C


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return 0 for success, 1 for a finding or an error, or 2 for wrong usage."""
    from rlstash.cli import app

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.complain("warning", message)
            app.run(list(sys.argv[1:] if arguments is None else arguments))
    except SystemExit as stop:
        return _exit_code(stop)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        expected = isinstance(error, Error | ValueError | TypeError | OSError | ImportError)
        output.complain("error", error if expected else f"{type(error).__name__}: {error}")
        return 1
    return 0


def _exit_code(stop: SystemExit) -> int:
    if isinstance(stop.code, int):
        return stop.code
    return 0 if stop.code is None else 1
