"""NXDO's strategy specs: JSON that names a policy file, usually by its path on the training machine."""

import os
import re
from typing import Any

from rlstash.errors import CheckpointNotFound, UnsupportedFormat
from rlstash.foreign.files import InputFile, stored_file
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader, Foreign, find_step, numbers
from rlstash.storage import locate_file

_LEVELS_SEARCHED = 4


def is_strategy(spec: dict[str, Any]) -> bool:
    return isinstance(spec.get("metadata"), dict) and "id" in spec


def read_strategy(file: InputFile, spec: dict[str, Any], beside: InputFolder, read_file: FileReader) -> Foreign:
    metadata = spec["metadata"]
    path = metadata.get("checkpoint_path")
    if not isinstance(path, str):
        raise UnsupportedFormat(f"The strategy spec {file.where} has no metadata.checkpoint_path, so it has no policy.")
    policy = _find_policy(path, beside)
    if policy is None:
        raise CheckpointNotFound(
            f"The strategy spec {file.where} names the policy file {path!r}, which is not there, nor under that base "
            "name in the spec's folder or below it. Put it beside the spec, or open the policy file itself."
        )
    result = read_file(policy)
    result.config.update({**metadata, **spec})
    result.default_step(find_step(metadata))
    result.metrics.update(numbers({"average_br_reward": metadata.get("average_br_reward")}))
    return result


def _find_policy(path: str, beside: InputFolder) -> InputFile | None:
    if found := _on_disk(beside, path):
        return found
    *parents, name = re.split(r"[/\\]", path)
    level = [beside]
    for _ in range(_LEVELS_SEARCHED):
        if holders := [folder for folder in level if name in folder]:
            likeliest = max(holders, key=lambda folder: folder.name in parents)
            return likeliest.file(name)
        level = [inner for folder in level for inner in folder.subfolders()]
    return _on_disk(beside, os.pardir, *parents[-1:], name)  # NXDO keeps specs and policies in sibling folders


def _on_disk(folder: InputFolder, *parts: str) -> InputFile | None:
    if not folder.on_disk:  # a spec in an archive or a bucket leads nowhere outside it
        return None
    path = os.path.join(folder.where, *parts)
    if not os.path.isfile(path):
        return None
    return stored_file(*locate_file(path))
