"""RLlib's three layouts, each as `{policy id: {"weights": ..., ...}}` under `policies`."""

import base64
import re
from typing import Any, NamedTuple

from rlstash.errors import CorruptCheckpoint
from rlstash.foreign import other_files
from rlstash.foreign.arrays import read_npy
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader, Foreign, as_step, fields
from rlstash.foreign.unpickle import loads
from rlstash.foreign.values import TYPE, Placeholder, owned

_SUFFIXES = ("pkl", "msgpck", "msgpack")
_NO_STATE = re.compile(r"(rllib_checkpoint|metadata)\.json|class_and_ctor_args\.\w+|.*\.tune_metadata")
_SPACES = {"box": "Box", "discrete": "Discrete", "multi-discrete": "MultiDiscrete", "multi-binary": "MultiBinary"}


class _Policy(NamedTuple):
    state: Any
    config: dict[str, Any]


def is_checkpoint(folder: InputFolder) -> bool:
    if "learner_group/" in folder or "rl_module/" in _enter(folder, "learner/"):
        return True
    return any(_state_name(folder, stem) for stem in ("algorithm_state", "policy_state", "module_state"))


def read_folder(folder: InputFolder, read_file: FileReader) -> Foreign:
    """Read an algorithm's folder, or any of those inside it that lead to weights."""
    done = set()

    def read_and_note(file: InputFile) -> Foreign:
        done.add(file.where)
        return read_file(file)

    def is_known(inside: InputFolder, name: str) -> bool:
        return f"{inside.where}/{name}" in done or _NO_STATE.fullmatch(name) is not None

    result = _read_models(folder, read_and_note)
    other_files.add(result.data, folder, read_file, is_known)  # env runners, their filters, and whatever is new
    return result


def _read_models(folder: InputFolder, read_file: FileReader) -> Foreign:
    algorithm = _read_state(folder, "algorithm_state", read_file)
    others = {"algorithm": algorithm} if algorithm else {}
    if algorithm and "config" not in algorithm:  # the new stack has it as the constructor's argument
        algorithm = {**algorithm, "config": _constructor(folder, read_file).get("config")}
    inner = folder  # ends as the one that has a subfolder for each policy
    for name in ("policies/", "learner_group/", "learner/"):
        inner = _enter(inner, name)
    if "rl_module/" in inner:
        if learner := _read_state(inner, "state", read_file):  # its optimizers
            others["learner"] = learner
        inner = inner.folder("rl_module/")
    if inner is folder and not algorithm and _is_one_policy(folder):
        state, config = _read_policy_folder(folder, read_file)
        step = as_step(state.get("global_timestep"))
        return Foreign("rllib", folder.where, state, step=step, config=config, weights="weights")
    policies = _read_policies(inner, read_file)
    if not policies:
        raise CorruptCheckpoint(f"{folder.where} is incomplete: its policies, which hold the weights, are missing.")
    return _assemble(folder.where, policies, others, algorithm)


def _enter(folder: InputFolder, name: str) -> InputFolder:
    """Return the subfolder if it is there, and else the folder itself."""
    return folder.folder(name) if name in folder else folder


def _is_one_policy(folder: InputFolder) -> bool:
    return _state_name(folder, "policy_state") is not None or not folder.subfolders()


def _state_name(folder: InputFolder, stem: str) -> str | None:
    for suffix in _SUFFIXES:
        if f"{stem}.{suffix}" in folder:
            return f"{stem}.{suffix}"
    return None


def _read_state(folder: InputFolder, stem: str, read_file: FileReader) -> Any:
    name = _state_name(folder, stem)
    return read_file(folder.file(name)).data if name else {}


def _constructor(folder: InputFolder, read_file: FileReader) -> dict[str, Any]:
    """Return the arguments of the folder's component, by name. An algorithm takes its config first."""
    stored = fields(_read_state(folder, "class_and_ctor_args", read_file))
    args, kwargs = stored.get("ctor_args_and_kwargs", ((), {}))
    if args and _state_name(folder, "algorithm_state"):
        return {"config": args[0]}
    return fields(kwargs)


def _read_policies(folder: InputFolder, read_file: FileReader) -> dict[str, _Policy]:
    subfolders = folder.subfolders()
    if folder.name != "policies":  # beside modules there may be other components
        subfolders = [each for each in subfolders if not _state_name(each, "state")]
    return {each.name: _read_policy_folder(each, read_file) for each in subfolders}


def _read_policy_folder(folder: InputFolder, read_file: FileReader) -> _Policy:
    if _state_name(folder, "module_state"):
        weights = _read_state(folder, "module_state", read_file)
        return _Policy({"weights": weights}, owned(_constructor(folder, read_file)))
    file = folder.file(_state_name(folder, "policy_state") or "policy_state.pkl")
    state = read_file(file).data
    return _Policy(state, read_policy(file, state).config)


def read_single(file: InputFile, data: dict[str, Any]) -> Foreign:
    """Up to Ray 2.0, one pickle holds the worker's state as a second pickle."""
    worker = fields(loads(file, data["worker"]))
    policies = {}
    for name, state in fields(worker.pop("state")).items():
        if not isinstance(state, dict) or "weights" not in state:
            state = {"weights": state}
        policies[name] = _Policy(state, read_policy(file, state).config)
    algorithm = {"config": worker.get("policy_config"), **data}
    return _assemble(file.where, policies, {**data, "worker": worker}, algorithm)


def read_policy(file: InputFile, state: dict[str, Any]) -> Foreign:
    spec = fields(state.get("policy_spec"))
    spaces = {key: _space(file, spec[key]) for key in ("observation_space", "action_space") if spec.get(key)}
    config = owned({**fields(spec.get("config")), **spaces})
    step = as_step(state.get("global_timestep"))
    weights = None if state.get("weights") is None else "weights"
    return Foreign("rllib", file.where, state, step=step, config=config, weights=weights)


def _assemble(where: str, policies: dict[str, _Policy], others: dict[str, Any], algorithm: dict[str, Any]) -> Foreign:
    """Only a lone policy adds its settings to the algorithm's, and counts as the checkpoint's weights."""
    data = {"policies": {name: policy.state for name, policy in policies.items()}, **others}
    step = as_step(algorithm.get("training_iteration"))
    config = owned(fields(algorithm.get("config")))
    weights = None
    if len(policies) == 1:
        (name,) = policies
        config |= policies[name].config
        if policies[name].state.get("weights") is not None:
            weights = f"policies/{name}/weights"
    return Foreign("rllib", where, data, step=step, config=config, weights=weights)


def _space(file: InputFile, space: Any) -> Any:
    """Give a space that RLlib spelled as a dict the fields of a pickled one."""
    entries = fields(space)
    if isinstance(entries.get("space"), dict):
        return _space(file, entries["space"])
    kind = entries.pop("space", None)
    if kind == "tuple":
        items = [_space(file, inner) for inner in entries["spaces"]]
        return Placeholder({TYPE: "gymnasium.spaces.Tuple", "spaces": items})
    if kind == "dict":
        named = {key: _space(file, inner) for key, inner in entries["spaces"].items()}
        return Placeholder({TYPE: "gymnasium.spaces.Dict", "spaces": named})
    if kind not in _SPACES:
        return space
    for key in ("low", "high", "nvec", "n"):
        if isinstance(entries.get(key), str):  # base64 of zlib of npy
            packed = file.holding(base64.b64decode(entries[key]))
            entries[key] = read_npy(packed.decompressed("zlib"))
    return Placeholder({**entries, TYPE: f"gymnasium.spaces.{_SPACES[kind]}"})
