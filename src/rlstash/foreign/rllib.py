"""RLlib's three layouts, each as `{policy id: {"weights": ..., ...}}` under `policies`."""

import base64
from collections.abc import Callable
from typing import Any

from rlstash.errors import CorruptCheckpoint
from rlstash.foreign.arrays import read_npy
from rlstash.foreign.files import File
from rlstash.foreign.folders import Folder
from rlstash.foreign.result import Foreign, as_step, fields
from rlstash.foreign.unpickle import loads
from rlstash.foreign.values import TYPE, Placeholder, owned

_SUFFIXES = ("pkl", "msgpck", "msgpack")
_SPACES = {"box": "Box", "discrete": "Discrete", "multi-discrete": "MultiDiscrete", "multi-binary": "MultiBinary"}


def is_checkpoint(folder: Folder) -> bool:
    if "learner_group/" in folder or "rl_module/" in (folder.folder("learner") if "learner/" in folder else folder):
        return True
    return any(_state_name(folder, stem) for stem in ("algorithm_state", "policy_state", "module_state"))


def _state_name(folder: Folder, stem: str) -> str | None:
    return next((name for suffix in _SUFFIXES if (name := f"{stem}.{suffix}") in folder), None)


def read_folder(folder: Folder, read_file: Callable[[File], Foreign]) -> Foreign:
    """Read an algorithm's folder, or any of those inside it that lead to weights."""

    def state(folder: Folder, stem: str) -> Any:
        name = _state_name(folder, stem)
        return read_file(folder.file(name)).data if name else {}

    def policy(folder: Folder) -> tuple[Any, dict[str, Any]]:
        """Return a policy's state and its settings."""
        if _state_name(folder, "module_state"):
            _, settings = fields(state(folder, "class_and_ctor_args")).get("ctor_args_and_kwargs", ((), {}))
            return {"weights": state(folder, "module_state")}, owned(fields(settings))
        file = folder.file(_state_name(folder, "policy_state") or "policy_state.pkl")
        return (data := read_file(file).data), read_policy(file, data).config

    data = {"algorithm": state(folder, "algorithm_state")}
    home = folder
    for name in ("policies/", "learner_group/", "learner/", "rl_module/"):
        if name == "rl_module/" and name in home:
            data["learner"] = state(home, "state")  # its optimizers
        home = home.folder(name) if name in home else home
    if home is folder and not data["algorithm"] and (_state_name(folder, "policy_state") or not folder.subfolders()):
        own, config = policy(folder)
        return Foreign("rllib", folder.where, own, as_step(own.get("global_timestep")), config, weights="weights")
    policies = {each.name: policy(each) for each in home.subfolders()}
    if not policies:
        raise CorruptCheckpoint(f"{folder.where} is incomplete: its policies, which hold the weights, are missing.")
    return _assemble(folder.where, {key: part for key, part in data.items() if part}, policies, data["algorithm"])


def read_single(file: File, data: dict[str, Any]) -> Foreign:
    """Up to Ray 2.0, one pickle holds the worker's state as a second pickle."""
    worker = fields(loads(file, data["worker"]))
    policies = {}
    for name, state in fields(worker.pop("state")).items():
        state = state if isinstance(state, dict) and "weights" in state else {"weights": state}
        policies[name] = state, read_policy(file, state).config
    return _assemble(file.where, {**data, "worker": worker}, policies, {"config": worker.get("policy_config"), **data})


def read_policy(file: File, state: dict[str, Any]) -> Foreign:
    spec = fields(state.get("policy_spec"))
    spaces = {key: _space(file, spec[key]) for key in ("observation_space", "action_space") if spec.get(key)}
    config = owned({**fields(spec.get("config")), **spaces})
    weights = None if state.get("weights") is None else "weights"
    return Foreign("rllib", file.where, state, as_step(state.get("global_timestep")), config, weights=weights)


def _assemble(where: str, rest: dict[str, Any], policies: dict[str, Any], algorithm: dict[str, Any]) -> Foreign:
    data = {"policies": {name: state for name, (state, _) in policies.items()}, **rest}
    step, config = as_step(algorithm.get("training_iteration")), owned(fields(algorithm.get("config")))
    if len(policies) != 1:
        return Foreign("rllib", where, data, step, config)
    ((name, (state, settings)),) = policies.items()
    weights = None if state.get("weights") is None else f"policies/{name}/weights"
    return Foreign("rllib", where, data, step, config | settings, weights=weights)


def _space(file: File, space: Any) -> Any:
    """Give a space that RLlib spelled as a dict the fields of a pickled one."""
    entries = fields(space)
    if isinstance(entries.get("space"), dict):
        return _space(file, entries["space"])
    kind = entries.pop("space", None)
    if kind in ("dict", "tuple"):
        inner = entries["spaces"]
        spaces = [_space(file, s) for s in inner] if kind == "tuple" else {k: _space(file, inner[k]) for k in inner}
        return Placeholder({TYPE: f"gymnasium.spaces.{kind.title()}", "spaces": spaces})
    if kind not in _SPACES:
        return space
    for key in {"low", "high", "nvec", "n"} & set(entries):
        if isinstance(entries[key], str):  # base64 of zlib of npy
            entries[key] = read_npy(file.holding(base64.b64decode(entries[key])).decompressed("zlib"))
    return Placeholder({**entries, TYPE: f"gymnasium.spaces.{_SPACES[kind]}"})
