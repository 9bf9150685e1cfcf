"""`report`: one HTML page that needs no script and makes no request."""

import sys
from contextlib import nullcontext

from rlstash.cli import output, places
from rlstash.cli.export import replacing


def report(location: str, file: str) -> None:
    with output.progress("Drawing"), nullcontext() if file == "-" else replacing(file) as path:
        if places.kind(location) == "pool":
            from rlstash.cli.report.pool import pool_page

            page = pool_page(places.pool(location))
        else:
            from rlstash.cli.report.run import run_page

            page = run_page(location)
        if path:
            path.write_bytes(page.encode())
    if path:
        output.say(f"Wrote {file}.")
    else:
        sys.stdout.buffer.write(page.encode())
        sys.stdout.flush()
