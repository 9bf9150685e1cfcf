"""The commands and their options. Their help is their docstrings, and their work is in `rlstash.commands`."""

from enum import StrEnum
from typing import Annotated, TypeVar

import typer

import rlstash
from rlstash import sources
from rlstash.cli import listing, output, places
from rlstash.commands import sweep
from rlstash.commands.listing import describe, list_checkpoints

Source = Annotated[str, typer.Argument(help="RUN, RUN@STEP, RUN@best, RUN@TAG, POOL@NAME, or another tool's file.")]
Sources = Annotated[
    str, typer.Argument(help="RUN, RUN@STEP, RUN@best, RUN@TAG, POOL@NAME, another tool's file, or a folder of runs.")
]
Location = Annotated[str, typer.Argument(help="A run, a pool or a folder of runs: a path or a bucket's URL.")]
PoolLocation = Annotated[str, typer.Argument(metavar="POOL", help="A folder or a bucket's URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Part = Annotated[str | None, typer.Option(help="Only this part, such as model or agent/actor.")]
Rank = Annotated[int | None, typer.Option(min=0, help="Whose state, if several ranks saved it. By default rank 0's.")]
T = TypeVar("T")

_FINDING = 1  # the exit code for a difference or for damage


class Format(StrEnum):
    safetensors = "safetensors"
    npz = "npz"
    torch = "torch"


def _group(help: str) -> typer.Typer:
    return typer.Typer(
        help=help,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app = _group(
    "Look at, verify, copy and export checkpoints, and check that a script resumes exactly. "
    "Exits 0 on success, 1 on a finding or an error, 2 on misuse."
)
pool = _group("Show a pool's members and results, or import some. `rlstash pool POOL` gives an overview.")
app.add_typer(pool, name="pool")


def run(arguments: list[str]) -> None:
    """`rlstash pool POOL` is short for `rlstash pool overview POOL`."""
    subcommands = [command.name for command in pool.registered_commands]
    match [word for word in arguments if not word.startswith("-")]:
        case ["pool", location] if arguments[0] == "pool" and location not in subcommands:
            arguments.insert(1, "overview")
    app(arguments, prog_name="rlstash")


def _version(wanted: bool) -> None:
    if wanted:
        output.say(f"rlstash {rlstash.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Holds the options that come before a command."""


@app.command()
def ls(
    source: Sources,
    everything: Annotated[
        bool, typer.Option("--all", help="Also list set-aside checkpoints; for a folder of runs, all that differs.")
    ] = False,
    json: Json = False,
) -> None:
    """List checkpoints and why each is kept, or the runs in a folder."""
    if places.kind(source) == "pool":
        members(source, json)
        return
    if folder := sweep.find_unless_foreign(source):
        _list_runs(folder, everything, json)
        return
    with output.progress("Reading", at_once=False) as progress:
        found = list_checkpoints(source, set_aside=everything, progress=progress)
    listing.print_listing(found, everything, json)
    if any(row.problem for row in found.rows):
        raise typer.Exit(_FINDING)


def _list_runs(folder: sweep.Sweep, everything: bool, json: bool) -> None:
    from rlstash.cli.sweep import print_runs

    with output.progress("Reading", at_once=False) as progress:
        runs = sweep.summarise(folder, progress)
    print_runs(folder, runs, everything, json)
    if any(run.problem for run in runs):
        raise typer.Exit(_FINDING)


@app.command()
def show(
    source: Source,
    part: Part = None,
    rank: Rank = None,
    everything: Annotated[bool, typer.Option("--all", help="List every value, and the whole config.")] = False,
    json: Json = False,
) -> None:
    """Show one checkpoint: a summary by part, or the detail."""
    from rlstash.cli.show import print_description

    print_description(describe(source, part, rank), part, everything, json)


@app.command()
def diff(
    old: Source,
    new: Source,
    part: Annotated[list[str] | None, typer.Option(help="Only this part. Give it twice for one on each side.")] = None,
    rank: Annotated[
        list[int] | None, typer.Option(min=0, help="Only this rank, and not all. Give it twice for one on each side.")
    ] = None,
    json: Json = False,
) -> None:
    """Say what is added, removed and changed, and by how much. Exits 1 if anything is."""
    from rlstash.cli.diff import print_comparison
    from rlstash.commands.diff import diff

    old_part, new_part = _on_each_side(part or [], "--part")
    old_rank, new_rank = _on_each_side(rank or [], "--rank")
    with output.progress("Comparing") as progress:
        comparison = diff(old, new, old_part, new_part, progress, old_rank=old_rank, new_rank=new_rank)
    print_comparison(comparison, json)
    if comparison.changes:
        raise typer.Exit(_FINDING)


def _on_each_side(values: list[T], option: str) -> tuple[T | None, T | None]:
    match values:
        case []:
            return None, None
        case [both]:
            return both, both
        case [old, new]:
            return old, new
    raise typer.BadParameter("give it once or twice", param_hint=option)


@app.command()
def verify(source: Sources, json: Json = False) -> None:
    """Reread every byte of runs, a checkpoint, a pool or a file. Exits 1 on damage."""
    from rlstash.cli.upkeep import print_verdict, print_verdicts
    from rlstash.commands.sweep_upkeep import verify_each
    from rlstash.commands.upkeep import verify

    if folder := sweep.find_unless_foreign(source):
        if not print_verdicts(verify_each(folder), json):
            raise typer.Exit(_FINDING)
        return
    with output.progress("Verifying") as progress:
        verdict = verify(source, progress)
    print_verdict(verdict, json)
    if verdict.findings:
        raise typer.Exit(_FINDING)


@app.command()
def gc(
    location: Location,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    set_aside: Annotated[bool, typer.Option("--set-aside", help="Also delete set-aside and damaged ones.")] = False,
    json: Json = False,
) -> None:
    """Delete what Keep no longer wants, and what killed jobs left."""
    from rlstash.cli.upkeep import print_deleted, print_deletions
    from rlstash.commands.sweep_upkeep import gc_each
    from rlstash.commands.upkeep import gc

    if folder := sweep.find(location):
        if set_aside and not dry_run:  # a damaged checkpoint may be all that is left of a run
            advice = "it takes one run at a time. With --dry-run, a folder of runs shows which have any"
            raise typer.BadParameter(advice, param_hint="--set-aside")
        if not print_deletions(gc_each(folder, dry_run=dry_run, set_aside=set_aside), dry_run, json):
            raise typer.Exit(_FINDING)
        return
    with output.progress("Checking" if dry_run else "Deleting"):
        deleted = gc(location, dry_run=dry_run, set_aside=set_aside)
    print_deleted(deleted, dry_run, json)
    if deleted.failures:
        raise deleted.failures[0]


@app.command()
def cp(
    source: Source,
    destination: Annotated[str, typer.Argument(help="A new run, or an earlier copy to bring up to date.")],
    step: Annotated[int | None, typer.Option(min=0, help="The step to give a single checkpoint or file.")] = None,
) -> None:
    """Copy into a run. The source may be a live run, one checkpoint, or another tool's file or folder."""
    from rlstash.commands.copying import copy

    with output.progress("Copying") as progress:
        steps = copy(source, destination, step=step, progress=progress)
    if steps:
        output.say(f"Copied {output.count(len(steps), 'checkpoint')} to {destination}, up to step {steps[-1]}.")
    else:
        output.say(f"{destination} is up to date.")


@app.command()
def export(
    source: Source,
    file: Annotated[
        str, typer.Argument(help="A path or a bucket's URL that ends in .safetensors, .npz, .pt or .pth; or a folder/.")
    ],
    part: Part = None,
    rank: Rank = None,
    format: Annotated[Format | None, typer.Option(help="For a file with another ending.")] = None,
    base: Annotated[
        str | None,
        typer.Option(help="For a folder: a model's folder that has the tokenizer, or a config that is lacking."),
    ] = None,
) -> None:
    """Write arrays to a file, or a Hugging Face model to a folder."""
    from rlstash.cli import export

    chosen = format or export.format_of(file)
    if not chosen and not export.is_folder(file):
        advice = "end its name in .safetensors, .npz, .pt or .pth, or in / for a folder, or give --format"
        raise typer.BadParameter(advice, param_hint="FILE")
    if chosen and base:
        raise typer.BadParameter("it goes only with a folder", param_hint="--base")
    with sources.held(source, rank) as checkpoint:
        if chosen:
            export.export(checkpoint, part, file, chosen)
        else:
            export.export_folder(checkpoint, part, file, base)


@app.command()
def report(
    location: Location,
    file: Annotated[str, typer.Option("--output", "-o", help="Where to write it; - for stdout.")] = "report.html",
) -> None:
    """Write one self-contained HTML page about a run, a pool or a sweep."""
    from rlstash.cli.report import report

    report(location, file)


@app.command(context_settings={"allow_interspersed_args": False})
def check(
    command: Annotated[list[str], typer.Argument(help="What starts the script, as in: -- python train.py --seed 1")],
    steps: Annotated[
        int | None, typer.Option(min=1, help="How many steps to train. By default, as many as take about 5 seconds.")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A glob of paths in the state that may differ.")] = None,
) -> None:
    """Prove that a script resumes exactly after kill -9. Exits 1 if not."""
    from rlstash.cli.check import print_verdict
    from rlstash.commands.check import check

    verdict = check(command, steps, ignore or [], output.progress)
    print_verdict(verdict)
    if not verdict.is_exact:
        raise typer.Exit(_FINDING)


@pool.command("overview")
def overview(location: PoolLocation, json: Json = False) -> None:
    """Show ratings, the payoff table and the Nash mixture."""
    from rlstash.cli import pools

    pools.overview(places.pool(location), json)


@pool.command("members")
def members(location: PoolLocation, json: Json = False) -> None:
    """List the members in order of arrival."""
    from rlstash.cli import pools

    pools.members(places.pool(location), json)


@pool.command("ratings")
def ratings(location: PoolLocation, json: Json = False) -> None:
    """List ratings on the Elo scale, highest first."""
    from rlstash.cli import pools

    pools.ratings(places.pool(location), json)


@pool.command("payoffs")
def payoffs(location: PoolLocation, json: Json = False) -> None:
    """Show the payoff table."""
    from rlstash.cli import pools

    pools.payoffs(places.pool(location), json)


@pool.command("nash")
def nash(location: PoolLocation, json: Json = False) -> None:
    """Show each player's Nash mixture."""
    from rlstash.cli import pools

    pools.nash(places.pool(location), json)


@pool.command("import")
def import_table(
    table: Annotated[str, typer.Argument(help="NXDO's payoff_table_checkpoint_*.json.")],
    location: PoolLocation,
    policies: Annotated[str | None, typer.Option(help="The folder that the policy files now lie under.")] = None,
) -> None:
    """Bring in an NXDO payoff table with its members."""
    from rlstash.cli import pools

    pools.import_table(table, location, policies)
