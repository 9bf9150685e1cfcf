"""For `rlstash check`: what has caused a difference after a resume, and on which ranks."""

from rlstash.checkpoint import Checkpoint, of_each_rank
from rlstash.commands.check_starts import Start
from rlstash.compare import differences
from rlstash.run import missing_variables
from rlstash.run.check_messages import Observed
from rlstash.text import by_ranks

_CAUSES_SHOWN = 3


def missing_variable(unbroken: Start, resumed: Start, start: int, step: int) -> str:
    """What one rank has lost soon changes the variables of all. So a rank that differed at its resume goes first."""
    seen_unbroken = {event.rank: event.observations for event in unbroken.all(Observed)}
    seen_resumed = {event.rank: event.observations for event in resumed.all(Observed)}
    causes = {}
    evident = {}
    for rank in sorted(seen_unbroken.keys() & seen_resumed.keys()):
        seen = seen_unbroken[rank], seen_resumed[rank]
        if {start, step} <= seen_unbroken[rank].at_step.keys():
            causes[rank] = missing_variables.explain(*seen, start, step)
            if missing_variables.is_evident(*seen, start, step):
                evident[rank] = causes[rank]
    known = {rank: cause for rank, cause in causes.items() if cause != missing_variables.UNKNOWN}
    return _with_ranks(evident or known, len(seen_unbroken)) or missing_variables.UNKNOWN


def may_be_reseeded(first: Checkpoint, second: Checkpoint, resumed: Checkpoint) -> bool:
    """Say whether a global generator that is the same in two unbroken runs is another in the resumed one."""
    for checkpoints in _by_rank(first, second, resumed):
        in_first, in_second, in_resumed = map(missing_variables.global_generators, checkpoints)
        seeded = [name for name in in_first if not any(differences(in_first[name], in_second.get(name)))]
        if any(in_first[name] != in_resumed.get(name) for name in seeded):
            return True
    return False


def reseeding(unbroken: Checkpoint, resumed: Checkpoint, scrambled: Checkpoint) -> str:
    """Return "" unless a rank seeds a global generator after its resume."""
    causes = [missing_variables.explain_reseeding(*each) for each in _by_rank(unbroken, resumed, scrambled)]
    return _with_ranks({rank: cause for rank, cause in enumerate(causes) if cause}, len(causes))


def _by_rank(*checkpoints: Checkpoint) -> list[tuple[Checkpoint, ...]]:
    return list(zip(*map(of_each_rank, checkpoints), strict=False))


def _with_ranks(causes: dict[int, str], size: int) -> str:
    sentences = [[causes[rank]] if rank in causes else [] for rank in range(size)]
    return " ".join(by_ranks(sentences)[:_CAUSES_SHOWN])
