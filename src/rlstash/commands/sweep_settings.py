"""How the configs of a sweep's runs differ, and which runs are seeds of one setting."""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from rlstash.commands.sweep_runs import RunSummary

_MOST_DEPTH = 8  # of nested settings
_MOST_BITS = 4096  # Python refuses to spell a much longer int in decimal
_MOST_SETTINGS = 5000  # of one run. Sharing can give a small config exponentially many.

# These match a setting's name, spelled as lower-case words with spaces between.
_SEED = re.compile(r"(^| )(seed|random state|rng|repeat|repetition|replicate|trial)( (id|idx|index))?$")
_NOT_A_SEED = re.compile(r"(^| )(action|frame|num|n|per|use) (seed|repeat|repetition|trial)$")
_BOOKKEEPING = re.compile(
    r"(^| )(wandb|hydra|slurm|mlflow|tensorboard)( |$)"
    r"|(^| )(run|job|trial) ?(name|id|num|number|index|idx)$"
    r"|(^| )(log|logs|logging|out|output|save|run|work|results?|exp|experiment|tb|video) ?(dir|path|folder|file)$"
    r"|(^| )(ckpt|checkpoint) ?(dir|folder)$"
    r"|(^| )(timestamp|date|datetime|uuid|host|hostname|pid|port|device|gpu|gpu id|device id|local rank)$"
)
_NAME_OR_PLACE = re.compile(r"(^| )(name|id|tag|label|comment|notes?|dir|path|folder|file|out|output|run|location)$")
_TASK = re.compile(r"(^| )(env|environment|task|game|gym|scenario|map|domain)( (id|name))?$")
_SUBJECT = re.compile(r"(^| )(env|environment|task|game|algo|algorithm|agent|model|policy|data|dataset)( |$)")
_INPUT = re.compile(r"(^| )(init|load|pretrained|teacher|expert|warm|from|opponent)( |$)")

_SINCE_1970 = r"(?<![0-9])1[5-9][0-9]{8}(?:[0-9]{3})?(?:\.[0-9]+)?(?![0-9])"
_DATE = r"(?<![0-9])20[0-9]{2}[-_./]?[01][0-9][-_./]?[0-3][0-9](?:[-_T /]?[0-9]{2}(?:[-_:.]?[0-9]{2}){1,2}[.0-9]*)?"
_TIME = re.compile(rf"{_SINCE_1970}|{_DATE}|(?<![0-9])[0-2][0-9][-:][0-5][0-9][-:][0-5][0-9](?![0-9])")
_COUNTED_FOLDER = re.compile(r"(?<![a-z])(seed|s|run|trial|rep)[-_=]?[0-9]+|(?<![^/])[0-9]+(?![^/])", re.IGNORECASE)


class Group(NamedTuple):
    """The runs of one setting."""

    runs: list[RunSummary]
    folder: str = ""  # their names with "*" for seeds and times, if the configs alone do not tell them from others


class Settings:
    """The flattened configs of those runs that have one. Nested names are joined by dots.

    Attributes:
        shared: the settings that are the same in all of them.
        choices: the names of those that make one experiment differ from another.
        telling: the first of the `choices`, which are enough to tell all experiments apart.
        seeds: the names of those that differ and are seeds.
        labels: the names of those that differ only as a run's name, folder, time or machine does.
        task: the one among the `choices` that names the environment, if one does.
    """

    def __init__(self, runs: list[RunSummary]) -> None:
        self._runs = [run for run in runs if run.config is not None]
        self._values = {run.name: _flattened(run.config) for run in self._runs}
        names = dict.fromkeys(name for values in self._values.values() for name in values)
        # What is compared: for each setting, its spelling in each run.
        self._columns = {name: [self._spelled(run, name) for run in self._runs] for name in names}
        differing = [name for name in names if len(set(self._columns[name])) > 1]
        self.shared = {name: self.of(self._runs[0])[name] for name in names if len(set(self._columns[name])) == 1}
        self.seeds = [name for name in differing if _is_seed(name)]
        self._seed_of = self._rows([name for name in names if _is_seed(name)])
        others = [name for name in differing if name not in self.seeds]
        self.labels = [name for name in others if self._is_label(name)]
        self.telling, implied = self._split_by_use([name for name in others if name not in self.labels])
        self.choices = self.telling + implied
        self.task = next((name for name in self.choices if _TASK.search(_words(name))), None)

    def of(self, run: RunSummary) -> dict[str, Any]:
        return self._values.get(run.name, {})

    def groups(self) -> list[Group]:
        """Runs with equal choices and a seed each are one group. Without such seeds, their folders must agree too."""
        alike: dict[tuple[str | None, ...], list[int]] = defaultdict(list)
        for index, choices in enumerate(self._rows(self.choices)):
            alike[choices].append(index)
        groups = []
        for indexes in alike.values():
            runs = [self._runs[index] for index in indexes]
            by_folder: dict[str, list[RunSummary]] = defaultdict(list)
            for run in runs:
                by_folder[self._folder(run)].append(run)
            has_a_seed_each = len({self._seed_of[index] for index in indexes}) == len(indexes)
            if has_a_seed_each or len(by_folder) == 1:
                groups.append(Group(runs))
            else:
                groups += [Group(some, folder) for folder, some in by_folder.items()]
        return groups

    def _folder(self, run: RunSummary) -> str:
        name = _COUNTED_FOLDER.sub("*", _TIME.sub("*", run.name))
        for seed in self.seeds:
            name = _as_a_number(self.of(run).get(seed)).sub("*", name)
        return name

    def _spelled(self, run: RunSummary, name: str) -> str | None:
        values = self.of(run)
        return _comparable(values[name]) if name in values else None

    def _rows(self, names: list[str]) -> list[tuple[str | None, ...]]:
        return [tuple(self._columns[name][index] for name in names) for index in range(len(self._runs))]

    def _is_label(self, name: str) -> bool:
        words = _words(name)
        if _BOOKKEEPING.search(words):
            return True
        having = [index for index, run in enumerate(self._runs) if name in self.of(run)]
        values = [self.of(self._runs[index])[name] for index in having]
        if all(map(_is_a_time, values)) and not _SUBJECT.search(words) and not _INPUT.search(words):
            return True
        if not all(isinstance(value, str | PurePath) for value in values):
            return False
        # A choice comes up again with another seed. Text that never does is a name, if something else suggests so.
        seeds_by_value = defaultdict(set)
        for index in having:
            seeds_by_value[self._columns[name][index]].add(self._seed_of[index])
        if not self.seeds or len(seeds_by_value) < 2 or any(len(seeds) > 1 for seeds in seeds_by_value.values()):
            return False
        if all(self._has_its_seed(self._runs[index], name) for index in having):
            return True
        return not _SUBJECT.search(words) and (bool(_NAME_OR_PLACE.search(words)) or all(map(_is_an_id, values)))

    def _has_its_seed(self, run: RunSummary, name: str) -> bool:
        values = self.of(run)
        text = re.sub(r"-v[0-9]+", "", str(values[name]))  # an environment's version is no seed
        return any(_as_a_number(values.get(seed)).search(text) for seed in self.seeds)

    def _split_by_use(self, names: list[str]) -> tuple[list[str], list[str]]:
        """Return those that tell more runs apart, and those that follow from them, as PPO's own do from "algo"."""

        def order(name: str) -> tuple[bool, bool]:
            return None in self._columns[name], not _SUBJECT.search(_words(name))

        telling, implied = [], []
        kinds = [0] * len(self._runs)  # equal for the runs that are not told apart yet
        for name in sorted(names, key=order):
            numbers: dict[tuple[int, str | None], int] = {}
            finer = [numbers.setdefault(pair, len(numbers)) for pair in zip(kinds, self._columns[name], strict=True)]
            if len(numbers) > len(set(kinds)):
                telling.append(name)
            else:
                implied.append(name)
            kinds = finer
        return telling, implied


def _flattened(config: object) -> dict[str, Any]:
    flat = {}
    for name, value in _leaves("", config, 0):
        flat[name] = value
        if len(flat) >= _MOST_SETTINGS:
            break
    return flat


def _leaves(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict) and depth < _MOST_DEPTH and (value or not depth):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}" if depth else str(key), item, depth + 1)
    else:
        yield name, value.item() if isinstance(value, np.generic) else value


def _comparable(value: Any, depth: int = 0) -> str:
    """Spell equal settings alike: 1e6 and 1000000, a tuple and a list, NaN and NaN."""
    if depth > _MOST_DEPTH:
        return "..."
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {xxh3_64_hexdigest(value.tobytes())}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_comparable(item, depth + 1) for item in value)}]"
    if isinstance(value, dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        return f"{{{', '.join(sorted(_comparable(item, depth + 1) for item in items))}}}"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        return hex(value)
    return repr(value)


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[a-z0-9]+", spaced.lower()))


def _is_seed(name: str) -> bool:
    words = _words(name)
    return bool(_SEED.search(words)) and not _NOT_A_SEED.search(words)


def _is_a_time(value: object) -> bool:
    """A round number, such as two billion steps, is none."""
    if isinstance(value, int | float):
        return 1.5e9 < value < 2e9 and value % 100_000 != 0
    return isinstance(value, date) or (isinstance(value, str | PurePath) and bool(_TIME.search(str(value))))


def _is_an_id(value: object) -> bool:
    return bool(re.search(r"(?=[a-f-]*[0-9])[0-9a-f]{8}", str(value)))


def _as_a_number(seed: object) -> re.Pattern[str]:
    return re.compile(rf"(?<![0-9.]){re.escape(_comparable(seed))}(?![0-9]|\.[0-9])")
