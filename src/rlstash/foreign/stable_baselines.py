"""The zips of Stable-Baselines3 and Stable-Baselines 2."""

import base64
from collections.abc import Callable
from typing import Any

from rlstash.foreign.arrays import npz_arrays
from rlstash.foreign.files import File
from rlstash.foreign.folders import Folder, open_zip
from rlstash.foreign.result import Foreign, as_step
from rlstash.foreign.unpickle import loads
from rlstash.foreign.values import owned


def read_sb3(folder: Folder, read_file: Callable[[File], Foreign]) -> Foreign:
    names = dict.fromkeys(["policy.pth", *(name for name in folder.names if name.endswith(".pth"))])
    data = {name.removesuffix(".pth"): read_file(folder.file(name)).data for name in names}
    config = _settings(folder.file("data"))
    return Foreign("sb3", folder.where, data, as_step(config.get("num_timesteps")), config, weights="policy")


def read_sb2(folder: Folder) -> Foreign:
    arrays = npz_arrays(open_zip(folder.file("parameters")))
    data = {"parameters": {name: arrays[name] for name in folder.file("parameter_list").json()}}
    config = _settings(folder.file("data"))
    return Foreign("sb2", folder.where, data, as_step(config.get("num_timesteps")), config, weights="parameters")


def _settings(file: File) -> dict[str, Any]:
    """Return the model's attributes. What JSON cannot hold is a pickle, beside a printed copy that is rounded."""
    settings = dict(file.json().items())
    for key, value in settings.items():
        if isinstance(value, dict) and ":serialized:" in value:
            settings[key] = owned(loads(file, base64.b64decode(value[":serialized:"])))
    return settings
