"""Folders of numbered checkpoints, told by their names alone, so that polling one costs a listing."""

import re
from collections import defaultdict
from typing import NamedTuple

from rlstash.foreign.folders import InputFolder

_LOGS = re.compile(
    r"^events\.out\.|^log_[0-9]+$|\.(jsonl?|txt|log|out|err|csv|tsv|ya?ml|toml|gin|cfg|ini|md|py|sh|ipynb|html|pdf|png"
    r"|jpe?g|gif|svg|mp4|lock|tmp)$",
    re.IGNORECASE,
)
_NOT_CHECKPOINTS = re.compile(
    r"^\.|^(checkpoint|control/)$|^(log_|sentinel_)|\.data-\d+-of-\d+|tmp(\b|_)|\.tempstate"
    r"|^metadata/$|\.onnx[._]data$"
    rf"|\.(pb|pbtxt|meta|tune_metadata|part|partial)$|{_LOGS.pattern}",
    re.IGNORECASE,
)
# Files that are saved beside a model.
_COMPANION = re.compile(r"vec_?normalize|replay_buffer|(obs|ret)_rms|\.npy\.gz$|^evaluations\.npz$", re.IGNORECASE)
SHARD = re.compile(r"\.data-\d+-of-\d+$")
BUNDLE_PART = re.compile(r"\.(data-\d+-of-\d+|meta)$")
# The last number, unless it is a version (CartPole-v1) or lies in the extension (h5, bz2).
_NUMBER = re.compile(r"(.*?)(?<![0-9])(?<!-v)([0-9]{1,18})((?:[-_][A-Za-z_-]*)?(?:\.[A-Za-z]\w*)*/?)")
# What stands before a number that is a step, and before one that is not.
_STEP = re.compile(r"^$|(?<![a-z])(ckpt|checkpoint|model|steps?|epoch|iter|iteration|episode|ep|update)[-_.=]?$", re.I)
_NO_STEP = re.compile(
    r"(?<![a-z])(seed|s|player|p|env|run|trial|rank|fold|worker|shard|part|of|rng_state|v)[-_.=]?$", re.I
)
SENTINEL = re.compile(r"sentinel_.+_complete\.([0-9]{1,18})")
DOPAMINE_FILE = re.compile(r"(?:tf_ckpt-|ckpt\.|.+_ckpt\.(?=\d+\.gz))([0-9]{1,18})(?:\.index|\.meta|\.data-.*|\.gz)?")
TRAX_FILE = re.compile(r"model-([0-9]{6,18})\.pkl")
ORBAX_STEP = "_CHECKPOINT_METADATA"  # a file in each of its checkpoints
ORBAX_TREE = "_METADATA"  # the file that describes a pytree
ORBAX_UNFINISHED = ".orbax-checkpoint-tmp"  # in the name of a folder that it is still writing
_TRAX_SERIES = ("model-", ".pkl")


class _NumberedName(NamedTuple):
    prefix: str
    number: int
    suffix: str

    def is_step(self) -> bool:
        return bool(_STEP.search(self.prefix)) or self.suffix.startswith("_step")


def candidates(folder: InputFolder) -> list[str]:
    """Return the names in a folder that may be checkpoints."""
    names = [name for name in folder.names if not _NOT_CHECKPOINTS.search(name)]
    return _without_exports(names)


def _without_exports(names: list[str]) -> list[str]:
    """An ONNX file beside another checkpoint is taken for an export of it."""
    others = [name for name in names if not name.endswith(".onnx")]
    may_hold_weights = [name for name in others if not name.endswith("/") or step_in(name) is not None]
    return others if may_hold_weights else names


def without_companions(names: list[str]) -> list[str]:
    """Leave out replay buffers, normalisers and the like, unless there is nothing else."""
    return [name for name in names if not _COMPANION.search(name)] or names


def is_log(name: str) -> bool:
    """Say whether this is a log, a document or the like."""
    return _LOGS.search(name) is not None


def counts_no_steps(prefix: str) -> bool:
    """Say whether the number after this is a seed, a player or the like."""
    return _NO_STEP.search(prefix) is not None


def is_bare(folder: InputFolder, depth: int = 3) -> bool:
    """Say whether a folder surely holds no checkpoint, nor a part of one. A follower may have made "control/"."""
    for name in folder.names:
        if name in ("control/", "metadata/") or ORBAX_UNFINISHED in name:
            continue
        if name.endswith("/"):
            if depth == 0 or not is_bare(folder.folder(name), depth - 1):
                return False
        elif not is_log(name):
            return False
    return True


def step_in(name: str) -> int | None:
    """Return the number in a name such as `model-000300.pkl` or `rl_model_5000_steps.zip`, if it is surely a step."""
    parts = _split(name)
    return parts.number if parts and parts.is_step() else None


def is_dopamine(folder: InputFolder) -> bool:
    return any(DOPAMINE_FILE.fullmatch(name) or SENTINEL.fullmatch(name) for name in folder.names)


def sentinels(folder: InputFolder) -> list[int]:
    """Return the iterations that Dopamine has marked complete, ascending."""
    return sorted({int(found[1]) for name in folder.names if (found := SENTINEL.fullmatch(name))})


def series(folder: InputFolder) -> dict[int, str]:
    """Return the folder's checkpoints by ascending step, if it holds just one series of them."""
    groups = _by_pattern(folder)
    if _TRAX_SERIES in groups:
        return groups[_TRAX_SERIES]
    found = [group for group in groups.values() if _is_named_by_step(group)]
    if not found:
        found = [group for group in groups.values() if _is_several_files(group)]
    if not found:
        found = [group for group in groups.values() if _is_of_an_orbax_manager(folder, group)]
    return found[0] if len(found) == 1 else {}


def _by_pattern(folder: InputFolder) -> dict[tuple[str, str], dict[int, str]]:
    """Group the names that differ only in their number, by prefix and suffix. Each group ascends."""
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in candidates(folder):
        parts = _split(name)
        if parts and not _COMPANION.search(name) and not counts_no_steps(parts.prefix):
            groups[parts.prefix, parts.suffix][parts.number] = name
    return {pattern: dict(sorted(group.items())) for pattern, group in groups.items()}


def _is_named_by_step(group: dict[int, str]) -> bool:
    any_name = next(iter(group.values()))
    return step_in(any_name) is not None


def _is_several_files(group: dict[int, str]) -> bool:
    any_name = next(iter(group.values()))
    return len(group) > 1 and not any_name.endswith("/")


def _is_of_an_orbax_manager(folder: InputFolder, group: dict[int, str]) -> bool:
    """Its steps may have any prefix. Each holds items, where a pytree that was saved alone has `_METADATA`."""
    any_name = next(iter(group.values()))
    if not any_name.endswith("/"):
        return False
    step = folder.folder(any_name)
    return ORBAX_STEP in step and ORBAX_TREE not in step


def _split(name: str) -> _NumberedName | None:
    found = _NUMBER.fullmatch(name)
    if not found:
        return None
    prefix, digits, suffix = found.groups()
    if not suffix and re.search(r"\.[A-Za-z]+$", prefix):  # the digits end an extension
        return None
    return _NumberedName(prefix, int(digits), suffix)
