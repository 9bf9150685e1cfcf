"""Making the team of ranks that writes a run, and its writer.

What only a writer or several ranks need is imported where it is used, to keep `import rlstash` quick.
"""

import os
import time
from contextlib import suppress

from rlstash.errors import RanksDisagree, StorageError
from rlstash.ranks import job
from rlstash.ranks.team import Team
from rlstash.storage import Storage
from rlstash.store import mark
from rlstash.store.keep import Keep
from rlstash.store.saver import Saver
from rlstash.text import encodable, listed, named_ranks
from rlstash.tree import dropping

_STALE_SECONDS = 3.0  # for which a host's cache may hide a new file
_POLL_SECONDS = 0.1


def new_team(storage: Storage, ranks: object) -> Team:
    """Join the ranks that the argument `ranks` stands for, and mark `storage` as their run."""
    group = job.group_for(ranks)
    if group is None:
        mark(storage, "run")
        return Team(expects_job=ranks is True)
    from rlstash.ranks.joint_team import JointTeam

    team = JointTeam(group)
    probe = None
    try:
        probe, first_url = team.on_first("make the Run", lambda: (_leave_probe(storage), encodable(storage.url)))
        _check_all_see(team, storage, probe, first_url)
    except BaseException:
        team.leave()
        raise
    finally:
        if team.rank == 0 and probe is not None:
            with suppress(StorageError):  # collection finds it
                storage.delete(probe)
    return team


def new_writer(storage: Storage, keep: Keep | None, team: Team) -> Saver:
    if team.size == 1:
        from rlstash.store.writer import Writer

        if team.expects_job and job.size() > 1:
            raise job.joined_too_early(job.size())
        return Writer(storage, keep, dropping.cut)
    from rlstash.ranks.joint_team import JointTeam
    from rlstash.store.joint_writer import JointWriter

    assert isinstance(team, JointTeam)
    return JointWriter(storage, keep, dropping.cut, team)


def _leave_probe(storage: Storage) -> str:
    mark(storage, "run")
    name = f"rlstash-probe.{os.urandom(6).hex()}.tmp"
    storage.create(name, [], durable=False)
    return name


def _check_all_see(team: Team, storage: Storage, probe: str, first_url: str) -> None:
    """Names alone prove nothing: two may lead to one folder, and one to a folder on each host."""
    own_url = encodable(storage.url)
    with team.together("look for the run"):
        sees_it = _appears(storage, probe, _STALE_SECONDS if own_url == first_url else 0)
        if sees_it and team.rank:
            storage.prepare()
    views = team.gather("compare locations", None if sees_it else own_url)
    blind = {rank: url for rank, url in enumerate(views) if url is not None}
    if not blind:
        return
    others = [f"rank {rank} has {url!r}" for rank, url in blind.items() if url != first_url]
    if others:
        raise RanksDisagree(
            f"The ranks name different locations, so they cannot see each other's files: rank 0 has {first_url!r}, "
            f"{listed(others, 4)}. Give all the same one, with no rank, host or time in its name. For a run on each "
            "rank, pass ranks=False."
        )
    raise RanksDisagree(
        f"The ranks cannot see each other's files: a file that rank 0 made in {first_url!r} is not there for "
        f"{named_ranks(list(blind))}. Use a bucket, or a location that all hosts share."
    )


def _appears(storage: Storage, name: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not storage.exists(name):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
