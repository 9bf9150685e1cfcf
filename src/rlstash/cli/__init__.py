"""The `rlstash` command. `app` names the commands; each imports what it needs when it runs."""

import os
import sys
import warnings
from collections.abc import Sequence

from rlstash.cli import output
from rlstash.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return 0 for success, 1 for a finding or an error, or 2 for wrong usage."""
    from rlstash.cli import app

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: output.complain("warning", message)
            app.run(list(sys.argv[1:] if arguments is None else arguments))
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        expected = isinstance(error, Error | ValueError | TypeError | OSError | ImportError)
        output.complain("error", error if expected else f"{type(error).__name__}: {error}")
        return 1
    return 0
