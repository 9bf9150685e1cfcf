"""Folders of numbered checkpoints, told by their names alone, so that polling one costs a listing."""

import re
from collections import defaultdict

from rlstash.foreign.folders import Folder

_LOGS = re.compile(
    r"^events\.out\.|^log_[0-9]+$|\.(jsonl?|txt|log|out|err|csv|tsv|ya?ml|toml|gin|cfg|ini|md|py|sh|ipynb|html|pdf|png"
    r"|jpe?g|gif|svg|mp4|lock|tmp)$",
    re.IGNORECASE,
)
_NOT_CHECKPOINTS = re.compile(
    r"^\.|^(checkpoint|control/)$|^(log_|sentinel_)|\.data-\d+-of-\d+|tmp(\b|_)|\.tempstate"
    rf"|\.(pb|pbtxt|meta|tune_metadata|part|partial)$|{_LOGS.pattern}",
    re.IGNORECASE,
)
COMPANION = re.compile(r"vec_?normalize|replay_buffer|(obs|ret)_rms|\.npy\.gz$|^evaluations\.npz$", re.IGNORECASE)
BUNDLE_PART = re.compile(r"\.(data-\d+-of-\d+|meta)$")
# The last number, unless it is a version (CartPole-v1) or lies in the extension (h5, bz2).
_NUMBER = re.compile(r"(.*?)(?<![0-9])(?<!-v)([0-9]{1,18})((?:[-_][A-Za-z_-]*)?(?:\.[A-Za-z]\w*)*/?)")
_STEP = re.compile(r"^$|(?<![a-z])(ckpt|checkpoint|model|steps?|epoch|iter|iteration|episode|ep|update)[-_.=]?$", re.I)
_NO_STEP = re.compile(r"(?<![a-z])(seed|s|player|p|env|run|trial|rank|fold|worker|shard|part|v)[-_.=]?$", re.I)
SENTINEL = re.compile(r"sentinel_.+_complete\.([0-9]{1,18})")
DOPAMINE_FILE = re.compile(r"(?:tf_ckpt-|ckpt\.|.+_ckpt\.(?=\d+\.gz))([0-9]{1,18})(?:\.index|\.meta|\.data-.*|\.gz)?")
TRAX_FILE = re.compile(r"model-([0-9]{6,18})\.pkl")


def candidates(folder: Folder) -> list[str]:
    """Return the names in a folder that may be checkpoints."""
    return [name for name in folder.names if not _NOT_CHECKPOINTS.search(name)]


def is_bare(folder: Folder, depth: int = 3) -> bool:
    """Say whether a folder surely holds no checkpoint, nor a part of one. A follower may have made "control/"."""
    return all(
        depth > 0 and is_bare(folder.folder(name), depth - 1) if name.endswith("/") else _LOGS.search(name)
        for name in folder.names
        if name != "control/"
    )


def step_in(name: str) -> int | None:
    """Return the number in a name such as `model-000300.pkl` or `rl_model_5000_steps.zip`, if it is surely a step."""
    parts = _split(name)
    return parts[1] if parts and (_STEP.search(parts[0]) or parts[2].startswith("_step")) else None


def is_dopamine(folder: Folder) -> bool:
    return any(DOPAMINE_FILE.fullmatch(name) or SENTINEL.fullmatch(name) for name in folder.names)


def sentinels(folder: Folder) -> list[int]:
    return sorted({int(found[1]) for name in folder.names if (found := SENTINEL.fullmatch(name))})


def series(folder: Folder) -> dict[int, str]:
    """Return the folder's checkpoints by ascending step, if it holds just one series of them."""
    groups: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for name in candidates(folder):
        if (parts := _split(name)) and not COMPANION.search(name) and not _NO_STEP.search(parts[0]):
            groups[parts[0], parts[2]][parts[1]] = name
    found = [group for group in groups.values() if step_in(next(iter(group.values()))) is not None]
    found = found or [group for group in groups.values() if len(group) > 1 and "/" not in min(group.values())]
    return dict(sorted(groups.get(("model-", ".pkl"), found[0] if len(found) == 1 else {}).items()))


def _split(name: str) -> tuple[str, int, str] | None:
    found = _NUMBER.fullmatch(name)
    if not found or (not found[3] and re.search(r"\.[A-Za-z]+$", found[1])):
        return None
    return found[1], int(found[2]), found[3]
