"""Which tool wrote a pickle or an HDF5 file, told by the shape of its data."""

import pickle
import re
from typing import Any

import numpy as np

from rlstash.foreign import rllib, tf_bundle
from rlstash.foreign.archives import ZIP_MAGIC, open_zip
from rlstash.foreign.files import InputFile
from rlstash.foreign.result import REAL, Foreign, as_step, described, fields, numbers
from rlstash.foreign.unpickle import as_bytes
from rlstash.foreign.values import is_array, is_state_dict, owned, type_name

_ZIP_STARTS = (ZIP_MAGIC, ZIP_MAGIC.decode())  # Python 2's bytes come back as text
_ESCAPED = re.compile(r"_dot_(weight|bias|\d+(_dot_|$))")


def recognise(format: str, file: InputFile, data: Any) -> Foreign:
    """`format` names the container, and stands if the layout is no tool's own."""
    if isinstance(data, dict):
        if format in ("deepdish", "hdf5", "pickle"):
            _restore_weights(data, scalars_were_arrays=format == "deepdish")
        result = _from_dict(format, file, data)
    else:
        result = _from_baselines(file, data) or _from_sequence(format, file, data)
    if result is not None:
        return result
    result = described(format, file.where, data)
    if type_name(data).endswith(".VecNormalize"):
        result.config = owned({key: value for key, value in fields(data).items() if not key.startswith("old_")})
    return result


def _from_dict(format: str, file: InputFile, data: dict[Any, Any]) -> Foreign | None:
    match data:
        case {"worker": bytes(worker)} if worker.startswith(pickle.PROTO):
            return rllib.read_single(file, data)
        case {"weights": _, "global_timestep": _} if "policy_spec" in data or "_optimizer_variables" in data:
            return rllib.read_policy(file, data)
        case {"flat_weights": _, "flat_state": _}:
            return described("trax", file.where, data, weights="flat_weights")
        case {"weights": dict()} if format != "torch":  # as in NXDO's policy files
            result = described(format, file.where, data, weights="weights")
            result.metrics.update(numbers({"average_br_reward": data.get("average_br_reward")}))
            return result
        case {"current_iteration": _, "training_steps": _}:
            return _dopamine_bundle(file, data)
    return None


def _from_baselines(file: InputFile, data: Any) -> Foreign | None:
    """OpenAI baselines' deepq pickles a zip and its arguments; Stable-Baselines 2 its settings and parameters."""
    match data:
        case (bytes(packed) | str(packed), dict(arguments)) if packed[: len(ZIP_MAGIC)] in _ZIP_STARTS:
            folder = open_zip(file.holding(as_bytes(packed)))
            bundle = tf_bundle.read_bundle(folder.file("model.index"), folder)
            return Foreign("baselines", file.where, bundle.data, step=bundle.step, config=owned(fields(arguments)))
        case ({"observation_space": _, "action_space": _} as settings, list() | dict() as parameters):
            if isinstance(parameters, list):
                parameters[:] = [np.asarray(each) if isinstance(each, np.generic) else each for each in parameters]
            step = as_step(settings.get("num_timesteps"))
            return Foreign("sb2", file.where, data, step=step, config=owned(fields(settings)), weights="1")
    return None


def _from_sequence(format: str, file: InputFile, data: Any) -> Foreign | None:
    match data:
        case (opt_state, _, step) | (opt_state, _, step, _) if _is_trax_optimizer(opt_state) and _is_step(step):
            return Foreign("trax", file.where, data, weights="0/0")
        case (normaliser, dict(), *_) if type_name(normaliser).startswith("brax."):
            return Foreign("brax", file.where, data, weights="1")
        case (module, None | {"mean": _, "var": _}) if is_state_dict(module):  # with its normaliser
            return Foreign(format, file.where, data, weights="0")
    return None


def _is_trax_optimizer(state: Any) -> bool:
    """It is (weights, slots, settings): a tuple, or the placeholder for a named one."""
    match state:
        case (_, _, dict()) | {0: _, 1: _, 2: dict()}:
            return True
    return False


def _is_step(value: Any) -> bool:
    return as_step(value) is not None


def _restore_weights(root: dict[Any, Any], scalars_were_arrays: bool) -> None:
    """Undo the `_dot_` that stands for `.` in the names of weights, but not that of a name like `theta_dot_max`."""
    for name, group in [("", root), *root.items()]:
        if not _holds_weights(root, name, group):
            continue
        entries = {key.replace("_dot_", "."): value for key, value in group.items()}
        if len(entries) < len(group):  # two names would become one
            continue
        if scalars_were_arrays and group is not root:
            _scalars_to_arrays(entries)
        group.clear()
        group.update(entries)


def _holds_weights(root: dict[Any, Any], name: Any, group: Any) -> bool:
    if not isinstance(group, dict) or not all(type(key) is str for key in group):
        return False
    if name == "weights" or (name and "date_time_str" in root):  # NXDO's files have that key
        return True
    return any(map(_ESCAPED.search, group))


def _scalars_to_arrays(entries: dict[str, Any]) -> None:
    """deepdish gives an array of no axes back as a number."""
    if any(map(is_array, entries.values())):
        entries.update({key: np.asarray(value) for key, value in entries.items() if isinstance(value, REAL)})


def _dopamine_bundle(file: InputFile, bundle: dict[Any, Any]) -> Foreign:
    step = as_step(bundle["current_iteration"])
    metrics = _logged_means(fields(bundle.get("logs")), step)
    weights = "online_params" if "online_params" in bundle else None
    return Foreign("dopamine", file.where, bundle, step=step, metrics=metrics, weights=weights)


def _logged_means(logs: dict[str, Any], iteration: int | None) -> dict[str, float]:
    """Return the means of the lists of numbers that Dopamine logged in one iteration."""
    entries = fields(logs.get(f"iteration_{iteration}") or logs.get(f"iter{iteration}"))
    means = {}
    for name, values in entries.items():
        if type(values) is list and values and all(isinstance(value, REAL) for value in values):
            means[name] = sum(map(float, values)) / len(values)
    return means
