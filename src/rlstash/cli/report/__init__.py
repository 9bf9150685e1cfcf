"""`report`: one HTML page that needs no script and makes no request."""

import sys

from rlstash.cli import output, places
from rlstash.commands.output_file import output_file
from rlstash.commands.sweep import find_unless_foreign, summarise


def report(location: str, file: str) -> None:
    if file == "-":
        sys.stdout.buffer.write(_draw(location).encode())
        sys.stdout.flush()
        return
    with output_file(file) as path:  # first, so that a bad name is refused before the slow part
        path.write_bytes(_draw(location).encode())
    output.say(f"Wrote {file}.")


def _draw(location: str) -> str:
    with output.progress("Drawing"):
        if places.kind(location) == "pool":
            from rlstash.cli.report.pool import pool_page

            return pool_page(places.pool(location))
        if folder := find_unless_foreign(location):
            from rlstash.cli.report.sweep import sweep_page

            return sweep_page(folder, summarise(folder))
        from rlstash.cli.report.run import run_page

        return run_page(location)
