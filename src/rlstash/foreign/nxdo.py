"""NXDO's strategy specs: JSON that names a policy file, usually by its path on the training machine."""

import os
import re
from collections.abc import Callable
from typing import Any

from rlstash.errors import CheckpointNotFound, UnsupportedFormat
from rlstash.foreign.files import File, stored_file
from rlstash.foreign.folders import Folder
from rlstash.foreign.result import Foreign, find_step, numbers
from rlstash.storage import locate_file

_LEVELS_SEARCHED = 4


def read_strategy(file: File, spec: dict[str, Any], beside: Folder, read_file: Callable[[File], Foreign]) -> Foreign:
    metadata = spec["metadata"]
    if not isinstance(path := metadata.get("checkpoint_path"), str):
        raise UnsupportedFormat(f"The strategy spec {file.where} has no metadata.checkpoint_path, so it has no policy.")
    if not (policy := _find(path, beside)):
        raise CheckpointNotFound(
            f"The strategy spec {file.where} names the policy file {path!r}, which is not there, nor under that base "
            "name in the spec's folder or below it. Put it beside the spec, or open the policy file itself."
        )
    result = read_file(policy)
    result.config.update({**metadata, **spec})
    result.step = find_step(metadata) if result.step is None else result.step
    result.metrics.update(numbers({"average_br_reward": metadata.get("average_br_reward")}))
    return result


def _find(path: str, beside: Folder) -> File | None:
    def on_disk(*parts: str) -> File | None:  # a spec in an archive or a bucket leads nowhere outside it
        full = os.path.join(beside.where, *parts)
        return stored_file(*locate_file(full)) if beside.on_disk and os.path.isfile(full) else None

    if found := on_disk(path):
        return found
    *parents, name = re.split(r"[/\\]", path)
    level = [beside]
    for _ in range(_LEVELS_SEARCHED):
        if homes := [folder for folder in level if name in folder]:
            return max(homes, key=lambda folder: folder.name in parents).file(name)
        level = [inner for folder in level for inner in folder.subfolders()]
    return on_disk(os.pardir, *parents[-1:], name)  # NXDO keeps specs and policies in sibling folders
