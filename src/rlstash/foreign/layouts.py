"""Which tool wrote a pickle or an HDF5 file, told by the shape of its data."""

import re
from typing import Any

import numpy as np

from rlstash.foreign import rllib, tf_bundle
from rlstash.foreign.files import File
from rlstash.foreign.folders import open_zip
from rlstash.foreign.result import Foreign, as_step, described, fields, numbers
from rlstash.foreign.unpickle import as_bytes
from rlstash.foreign.values import TYPE, Placeholder, is_array, owned, type_name

_NUMBERS = (int, float, np.integer, np.floating)
_ESCAPED = re.compile(r"_dot_(weight|bias|\d+(_dot_|$))")


def recognise(format: str, file: File, data: Any) -> Foreign:
    """`format` names the container, and stands if the layout is no tool's own."""
    where = file.where
    if isinstance(data, dict) and format in ("deepdish", "hdf5", "pickle"):
        _restore_weights(data, scalars_were_arrays=format == "deepdish")
    match data:
        case {"worker": bytes(worker)} if worker.startswith(b"\x80"):
            return rllib.read_single(file, data)
        case {"weights": _, "global_timestep": _} if "policy_spec" in data or "_optimizer_variables" in data:
            return rllib.read_policy(file, data)
        case {"flat_weights": _, "flat_state": _}:
            return described("trax", where, data, "flat_weights")
        case {"weights": dict()} if format != "torch":
            result = described(format, where, data, "weights")
            result.metrics.update(numbers({"average_br_reward": data.get("average_br_reward")}))
            return result
        case {"current_iteration": _, "training_steps": _}:
            weights = "online_params" if "online_params" in data else None
            return Foreign("dopamine", where, data, as_step(data["current_iteration"]), {}, _logged(data), weights)
        case (bytes(packed) | str(packed), dict(arguments)) if packed[:4] in (b"PK\3\4", "PK\3\4"):
            folder = open_zip(file.holding(as_bytes(packed)))
            bundle = tf_bundle.read_bundle(folder.file("model.index"), folder)
            return Foreign("baselines", where, bundle.data, bundle.step, owned(fields(arguments)))
        case ({"observation_space": _, "action_space": _} as settings, list() | dict() as parameters):
            if isinstance(parameters, list):
                parameters[:] = [np.asarray(each) if isinstance(each, np.generic) else each for each in parameters]
            return Foreign("sb2", where, data, as_step(settings.get("num_timesteps")), owned(fields(settings)), {}, "1")
        case ((_, _, dict()) | {0: _, 1: _, 2: dict()}, _, step, *rest) if len(rest) < 2 and as_step(step) is not None:
            return Foreign("trax", where, data, weights="0/0")
        case (normaliser, dict(), *_) if type_name(normaliser).startswith("brax."):
            return Foreign("brax", where, data, weights="1")
        case (Placeholder() as module, None | {"mean": _, "var": _}) if TYPE not in module:
            return Foreign(format, where, data, weights="0")
    result = described(format, where, data)
    if type_name(data).endswith(".VecNormalize"):
        result.config = owned({key: value for key, value in fields(data).items() if not key.startswith("old_")})
    return result


def _restore_weights(root: dict[Any, Any], scalars_were_arrays: bool) -> None:
    """Undo the `_dot_` that stands for `.` in the names of weights, but not that of a name like `theta_dot_max`."""
    for name, group in [("", root), *root.items()]:
        if not isinstance(group, dict) or not all(type(key) is str for key in group):
            continue
        if name == "weights" or (name and "date_time_str" in root) or any(map(_ESCAPED.search, group)):
            entries = {key.replace("_dot_", "."): value for key, value in group.items()}
            if scalars_were_arrays and group is not root and any(map(is_array, entries.values())):
                entries.update({key: np.asarray(v) for key, v in entries.items() if isinstance(v, _NUMBERS)})
            if len(entries) == len(group):
                group.clear()
                group.update(entries)


def _logged(bundle: dict[str, Any]) -> dict[str, float]:
    """Return the means of what Dopamine logged in the bundle's own iteration."""
    logs, number = fields(bundle.get("logs")), as_step(bundle["current_iteration"])
    entries = fields(logs.get(f"iteration_{number}") or logs.get(f"iter{number}"))
    lists = {key: v for key, v in entries.items() if type(v) is list and v and all(isinstance(n, _NUMBERS) for n in v)}
    return {key: sum(map(float, values)) / len(values) for key, values in lists.items()}
