"""What a pool's member or a publish stores of a live policy or of a source."""

from typing import Any, NamedTuple

from rlstash import sources
from rlstash.readers import MemberReader, MemoryReader, Reader
from rlstash.weights.kinds import check_has_state, is_table
from rlstash.weights.load import read
from rlstash.weights.pretrained import config_for_copy


class FrozenPolicy(NamedTuple):
    state: Any
    config: dict[str, Any]


def freeze(policy: Any, part: str | None, rename: Any) -> FrozenPolicy:
    if sources.is_source(policy):
        source = sources.reader(policy)
        if part in (None, "policy") and _is_from_sb3_callback(source):
            for_load_policy = {name: source.load(name) for name in ("recipe", "normalizer")}
            config = source.config() | {"rlstash.sb3": for_load_policy}
            return FrozenPolicy(_stored_state(source, "policy", rename), config)
        return FrozenPolicy(_stored_state(source, part, rename), config_for_copy(source, part))
    state = _live_state(policy, part, rename)
    config = {} if part is None else config_for_copy(MemoryReader(policy, "the policy"), part)
    return FrozenPolicy(state, config)


def _is_from_sb3_callback(source: Reader) -> bool:
    try:
        return all(source.outline(part) for part in ("recipe/policy_class", "learn", "normalizer"))
    except KeyError:
        return False


def _live_state(policy: Any, part: str | None, rename: Any) -> Any:
    check_has_state(policy)
    if rename is not None:
        return read(MemoryReader(policy, "the policy"), part, rename)
    if part is not None:
        return MemoryReader(policy, "the policy").load(part)
    return policy


def _stored_state(source: Reader, part: str | None, rename: Any) -> Any:
    if rename is None and isinstance(source, MemberReader):
        return source.load(part)
    if rename is None and source.format() == "rlstash":
        return _state_in_a_run(source, part)
    return read(source, part, rename)


def _state_in_a_run(source: Reader, part: str | None) -> Any:
    """Return named weights, except for a table or an agent, which is more than those."""
    is_array = [entry.blob is not None for entry in source.outline(part) if entry.kind != "code"]
    if not any(is_array):
        return source.load(part)
    if part:
        state = source.load(part)
        if not all(is_array) or is_table(state):
            return state
    return read(source, part, None)
