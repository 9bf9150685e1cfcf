"""The job that this process is one rank of, as torch.distributed or jax.distributed has it."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from rlstash.threads import at_exit

_DEFAULT_PATIENCE_SECONDS = 1800.0  # as torch has it


class Mailbox(Protocol):
    """A key-value store that all ranks reach. Any thread may call it, and no call waits for a key."""

    def put(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def delete(self, key: str) -> None: ...


class Group(NamedTuple):
    """The processes that write one run.

    Attributes:
        rank: this one's place among the `members`.
        members: their ranks in the whole job.
        patience: how many seconds one waits for another that shows no sign of making the same call.
        before_end: has a function called while the mailbox still works, as the process or the job ends.
    """

    rank: int
    members: Sequence[int]
    mailbox: Mailbox
    patience: float
    before_end: Callable[[Callable[[], None]], None] = at_exit


def size() -> int:
    """Return how many processes the job has: 1 outside any."""
    return max(_torch_size(), _jax_size())


def group_for(ranks: object) -> Group | None:
    """Return what the argument `ranks` of a `Run` stands for. None is this process alone."""
    if ranks is None or ranks is False:
        return None
    if isinstance(ranks, Group):
        group: Group | None = ranks
    elif ranks is True:
        group = _whole_job()
    else:
        group = _torch_group(_checked_process_group(ranks))
    return group if group is not None and len(group.members) > 1 else None


def _whole_job() -> Group | None:
    if _torch_size() > 1:
        return _torch_group(_torch().group.WORLD)
    if _jax_size() > 1:
        from rlstash.ranks.mailboxes import JaxMailbox  # here, to keep `import rlstash` quick

        state = _jax_state()
        mailbox = JaxMailbox(state)
        members = range(state.num_processes)
        return Group(state.process_id, members, mailbox, _DEFAULT_PATIENCE_SECONDS, mailbox.before_end)
    launched = os.environ.get("WORLD_SIZE", "")
    if launched.isdecimal() and int(launched) > 1 and not is_in_a_torch_job() and _jax_state() is None:
        raise joined_too_early(int(launched))
    return None


def joined_too_early(processes: int) -> ValueError:
    return ValueError(
        f"This is one of {processes} processes, but they had not been joined when the Run was made with ranks=True. "
        "Make it after torch.distributed.init_process_group or jax.distributed.initialize."
    )


def is_in_a_torch_job() -> bool:
    """Say whether this process is a rank of a torch.distributed job."""
    return _torch() is not None


def _torch() -> Any:
    """Return torch.distributed if a job has begun."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def _torch_size() -> int:
    dist = _torch()
    return 1 if dist is None else int(dist.get_world_size())


def _checked_process_group(ranks: object) -> Any:
    dist = _torch()
    if dist is not None and ranks is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not in the group given as `ranks`. Only its members make the Run.")
    if dist is None or not isinstance(ranks, dist.ProcessGroup):
        raise TypeError(f"ranks must be True, False or a torch.distributed ProcessGroup, not {ranks!r}.")
    return ranks


def _torch_group(process_group: Any) -> Group:
    from rlstash.ranks.mailboxes import TorchMailbox  # here, to keep `import rlstash` quick

    dist = _torch()
    mailbox = TorchMailbox(dist.distributed_c10d._get_default_store())
    members = dist.get_process_group_ranks(process_group)
    return Group(members.index(dist.get_rank()), members, mailbox, _timeout_of(process_group))


def _timeout_of(process_group: Any) -> float:
    """Return how long its collectives wait. Only the private options of some backends tell."""
    try:
        backends = [process_group._get_backend(device) for device in process_group._device_types]
        return float(max(backend.options._timeout.total_seconds() for backend in backends))
    except (AttributeError, RuntimeError, ValueError):
        return _DEFAULT_PATIENCE_SECONDS


def _jax_state() -> Any:
    """Return what jax.distributed knows, if a job has begun. Its public functions would start the devices."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return None if getattr(state, "client", None) is None else state


def _jax_size() -> int:
    state = _jax_state()
    return 1 if state is None else int(state.num_processes)
