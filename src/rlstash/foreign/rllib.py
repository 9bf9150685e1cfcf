"""RLlib's three layouts, each as `{policy id: {"weights": ..., ...}}` under `policies`."""

import base64
from collections.abc import Callable
from typing import Any

from rlstash.foreign.arrays import read_npy
from rlstash.foreign.files import File
from rlstash.foreign.folders import Folder
from rlstash.foreign.result import Foreign, as_step, fields
from rlstash.foreign.unpickle import loads
from rlstash.foreign.values import TYPE, Placeholder, owned

_SUFFIXES = ("pkl", "msgpck", "msgpack")
_SPACES = {"box": "Box", "discrete": "Discrete", "multi-discrete": "MultiDiscrete", "multi-binary": "MultiBinary"}


def is_checkpoint(folder: Folder) -> bool:
    stems = ("algorithm_state", "policy_state", "module_state")
    return "learner_group/" in folder or any(f"{stem}.{suffix}" in folder for stem in stems for suffix in _SUFFIXES)


def read_folder(folder: Folder, read_file: Callable[[File], Foreign]) -> Foreign:
    def state(folder: Folder, stem: str) -> Any:
        name = next((name for suffix in _SUFFIXES if (name := f"{stem}.{suffix}") in folder), None)
        return name and read_file(folder.file(name)).data

    if (policy := state(folder, "policy_state")) is not None:
        return read_policy(folder.file(next(n for n in folder.names if n.startswith("policy_state."))), policy)
    algorithm = fields(state(folder, "algorithm_state") or state(folder, "state"))
    data: dict[str, Any] = {"algorithm": algorithm} if algorithm else {}
    policies = {each.name: state(each, "policy_state") for each in folder.folder("policies").subfolders()}
    learner = folder.folder("learner_group").folder("learner")
    modules = learner.folder("rl_module") if "learner_group/" in folder else folder
    own = {} if policies or "learner_group/" in folder else state(folder, "module_state")
    arguments = {}
    for module in [folder] if own else [] if policies else modules.subfolders():
        if (weights := state(module, "module_state")) is not None:
            policies[module.name] = {"weights": weights}
            arguments = fields(state(module, "class_and_ctor_args")).get("ctor_args_and_kwargs", ((), {}))[1]
    if (optimizers := state(learner, "state")) is not None:
        data["learner"] = optimizers
    if None in policies.values() or not policies:
        folder.file("policies/*/policy_state.pkl")  # says that it is missing
    if own:
        return Foreign("rllib", folder.where, {"weights": own}, None, owned(fields(arguments)), weights="weights")
    result = _assemble(folder.file(next(name for name in folder.names if "/" not in name)), data, policies, algorithm)
    result.where = folder.where
    if len(policies) == 1:
        result.config.update(owned(fields(arguments)))
    return result


def read_single(file: File, data: dict[str, Any]) -> Foreign:
    """Up to Ray 2.0, one pickle holds the worker's state as a second pickle."""
    worker = fields(loads(file, data["worker"]))
    policies = {
        name: state if isinstance(state, dict) and "weights" in state else {"weights": state}
        for name, state in fields(worker.pop("state")).items()
    }
    return _assemble(file, {**data, "worker": worker}, policies, {"config": worker.get("policy_config"), **data})


def read_policy(file: File, state: dict[str, Any]) -> Foreign:
    spec = fields(state.get("policy_spec"))
    spaces = {key: _space(file, spec[key]) for key in ("observation_space", "action_space") if spec.get(key)}
    config = owned({**fields(spec.get("config")), **spaces})
    weights = None if state.get("weights") is None else "weights"
    return Foreign("rllib", file.where, state, as_step(state.get("global_timestep")), config, weights=weights)


def _assemble(file: File, data: dict[str, Any], policies: dict[str, Any], algorithm: dict[str, Any]) -> Foreign:
    result = Foreign("rllib", file.where, {"policies": policies, **data}, as_step(algorithm.get("training_iteration")))
    result.config = owned(fields(algorithm.get("config")))
    if len(policies) == 1:
        ((name, state),) = policies.items()
        policy = read_policy(file, state)
        result.config.update(policy.config)
        result.weights = policy.weights and f"policies/{name}/weights"
    return result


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
