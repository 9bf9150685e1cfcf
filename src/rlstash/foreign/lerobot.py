"""LeRobot's folders: a policy with its processors, and one step of a training, which holds such a folder."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlstash.foreign import dcp, hugging_face, other_files
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader, Foreign, as_step
from rlstash.foreign.settings import json_settings
from rlstash.tree.pretrained import CONFIG, CONFIGS

_POLICY = "pretrained_model"
_TRAINING_STATE = "training_state"
_SHARDS = "pytorch_model_fsdp_0/"  # the weights as torch's distributed checkpoint, beside or instead of one file
_TRAIN_CONFIG = "train_config.json"
_PROCESSORS = ("policy_preprocessor", "policy_postprocessor")


def reader(folder: InputFolder) -> Callable[[InputFolder, FileReader], Foreign] | None:
    if any(name.startswith("checkpoint") for name in folder.names):  # an experiment's folder means those
        return None
    if f"{_POLICY}/" in folder:
        has_state = any(name.startswith(_TRAINING_STATE) for name in folder.names)
        if has_state or folder.name.isdecimal() or _is_policy(folder.folder(_POLICY)):
            return _read_step
    return _read_policy if _is_policy(folder) else None


def _is_policy(folder: InputFolder) -> bool:
    is_marked = _TRAIN_CONFIG in folder or any(name.startswith(_PROCESSORS) for name in folder.names)
    return is_marked and CONFIG in folder and (_SHARDS in folder or bool(hugging_face.weight_files(folder)))


def _read_step(folder: InputFolder, read_file: FileReader) -> Foreign:
    policy = _read_policy(folder.folder(_POLICY), read_file)
    data: dict[str, Any] = {_POLICY: policy.data}
    other_files.add(data, folder, read_file, lambda inside, name: inside is folder and name == f"{_POLICY}/")
    weights = f"{_POLICY}/{policy.weights}".rstrip("/")
    return replace(policy, data=data, weights=weights)


def _read_policy(folder: InputFolder, read_file: FileReader) -> Foreign:
    """The weights go under `model` if there is more: the statistics that normalise observations and actions."""
    result = _read_weights(folder, read_file)
    result.config = json_settings(folder, _TRAIN_CONFIG) | result.config
    result.default_step(_step_beside(folder))
    result.weights = ""
    if any(name.startswith(_PROCESSORS) for name in folder.names):
        known = {*hugging_face.weight_files(folder), _SHARDS, *CONFIGS, _TRAIN_CONFIG}
        result.data = {"model": result.data}
        result.weights = "model"
        other_files.add(result.data, folder, read_file, lambda inside, name: inside is folder and name in known)
    return result


def _read_weights(folder: InputFolder, read_file: FileReader) -> Foreign:
    if hugging_face.weight_files(folder) or _SHARDS not in folder:
        return hugging_face.read_folder(folder, read_file)
    result = dcp.read_folder(folder.folder(_SHARDS))
    return replace(result, data=result.data.get("model", result.data), config=json_settings(folder, CONFIG))


def _step_beside(policy: InputFolder) -> int | None:
    parent = policy.parent() if policy.name.startswith(_POLICY) else None
    if parent is None:
        return None
    return as_step(json_settings(parent, f"{_TRAINING_STATE}/training_step.json").get("step"))
