"""A Dopamine folder: one iteration's bundle, TensorFlow variables and replay buffer, as one checkpoint."""

import re
from collections.abc import Callable
from typing import Any

from rlstash.errors import CheckpointNotFound
from rlstash.foreign import numbered
from rlstash.foreign.files import File
from rlstash.foreign.folders import Folder
from rlstash.foreign.result import Foreign, fields
from rlstash.foreign.tf_bundle import read_bundle


def read_iteration(folder: Folder, step: int | None, read_file: Callable[[File], Foreign]) -> Foreign:
    complete = numbered.sentinels(folder)
    if step is None and complete:
        step = complete[-1]
    if step not in complete:
        raise CheckpointNotFound(explain(folder, step))
    # The bundle's prefix is the user's choice.
    names = [name for name in folder.names if name.endswith(f".{step}") and not numbered.SENTINEL.fullmatch(name)]
    bundle = read_file(folder.file(names[0] if names and f"ckpt.{step}" not in names else f"ckpt.{step}"))
    data: dict[str, Any] = {"bundle": bundle.data}
    weights = "bundle/online_params" if "online_params" in fields(bundle.data) else None
    if any(name.startswith(f"tf_ckpt-{step}.") for name in folder.names):
        variables = read_bundle(folder.file(f"tf_ckpt-{step}.index"), folder).data
        for name, array in variables.items():
            is_slot = name.rpartition("/")[0] in variables or re.search(r"(^|/)beta\d_power(_\d+)?$", name)
            data.setdefault("optimizer" if is_slot else "weights", {})[name] = array
        weights = "weights/Online" if any(name.startswith("Online/") for name in variables) else "weights"
    replay = {
        name.removesuffix(suffix).removeprefix("$store$_"): read_file(folder.file(name)).data
        for name in folder.names
        if name.endswith(suffix := f"_ckpt.{step}.gz")
    }
    if f"{step}/" in folder and "checkpoint.msgpack" in (orbax := folder.folder(str(step)).folder("replay")):
        replay.update(read_file(orbax.file("checkpoint.msgpack")).data)
    if replay:
        data["replay"] = replay
    return Foreign("dopamine", folder.where, data, step, bundle.config, bundle.metrics, weights)


def explain(folder: Folder, step: int | None = None) -> str:
    """Say why an iteration, or the newest, is not a checkpoint."""
    files = [(int(found[1]), name) for name in folder.names if (found := numbered.DOPAMINE_FILE.fullmatch(name))]
    step = max(files, default=(0, ""))[0] if step is None else step
    names, complete = [name for number, name in files if number == step], numbered.sentinels(folder)
    others = f" Its complete iterations are {complete}." if complete else ""
    if not names:
        return f"The Dopamine folder {folder.where} has no iteration {step}.{others}"
    missing = [name for name in (f"ckpt.{step}", f"sentinel_checkpoint_complete.{step}") if name not in folder]
    alone = f"tf_ckpt-{step}" if f"tf_ckpt-{step}.index" in folder else names[0]
    return (
        f"Iteration {step} of the Dopamine folder {folder.where} is not complete: found {', '.join(names)}; missing "
        f"{' and '.join(missing)}.{others} To read what is there, open a file by name, such as {folder.where}/{alone}."
    )
