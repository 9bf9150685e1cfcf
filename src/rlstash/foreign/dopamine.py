"""A Dopamine folder: one iteration's bundle, TensorFlow variables and replay buffer, as one checkpoint."""

import re
from typing import Any

from rlstash.errors import CheckpointNotFound
from rlstash.foreign import numbered
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader, Foreign, fields
from rlstash.foreign.tf_bundle import read_bundle
from rlstash.text import listed

_ADAM_POWER = re.compile(r"(^|/)beta\d_power(_\d+)?$")


def read_iteration(folder: InputFolder, step: int | None, read_file: FileReader) -> Foreign:
    """Read the iteration `step`, or else the newest that is complete."""
    complete = numbered.sentinels(folder)
    if step is None and complete:
        step = complete[-1]
    if step is None or step not in complete:
        raise CheckpointNotFound(explain(folder, step))
    bundle = read_file(folder.file(_bundle_name(folder, step)))
    data: dict[str, Any] = {"bundle": bundle.data}
    weights = "bundle/online_params" if "online_params" in fields(bundle.data) else None
    if variables := _read_variables(folder, step):
        data.update(_weights_and_optimizer(variables))
        weights = _online_weights(variables)
    if replay := _read_replay(folder, step, read_file):
        data["replay"] = replay
    return Foreign(
        "dopamine", folder.where, data, step=step, config=bundle.config, metrics=bundle.metrics, weights=weights
    )


def _bundle_name(folder: InputFolder, step: int) -> str:
    """The prefix is the user's choice, and "ckpt" by default."""
    usual = f"ckpt.{step}"
    if usual in folder:
        return usual
    for name in folder.names:
        if name.endswith(f".{step}") and not numbered.SENTINEL.fullmatch(name):
            return name
    raise folder.incomplete(usual)


def _read_variables(folder: InputFolder, step: int) -> dict[str, Any]:
    """Return TensorFlow's variables by name. A JAX agent has none."""
    if not any(name.startswith(f"tf_ckpt-{step}.") for name in folder.names):
        return {}
    variables: dict[str, Any] = read_bundle(folder.file(f"tf_ckpt-{step}.index"), folder).data
    return variables


def _weights_and_optimizer(variables: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """An optimizer's slot is named after its variable, as `Online/Conv/weights/Adam` is."""
    parts: dict[str, dict[str, Any]] = {}
    for name, array in variables.items():
        owner, _, _ = name.rpartition("/")
        part = "optimizer" if owner in variables or _ADAM_POWER.search(name) else "weights"
        parts.setdefault(part, {})[name] = array
    return parts


def _online_weights(variables: dict[str, Any]) -> str:
    return "weights/Online" if any(name.startswith("Online/") for name in variables) else "weights"


def _read_replay(folder: InputFolder, step: int, read_file: FileReader) -> dict[str, Any]:
    """Older versions write a gzip for each field of the buffer, and newer ones a folder through Orbax."""
    suffix = f"_ckpt.{step}.gz"
    replay = {}
    for name in folder.names:
        if name.endswith(suffix):
            field = name.removesuffix(suffix).removeprefix("$store$_")
            replay[field] = read_file(folder.file(name)).data
    if f"{step}/" in folder:
        orbax = folder.folder(str(step)).folder("replay")
        if "checkpoint.msgpack" in orbax:
            replay.update(read_file(orbax.file("checkpoint.msgpack")).data)
    return replay


def explain(folder: InputFolder, step: int | None = None) -> str:
    """Say why an iteration, or the newest, is not a checkpoint."""
    files = _files_by_iteration(folder)
    if step is None:
        step = max(files, default=0)
    complete = numbered.sentinels(folder)
    others = f" Its complete iterations are {complete}." if complete else ""
    if step not in files:
        return f"The Dopamine folder {folder.where} has no iteration {step}.{others}"
    found = files[step]
    missing = [name for name in (f"ckpt.{step}", f"sentinel_checkpoint_complete.{step}") if name not in folder]
    example = f"tf_ckpt-{step}" if f"tf_ckpt-{step}.index" in folder else found[0]
    return (
        f"Iteration {step} of the Dopamine folder {folder.where} is not complete: found {listed(found)}; missing "
        f"{' and '.join(missing)}.{others} To read what is there, open a file by name, such as "
        f"{folder.where}/{example}."
    )


def _files_by_iteration(folder: InputFolder) -> dict[int, list[str]]:
    files: dict[int, list[str]] = {}
    for name in folder.names:
        if found := numbered.DOPAMINE_FILE.fullmatch(name):
            files.setdefault(int(found[1]), []).append(name)
    return files
