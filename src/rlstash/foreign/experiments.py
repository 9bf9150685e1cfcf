"""An experiment's checkpoints: where they lie, the step of each, and which is the best.

Sample Factory, rl_games, ML-Agents and skrl have names of their own. numbered.py reads those of all other tools.
"""

import re
from collections import defaultdict
from typing import Any

from rlstash.errors import CheckpointNotFound, CorruptCheckpoint, DamageWarning, warn
from rlstash.foreign import numbered
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.result import FileReader
from rlstash.text import quoted

# A checkpoint's path in its folder; or, if it takes several files, theirs by the names of their parts.
Entry = str | dict[str, str]

_STEP = r"(?P<step>[0-9]{1,18})"
SAMPLE_FACTORY_FOLDER = re.compile(r"checkpoint_p[0-9]+/?")
SAMPLE_FACTORY_FILE = re.compile(rf"(checkpoint|best)_[0-9]{{9,}}_{_STEP}(_(?P<metric>.+)_(?P<value>[^_]+))?\.pth")
RL_GAMES_FILE = re.compile(rf"(last_)?(?P<name>.+?)_?(?P<unit>ep|frame)_?{_STEP}_?rew(?P<reward>.*)\.pth")
_ML_AGENTS_FILE = re.compile(rf"(?P<name>.+-){_STEP}\.pt")
SKRL_FILE = re.compile(rf"(?P<name>.+)_{_STEP}\.(pt|pickle)")
SKRL_BEST = re.compile(r"best_(?P<name>.+)\.(pt|pickle)")
SKRL_POLICIES = ("policy", "q_network")
SKRL_FIRST_STEP = 2  # it never saves sooner, so agent_0 and agent_1 are two agents
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)


def checkpoints_in(experiment: InputFolder) -> InputFolder | None:
    """Return the subfolder that holds an experiment's checkpoints."""
    names = [name for name in experiment.names if SAMPLE_FACTORY_FOLDER.fullmatch(name) and name.endswith("/")]
    if not names and "nn/" in experiment and _pth_files(experiment.folder("nn")):
        names = ["nn/"]
    if not names and ("configuration.yaml" in experiment or "run_logs/" in experiment):
        names = [f"{each.name}/" for each in experiment.subfolders() if _is_an_ml_agents_policy(each)]
    if len(names) > 1:
        raise CheckpointNotFound(
            f"{experiment.where} holds several policies: {quoted(names)}. Give the path of the one that you want."
        )
    return experiment.folder(names[0]) if names else None


def _is_an_ml_agents_policy(folder: InputFolder) -> bool:
    return "checkpoint.pt" in folder or bool(_ml_agents_series(folder))


def _pth_files(folder: InputFolder) -> list[str]:
    return [name for name in folder.names if name.endswith(".pth")]


def series(folder: InputFolder, read_file: FileReader) -> dict[int, Entry]:
    """Return any folder's checkpoints by ascending step, if it holds just one series of them."""
    found = (
        _sample_factory_series(folder)
        or _rl_games_series(folder, read_file)
        or _ml_agents_series(folder)
        or numbered.series(folder)
        or _skrl_series(folder)
    )
    return dict(sorted(found.items()))


def _matches(pattern: re.Pattern[str], folder: InputFolder) -> list[re.Match[str]]:
    return [found for name in folder.names if (found := pattern.fullmatch(name))]


def _sample_factory_series(folder: InputFolder) -> dict[int, str]:
    """Its names hold the count of updates, and then that of environment steps."""
    steps = {}
    if "milestones/" in folder:
        for found in _matches(SAMPLE_FACTORY_FILE, folder.folder("milestones")):
            steps[int(found["step"])] = f"milestones/{found[0]}"
    return steps | {int(found["step"]): found[0] for found in _matches(SAMPLE_FACTORY_FILE, folder)}


def _rl_games_series(folder: InputFolder, read_file: FileReader) -> dict[int, str]:
    """The step is the epoch. The name of a run's last file may give the frame instead, so that one is opened."""
    files = _matches(RL_GAMES_FILE, folder)
    if len({found["name"] for found in files}) != 1:
        return {}
    steps = {}
    for found in files:
        step = int(found["step"]) if found["unit"] == "ep" else _step_inside(folder, found[0], read_file)
        if step is not None:
            steps[step] = found[0]
    return steps


def _step_inside(folder: InputFolder, name: str, read_file: FileReader) -> int | None:
    try:
        return read_file(folder.file(name)).step
    except CorruptCheckpoint as error:
        warn(f"One checkpoint is passed over: {error}", DamageWarning)
        return None


def _ml_agents_series(folder: InputFolder) -> dict[int, str]:
    """Its checkpoint.pt is a copy of the newest, and each .onnx file an export."""
    files = _matches(_ML_AGENTS_FILE, folder)
    names = {found["name"] for found in files}
    is_marked = "checkpoint.pt" in folder or all(f"{found[0].removesuffix('pt')}onnx" in folder for found in files)
    if len(names) != 1 or not (names == {f"{folder.name}-"} or is_marked) or numbered.counts_no_steps(*names):
        return {}
    return {int(found["step"]): found[0] for found in files}


def _skrl_series(folder: InputFolder) -> dict[int, Any]:
    """It writes a whole agent at each step, or with `store_separately` a file for each of its modules."""
    steps: dict[int, dict[str, str]] = defaultdict(dict)
    for found in _matches(SKRL_FILE, folder):
        if not SKRL_BEST.fullmatch(found[0]):  # such as best_critic_1.pt
            steps[int(found["step"])][found["name"]] = found[0]
    names = {name for files in steps.values() for name in files}
    if not steps or min(steps) < SKRL_FIRST_STEP:
        return {}
    if names == {"agent"}:
        is_marked = folder.name == "checkpoints" or _matches(SKRL_BEST, folder)
        return {step: files["agent"] for step, files in steps.items()} if is_marked else {}
    if not _are_skrl_modules(names):
        return {}
    *earlier, newest = sorted(steps)
    if earlier:  # it may be half written, so it must have all the files that the one before has
        suffix = next(iter(steps[newest].values())).rpartition(".")[2]
        steps[newest] = {name: f"{name}_{newest}.{suffix}" for name in steps[earlier[-1]]} | steps[newest]
    return steps


def _are_skrl_modules(names: set[str]) -> bool:
    return len(names) > 1 and any(name.endswith(SKRL_POLICIES) for name in names)


def best(folder: InputFolder) -> Entry:
    """Return the checkpoint that its tool has marked as the best."""
    names = [name for name in numbered.without_companions(numbered.candidates(folder)) if _BEST.search(name)]
    modules = {found["name"]: found[0] for found in _matches(SKRL_BEST, folder)}
    if _are_skrl_modules(set(modules)):
        return modules
    if names and all(map(SAMPLE_FACTORY_FILE.fullmatch, names)):  # it deletes the former best after the new is written
        return names[-1]
    names = _rl_games_best(folder) or names
    if len(names) == 1:
        return names[0]
    found = f"several checkpoints there are marked best: {quoted(names)}" if names else "nothing there is marked best"
    raise CheckpointNotFound(
        f"There is no rlstash run or pool at {folder.where!r}, and {found}. So there is no @best. "
        "Name a file, or a step as in @STEP: `rlstash ls` lists the steps, with any metrics."
    )


def _rl_games_best(folder: InputFolder) -> list[str]:
    """It keeps the best under the experiment's bare name."""
    own = {f"{found['name']}.pth" for found in _matches(RL_GAMES_FILE, folder)}
    if not own and folder.name == "nn":
        return _pth_files(folder)
    return [name for name in folder.names if name in own]
