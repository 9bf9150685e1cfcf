"""The zips of Stable-Baselines3 and Stable-Baselines 2."""

import base64
import re
from typing import Any

from rlstash.foreign.archives import open_zip
from rlstash.foreign.arrays import npz_arrays
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader, Foreign, as_step
from rlstash.foreign.unpickle import loads
from rlstash.foreign.values import owned


def is_sb3(folder: InputFolder) -> bool:
    return "_stable_baselines3_version" in folder or ("data" in folder and "policy.pth" in folder)


def is_sb2(folder: InputFolder) -> bool:
    return "data" in folder and ("parameter_list" in folder or "parameters" in folder)


def read_sb3(folder: InputFolder, read_file: FileReader) -> Foreign:
    others = [name for name in folder.names if name.endswith(".pth") and name != "policy.pth"]
    data = {name.removesuffix(".pth"): read_file(folder.file(name)).data for name in ["policy.pth", *others]}
    config = _settings(folder.file("data"))
    step = as_step(config.get("num_timesteps"))
    return Foreign("sb3", folder.where, data, step=step, config=config, weights="policy")


def read_sb2(folder: InputFolder) -> Foreign:
    arrays = npz_arrays(open_zip(folder.file("parameters")))
    data = {"parameters": {name: arrays[name] for name in folder.file("parameter_list").json()}}
    config = _settings(folder.file("data"))
    step = as_step(config.get("num_timesteps"))
    return Foreign("sb2", folder.where, data, step=step, config=config, weights="parameters")


def add_normalizer(result: Foreign, folder: InputFolder, read_file: FileReader, step: int | None = None) -> None:
    """Add the `VecNormalize` that was saved with an SB3 model: by the callback at `step`, or else by the zoo."""
    if result.format != "sb3" or "normalizer" in result.data:
        return
    if step is None:
        pattern = r"vec_?normalize\.pkl$"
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
