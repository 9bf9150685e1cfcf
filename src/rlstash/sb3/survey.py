"""Lists, by path, the values in a training that a script may have set."""

import copy
import enum
import hashlib
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from rlstash.errors import Error
from rlstash.sb3 import schedules
from rlstash.sb3.origins import Origins, origins
from rlstash.tree.adapter import attributes, set_attributes
from rlstash.tree.adapters.stable_baselines3 import in_workers, without_hooks
from rlstash.tree.general import Code, Refuse, Registered
from rlstash.tree.registry import adapter_for, data_tag

ARGUMENTS = "(made with)"  # under an env's path: the keywords that `gym.make` was given
SHAPE = "(shape)"  # under the path of an array that is state

_MOST_ITEMS = 1000  # a larger container is data, and no setting
_MOST_ELEMENTS = 100_000
_DEEPEST = 40
_LONGEST_MARK = 60
_LEAF_TAGS = ("", "scalar", "enum", "value")
_SEQUENCES = (list, tuple, deque, set, frozenset)
_FILLABLE = (np.ndarray, torch.Tensor, dict, list, set, deque)
_MODULE_MACHINERY = frozenset(vars(torch.nn.Module()))
_COUNTERS = ("n_calls", "num_timesteps")  # of a callback


@dataclass(frozen=True)
class Place:
    """What is known of a value from where it lies."""

    path: str
    holder: Any = None  # a dict, a list or an object; None where nothing can be put
    key: Any = None
    is_given: bool = False  # it was made from a constructor's arguments
    is_state: bool = False  # it may differ between two starts of one script, so it is never a setting
    is_copied: bool = False  # a callback set it when training started, perhaps from the model
    env: str | None = None  # the path of the innermost env, wrapper or replay buffer around it
    env_class: type | None = None
    depth: int = 0

    def below(self, holder: Any, key: Any) -> "Place":
        path = f"{self.path}/{key}" if self.path else str(key)
        return replace(self, path=path, holder=holder, key=key, depth=self.depth + 1)

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key)
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else None
        return attributes(self.holder).get(self.key)

    def put(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = value
        else:
            set_attributes(self.holder, {self.key: value})


@dataclass(frozen=True)
class Found:
    """A value. That of a container or an object stands for its class alone, since its parts have paths of their own."""

    place: Place
    mark: str  # equal for equal values, in any process
    value: Any  # a copy, if it is data


class Survey:
    """One walk. `found` has parents before their children.

    Args:
        outside: objects that are not to be entered, but through `add_attributes`.
    """

    def __init__(self, *outside: object) -> None:
        self.found: dict[str, Found] = {}
        self._seen = {id(each): each for each in outside}

    def add_attributes(self, path: str, obj: object, values: Mapping[str, Any]) -> None:
        """Add attributes of one of SB3's own objects, all of which are settings until training changes them."""
        for name, value in values.items():
            self.add(Place(f"{path}/{name}", obj, name, is_given=True), value)

    def add(self, place: Place, value: Any) -> None:
        if type(value) in weakref.ProxyTypes:  # even `isinstance` fails on a dead one
            return
        if _is_data(value):
            self._add_data(place, value)
        elif type(value) in schedules.TYPES and (description := schedules.describe(value)):
            self._note(place, mark_of_schedule(description), _copy_of_schedule(value, description))
        elif isinstance(value, type):
            self._note(place, f"class {value.__qualname__}", value)
        elif place.depth < _DEEPEST and not isinstance(value, np.ndarray | torch.Tensor):
            self._add_parent(place, value)

    def _note(self, place: Place, mark: str, value: Any) -> None:
        if not place.is_state:
            self.found[place.path] = Found(place, mark, value)

    def _add_data(self, place: Place, value: Any) -> None:
        if not place.is_state:
            self._note(place, _shortened(_text(value)), copy.deepcopy(value))
        elif isinstance(value, np.ndarray):
            self._add_shape(place, value)

    def _add_shape(self, place: Place, array: np.ndarray) -> None:
        self._note(replace(place.below(None, SHAPE), is_state=False), str(array.shape), None)

    def _add_parent(self, place: Place, value: Any) -> None:
        is_container = isinstance(value, (dict, *_SEQUENCES))
        if is_container and len(value) > _MOST_ITEMS:
            return
        length = f" of {len(value)}" if isinstance(value, _SEQUENCES) else ""
        self._note(place, f"a {type(value).__name__}{length}", _copy_of_dicts(value))
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict):
            for key, item in list(value.items()):
                if type(key) in (str, int, float, bool) or isinstance(key, enum.Enum):
                    self.add(place.below(value, key), item)
        elif isinstance(value, list | tuple | deque):
            for index, item in enumerate(list(value)):
                self.add(place.below(value if isinstance(value, list) else None, index), item)
        elif isinstance(value, torch.optim.Optimizer):
            self._add_optimizer(place, value)
        elif not is_container:
            self._add_object(place, value)

    def _add_optimizer(self, place: Place, optimizer: Any) -> None:
        place = replace(place, is_state=False, is_given=True)  # though it was made from random weights
        for index, group in enumerate(optimizer.param_groups):
            for name, value in group.items():
                if name not in ("params", "lr"):  # SB3 sets the rate from its schedule before each update
                    self.add(place.below(None, index).below(group, name), value)

    def _add_object(self, place: Place, obj: object) -> None:
        adapter = adapter_for(type(obj))
        if isinstance(adapter, Code | Refuse | Registered) or hasattr(type(obj), "__rlstash_reference__"):
            return
        if isinstance(obj, gymnasium.Env | VecEnv):
            place = replace(place, is_state=False, env=place.path, env_class=type(obj))
        elif isinstance(obj, torch.nn.Module) and place.path.startswith("policy"):
            place = replace(place, is_state=False)  # its weights are random, but they are not listed
        elif isinstance(obj, BaseBuffer):
            place = replace(place, env=place.path)
        for name, value in _own_values(obj, adapter.skip):
            inner = _place_of_attribute(place, obj, name, value)
            if isinstance(obj, BaseBuffer) and isinstance(value, np.ndarray):
                self._add_shape(inner, value)
            else:
                self.add(inner, value)
        if isinstance(obj, SubprocVecEnv):
            self._add_workers(place, obj)
        elif isinstance(obj, gymnasium.Env):
            self._add_arguments(place, obj)

    def _add_arguments(self, place: Place, env: object) -> None:
        keywords = getattr(vars(env).get("spec"), "kwargs", {})
        arguments = {name: value for name, value in keywords.items() if name != "render_mode" and "seed" not in name}
        # Another walk, since the env may hold these very objects.
        apart = Survey()
        apart.add(place.below(None, ARGUMENTS), {name: value for name, value in arguments.items() if _is_tree(value)})
        self.found |= {path: _out_of_reach(path, found.mark, found.place) for path, found in apart.found.items()}

    def _add_workers(self, place: Place, env: SubprocVecEnv) -> None:
        with suppress(Error, EOFError, OSError):  # it is closed, or an exception cut a step short
            for index, marks in enumerate(in_workers(env, _marks_in_worker, [None] * env.num_envs)):
                worker = place.below(None, "workers").below(None, index)
                for path, mark, is_given in marks:
                    inner = replace(worker, is_given=is_given, env=worker.path)
                    self.found[worker.path + path] = _out_of_reach(worker.path + path, mark, inner)


def mark_of_schedule(description: schedules.Description) -> str:
    return _shortened(schedules.text(description))


def _marks_in_worker(env: Any, _: None) -> list[tuple[str, str, bool]]:
    survey = Survey()
    survey.add(Place("env"), env)
    return [(path.removeprefix("env"), found.mark, found.place.is_given) for path, found in survey.found.items()]


def _out_of_reach(path: str, mark: str, place: Place) -> Found:
    return Found(replace(place, path=path, holder=None), mark, None)


def _own_values(obj: object, skip: frozenset[str]) -> Iterator[tuple[str, Any]]:
    values = without_hooks(attributes(obj, skip))
    if isinstance(obj, torch.nn.Module):
        yield from obj._modules.items()
        values = {name: value for name, value in values.items() if name not in _MODULE_MACHINERY}
    if isinstance(obj, BaseCallback):  # under any name, what `learn` hands it is no part of it
        values = adapter_for(type(obj)).get(obj) if adapter_for(type(obj)).is_ordinary else values
        values = {name: value for name, value in values.items() if name not in _COUNTERS}
    yield from values.items()


def _origins_of(cls: type) -> Origins:
    if issubclass(cls, gymnasium.Env | VecEnv):
        return origins(cls, ("reset",))
    if issubclass(cls, BaseCallback):
        return origins(cls, ("init_callback", "on_training_start"))
    return origins(cls, None)


def _place_of_attribute(parent: Place, obj: object, name: str, value: Any) -> Place:
    own = _origins_of(type(obj))
    is_parameter = name.lstrip("_") in own.parameters
    is_state = parent.is_state or name in own.random or "seed" in name.split("_")
    if isinstance(value, _FILLABLE) and name in own.filled_at_random and not is_parameter:
        is_state = True
    if parent.env_class is not None and not is_state:
        is_state = name in own.of_process or (not is_parameter and _starts_episodes(parent.env_class, obj, name, value))
    is_given = is_parameter or name in own.given
    if isinstance(obj, BaseBuffer) and isinstance(value, dict):  # Dict observations
        is_state = True
    return replace(
        parent.below(obj, name),
        is_given=is_given and name not in own.of_process,
        is_state=is_state,
        is_copied=parent.is_copied or (isinstance(obj, BaseCallback) and name in own.assigned_later and not is_given),
    )


def _starts_episodes(env_class: type, obj: object, name: str, value: Any) -> bool:
    """Say whether a reset may have written this attribute of an env, or of an object in it."""
    can_be_filled = isinstance(value, _FILLABLE)
    for each in _origins_of(env_class), _origins_of(type(obj)):
        if name in each.assigned_later or (can_be_filled and name in each.filled_later):
            return True
    return False


def _is_data(value: Any, depth: int = 0) -> bool:
    """Say whether it is compared and replaced as a whole: a scalar, a small array, or a sequence of such."""
    if data_tag(type(value)) in _LEAF_TAGS:
        return True
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_ELEMENTS and not value.dtype.hasobject
    if type(value) is torch.Tensor:
        is_plain = value.layout is torch.strided and not (value.requires_grad or value.is_meta)
        return is_plain and value.numel() <= _MOST_ITEMS
    if isinstance(value, _SEQUENCES) and data_tag(type(value)) and len(value) <= _MOST_ITEMS and depth < 4:
        return all(_is_data(item, depth + 1) for item in value)
    return False


def _is_tree(value: Any, depth: int = 0) -> bool:
    """Say whether it is data, or dicts of data."""
    if type(value) is dict and len(value) <= _MOST_ITEMS and depth < 4:
        return all(_is_tree(item, depth + 1) for item in value.values())
    return _is_data(value)


def _copy_of_dicts(value: Any) -> Any:
    """A restore refills dicts in place, so one that may be put back later has to be a copy."""
    return copy.deepcopy(value) if _is_tree(value) else value


def _copy_of_schedule(value: Any, description: schedules.Description) -> Any:
    rebuilt = schedules.rebuild(description)
    return copy.copy(value) if rebuilt is None else rebuilt


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"tensor({value.tolist()})"
    if isinstance(value, np.ndarray):
        if value.size <= 4:
            return f"array({value.tolist()})"
        return f"{value.dtype}{value.shape} {_digest(value.tobytes())}"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_text, value)))}}}"
    if isinstance(value, _SEQUENCES):
        limit = f" of at most {value.maxlen}" if isinstance(value, deque) else ""
        return f"[{', '.join(map(_text, value))}]{limit}"
    if isinstance(value, np.generic):
        return repr(value.item())
    return hex(value) if type(value) is int and value.bit_length() > 64 else repr(value)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_MARK:
        return text
    return f"{text[: _LONGEST_MARK - 20]}... {_digest(text.encode(errors='replace'))}"


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
