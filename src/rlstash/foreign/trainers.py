"""What one file of Sample Factory, rl_games, ML-Agents, skrl, d3rlpy or Keras says: step, policy, config, metrics."""

import re
from typing import Any

from rlstash.foreign import experiments, numbered
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import Foreign, as_step, fields, numbers
from rlstash.foreign.settings import json_settings, yaml_settings

_ML_AGENTS_STEP = "_GlobalSteps__global_step"
_NUMBER = re.compile(r"-?[0-9]+\.?[0-9]*(e[-+][0-9]+)?")


def describe(result: Foreign, folder: InputFolder, name: str) -> None:
    """Add to `result` what its layout says, and its name, and the files around its `folder`."""
    match result.data:
        case {"train_step": _, "env_steps": step}:
            _sample_factory(result, as_step(step), folder, name)
        case {"epoch": _, "frame": _} if "model" in result.data or "actor" in result.data:
            _rl_games(result, folder, name)
        case {"global_step": dict(counter)} if _ML_AGENTS_STEP in counter:
            _ml_agents(result, as_step(counter[_ML_AGENTS_STEP]), folder)
        case {"torch": dict(modules), "config": str(), "version": _}:  # d3rlpy's
            result.weights = _first_of(modules, ("policy", "imitator", "q_funcs", "transformer"), inside="torch/")
        case dict() if name == "model.weights.h5":  # as in a .keras file
            result.config |= json_settings(folder, "config.json")
        case dict() if _is_skrl(result.data, name):
            _skrl(result, folder, name)
        case dict() if folder.name == "checkpoints" and name.startswith(experiments.SKRL_POLICIES):  # stored apart
            result.default_step(_skrl_step(name))


def _first_of(data: dict[Any, Any], keys: tuple[str, ...], inside: str = "") -> str | None:
    return next((inside + key for key in keys if key in data), None)


def _add_metric(result: Foreign, name: str, text: str) -> None:
    if number := _NUMBER.search(text):
        result.metrics.setdefault(name, float(number[0]))


def _sample_factory(result: Foreign, step: int | None, folder: InputFolder, name: str) -> None:
    result.default_step(step)
    result.weights = _first_of(result.data, ("model",))
    found = experiments.SAMPLE_FACTORY_FILE.fullmatch(name)
    if found and found["metric"]:
        _add_metric(result, found["metric"], found["value"])
    policy = folder.parent() if folder.name == "milestones" else folder
    if policy and experiments.SAMPLE_FACTORY_FOLDER.fullmatch(policy.name) and (experiment := policy.parent()):
        result.config |= json_settings(experiment, "config.json") or json_settings(experiment, "cfg.json")


def _rl_games(result: Foreign, folder: InputFolder, name: str) -> None:
    """It writes no config itself. IsaacGymEnvs and Isaac Lab do."""
    result.weights = _first_of(result.data, ("model", "actor"))
    if found := experiments.RL_GAMES_FILE.fullmatch(name):
        _add_metric(result, "reward", found["reward"])
    if folder.name == "nn" and (experiment := folder.parent()):
        result.config |= yaml_settings(experiment, "config.yaml") or yaml_settings(experiment, "params/agent.yaml")


def _ml_agents(result: Foreign, step: int | None, folder: InputFolder) -> None:
    result.default_step(step)
    result.weights = _first_of(result.data, ("Policy",))
    experiment = folder.parent()
    if experiment is None:
        return
    result.config |= yaml_settings(experiment, "configuration.yaml")
    status = json_settings(experiment, "run_logs/training_status.json")
    saves = fields(status.get(folder.name)).get("checkpoints")
    for save in map(fields, saves if isinstance(saves, list) else ()):
        if save.get("steps") == step:
            result.metrics |= numbers({"reward": save.get("reward")})


def _is_skrl(data: dict[Any, Any], name: str) -> bool:
    """The file has an agent's modules by name, or one such dict for each agent."""
    found = experiments.SKRL_FILE.fullmatch(name) or experiments.SKRL_BEST.fullmatch(name)
    if not found or found["name"] != "agent":
        return False
    return any(_first_of(fields(agent), experiments.SKRL_POLICIES) for agent in (data, *data.values()))


def _skrl(result: Foreign, folder: InputFolder, name: str) -> None:
    result.default_step(_skrl_step(name))
    describe_skrl(result, folder)


def _skrl_step(name: str) -> int | None:
    found = experiments.SKRL_FILE.fullmatch(name)
    if not found or numbered.counts_no_steps(found["name"]) or int(found["step"]) < experiments.SKRL_FIRST_STEP:
        return None
    return int(found["step"])


def describe_skrl(result: Foreign, folder: InputFolder) -> None:
    """It writes no config itself. Isaac Lab does."""
    result.weights = _first_of(result.data, experiments.SKRL_POLICIES)
    if folder.name == "checkpoints" and (experiment := folder.parent()):
        result.config |= yaml_settings(experiment, "params/agent.yaml")
