"""The zips of Stable-Baselines3, SBX and Stable-Baselines 2."""

import base64
import re
from typing import Any

import numpy as np

from rlstash.foreign import other_files
from rlstash.foreign.archives import open_zip
from rlstash.foreign.arrays import npz_arrays
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.opcodes import Call, Pairs
from rlstash.foreign.result import FileReader, Foreign, as_step, fields
from rlstash.foreign.unpickle import Unpickler, loads, rule
from rlstash.foreign.values import Placeholder, attributes_of, owned

_SBX_WEIGHT_FIELDS = ("params", "target_params", "batch_stats")
_LONGEST_NAME = 200
_NORMALIZER = r"vec_?normalize\.pkl$"


def is_sb3(folder: InputFolder) -> bool:
    return "_stable_baselines3_version" in folder or ("data" in folder and "policy.pth" in folder)


def is_sb2(folder: InputFolder) -> bool:
    return "data" in folder and ("parameter_list" in folder or "parameters" in folder)


def read_sb3(folder: InputFolder, read_file: FileReader) -> Foreign:
    config = _settings(folder.file("data"))
    if "policy.pth" not in folder and isinstance(config.get("policy"), Placeholder):
        policy = config.pop("policy")
        data = {"policy": _sbx_weights(policy), "policy.optimizer": _sbx_optimizers(policy)}
        data |= {name: _sbx_state(value) for name, value in config.items() if "opt_state" in fields(value)}
        config = {name: value for name, value in config.items() if not _is_flax_network(value)}
    else:
        data = {"policy": read_file(folder.file("policy.pth")).data}
    for name in folder.names:
        if name.endswith(".pth") and name != "policy.pth":
            data[name.removesuffix(".pth")] = read_file(folder.file(name)).data
    other_files.add(data, folder, read_file, lambda inside, name: inside is folder and _is_own(name))
    step = as_step(config.get("num_timesteps"))
    return Foreign("sb3", folder.where, data, step=step, config=config, weights="policy")


def _is_own(name: str) -> bool:
    return name in ("data", "_stable_baselines3_version") or name.endswith(".pth")


def _sbx_optimizers(policy: Placeholder) -> dict[str, Any]:
    states = attributes_of(policy).items()
    return {name: state["opt_state"] for name, state in states if "opt_state" in fields(state)}


def _sbx_weights(policy: Placeholder) -> dict[str, Any]:
    """SBX pickles its whole policy. Return the weights of its train states, named as tree/adapters/sbx.py does."""
    weights: dict[str, Any] = {}
    for name, value in attributes_of(policy).items():
        if isinstance(value, Placeholder) and "apply_fn" in value:
            _flatten({field: value[field] for field in _SBX_WEIGHT_FIELDS if field in value}, name, weights)
    return weights


def _sbx_state(state: Placeholder) -> dict[str, Any]:
    """Return the values of a train state outside the policy, such as that of the entropy's weight."""
    return {field: state[field] for field in (*_SBX_WEIGHT_FIELDS, "opt_state") if field in state}


def _is_flax_network(value: Any) -> bool:
    """A module or a train state is no setting, and refers back to itself."""
    return isinstance(value, Placeholder) and ("_state" in value or "apply_fn" in value)


def _flatten(value: Any, name: str, weights: dict[str, Any]) -> None:
    if not isinstance(value, dict):
        weights[name] = np.asarray(value, np.int32) if type(value) is int else value  # a batch norm's first counts
        return
    for key, item in value.items():
        _flatten(item, f"{name}.{key}", weights)


@rule("jaxlib._jax.PjitFunction", "jaxlib.xla_extension.PjitFunction")
def _jitted_function(reader: Unpickler, call: Call) -> Any:
    """cloudpickle stores one by value. Name it as it would any other function, since it may be SBX's activation."""
    fields = _entries(call.state)
    match fields.get("function_name"), fields.get("fun"):
        case str(name), Call(args=(_code, function_globals, *_)):
            module = _entries(function_globals).get("__name__")
            if isinstance(module, str):
                return reader.stand_in(f"{module[:_LONGEST_NAME]}.{name[:_LONGEST_NAME]}")
    return NotImplemented


def _entries(node: Any) -> dict[str, Any]:
    pairs = node if isinstance(node, Pairs) else []
    return {key: value for key, value in zip(pairs[::2], pairs[1::2], strict=True) if isinstance(key, str)}


def read_sb2(folder: InputFolder) -> Foreign:
    arrays = npz_arrays(open_zip(folder.file("parameters")))
    data = {"parameters": {name: arrays[name] for name in folder.file("parameter_list").json()}}
    config = _settings(folder.file("data"))
    step = as_step(config.get("num_timesteps"))
    return Foreign("sb2", folder.where, data, step=step, config=config, weights="parameters")


def is_read_with_model(name: str) -> bool:
    return re.search(_NORMALIZER, name, re.IGNORECASE) is not None


def add_normalizer(result: Foreign, folder: InputFolder, read_file: FileReader, step: int | None = None) -> None:
    """Add the `VecNormalize` that was saved with an SB3 model: by the callback at `step`, or else by the zoo."""
    if result.format != "sb3" or "normalizer" in result.data:
        return
    if step is None:
        pattern = _NORMALIZER
        places = [folder, *folder.subfolders()]
    else:
        pattern = rf"vec_?normalize_{step}_steps\.pkl$"
        places = [folder]
    for place in places:
        for name in place.names:
            if re.search(pattern, name, re.IGNORECASE):
                result.data["normalizer"] = read_file(place.file(name)).data
                return


def _settings(file: InputFile) -> dict[str, Any]:
    """Return the model's attributes. What JSON cannot hold is a pickle, beside a printed copy that is rounded."""
    settings = dict(file.json().items())
    for key, value in settings.items():
        if isinstance(value, dict) and ":serialized:" in value:
            settings[key] = owned(loads(file, base64.b64decode(value[":serialized:"])))
    return settings
