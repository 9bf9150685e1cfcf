"""What a place is, going by its node, its name and the target's value. A warning names whatever these leave afresh."""

import inspect
import math
import re
from collections.abc import Iterable
from typing import Any

from rlstash.tree import adapters
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.dtypes import raw_dtype
from rlstash.tree.nodes import (
    ArrayNode,
    MapNode,
    NumpyScalarNode,
    ObjectNode,
    RecordsNode,
    SequenceNode,
    ShardedNode,
    short_name,
)
from rlstash.tree.regrouping.places import Place
from rlstash.tree.targets import adapter_of, is_blank, items_of, live_adapter

_WEIGHTS = re.compile(r"(?!env)(\w+_)?(params|opt_state|batch_stats|theta)")
_CLASS_OF_WEIGHTS = re.compile(r"\w*BatchNorm\w*|\w*Param|BatchStat")
_KEY = re.compile(r"(\w+_)?(p?rngs?|keys?)")
_ENV = re.compile(r"(\w+_)?v?envs?(_states?)?")
_BUFFER = re.compile(r"(\w+_)?(replay|buf|buffer|memory|rb|rollouts?|transitions)(_state)?")
_EPISODE = re.compile(r"(\w+_)?(obs|observations?|dones?|timestep)|ep(isode)?_(ret|return|reward|len|length)s?")
_CURSOR = re.compile(r"((buf|buffer|replay|mem|memory|write)_)?(pos|ptr|cursor|head|idx|size|full|filled|added)")
_ROW_COUNT = re.compile(r"n|count|len|length|index|position")  # beside a model, these may count anything
_PROGRESS = re.compile(r"(global|total|train|env|num|n)_(time)?steps?|((num|n)_)?(update|iteration|epoch|frame)s?")
_SIZE = re.compile(r"(n|num)_\w+|(\w+_)?(size|world|ranks|procs|processes|replicas|envs|batch|capacity|per_rank)")
_GENERATORS = "Generator", "Random", "RandomState"  # how their kinds end
_WAYS_TO_ADD = "add", "append", "extend", "insert", "push", "put", "store"


def _is_named(place: Place, pattern: re.Pattern[str]) -> bool:
    return pattern.fullmatch(place.name.rpartition(".")[2].strip("_").lower()) is not None


# What always comes back.


def is_model(place: Place) -> bool:
    """Say whether it is a model, which may hold other things beside its weights."""
    return isinstance(place.node, ObjectNode) and adapters.for_kind(place.node.header.kind).is_model


def is_optimizer(place: Place) -> bool:
    """A scheduler and a gradient scaler count as one."""
    if isinstance(place.node, ObjectNode) and adapters.for_kind(place.node.header.kind).wiring:
        return True
    is_live = live_adapter(place.target) is not None
    return is_live and any(framework.serves_training(place.target) for framework in adapters.frameworks())


def is_weights(place: Place) -> bool:
    """Say whether it is a parameter, a sharded array, or a model's bare state."""
    node = place.node
    if isinstance(node, ArrayNode) and node.flags.get("parameter"):
        return True
    if isinstance(node, ObjectNode) and _CLASS_OF_WEIGHTS.fullmatch(short_name(node.header.class_name)):
        return any(map(is_float_array, [place, *place.below()])) or is_model(place)
    if is_sharded(place):
        return True
    if _is_named(place, _WEIGHTS):
        return any(map(is_float_array, [place, *place.below()]))
    if isinstance(node, MapNode) and (adapter := live_adapter(place.target)):
        return adapter.is_model
    is_dict = isinstance(place.target, dict) and hasattr(place.target, "__dict__")
    return is_dict and any(framework.is_model_state(place.target) for framework in adapters.frameworks())


def is_sharded(place: Place) -> bool:
    """Say whether it was, or is to be."""
    if not isinstance(place.array, ArrayNode):
        return isinstance(place.array, ShardedNode)
    target = place.target_array()
    return isinstance(adapter := adapter_of(target), ArrayAdapter) and adapter.sharded(target) is not None


def global_arrays(places: list[Place]) -> set[Place]:
    """Return the arrays that the ranks hold together, in pieces or as replicas that must not differ."""
    found = set()
    on_no_mesh = []  # in the target. `jit` puts them on one, or the script makes them later
    for place in places:
        if place.array is None:
            continue
        target = place.target_array()
        if is_sharded(place) or not getattr(target, "is_fully_addressable", True):
            found.add(place)
        elif not hasattr(getattr(target, "sharding", None), "mesh"):
            on_no_mesh.append(place)
    meshes = {_mesh(place) for place in found} - {None}
    return found.union(place for place in on_no_mesh if _mesh(place) in meshes or _was_on_every_device(place))


def _mesh(place: Place) -> str | None:
    return str(place.array.flags["mesh"]) if place.array and "mesh" in place.array.flags else None


def _was_on_every_device(place: Place) -> bool:
    match place.array and place.array.flags:
        case {"mesh": {"shape": shape, "job": [_, _, devices]}, "spec": spec}:
            return math.prod(shape) == devices and not any(spec)
    return False


def is_float_array(place: Place) -> bool:
    return rows(place) is not None and place.array is not None and raw_dtype(place.array.dtype).kind not in "biu"


def may_hold_weights(place: Place) -> bool:
    adapter = live_adapter(place.target)
    return adapter is None or adapter.holds_weights


def is_progress(place: Place) -> bool:
    """Say whether it counts the steps of the whole training."""
    return not place.links and not rows(place) and _is_named(place, _PROGRESS)


def is_normalizer(place: Place) -> bool:
    return {"mean", "var"} <= {link.name for link in place.links}


# What belongs to one rank.


def is_env(place: Place) -> bool:
    if isinstance(place.node, ObjectNode) and is_model(place):  # a policy may have `reset` and `step` too
        return place.node.header.kind.endswith("Env")
    target = place.target
    adapter = live_adapter(target)
    if adapter is not None and (adapter.has_episodes or (_has_method(target, "reset") and _takes_actions(target))):
        return True
    return place.node is not None and _is_named(place, _ENV)


def is_buffer(place: Place) -> bool:
    target = place.target
    if _has_method(target, "sample") and any(_has_method(target, name) for name in _WAYS_TO_ADD):
        return True
    if isinstance(place.node, ArrayNode) and "next_row" in place.node.flags:
        return True
    only_numbers = isinstance(place.node, MapNode) and all(inner.node is None for inner in place.inner)
    return place.node is not None and not only_numbers and _is_named(place, _BUFFER)


def is_of_episode(place: Place) -> bool:
    """Say whether it is an observation, a running return or the like."""
    return _is_named(place, _EPISODE)


def is_generator(place: Place) -> bool:
    """A key of JAX counts as one."""
    if place.array is not None:
        return "key" in place.array.flags or (place.array.shape[-1:] == (2,) and _is_named(place, _KEY))
    return isinstance(place.node, ObjectNode) and place.node.header.kind.endswith(_GENERATORS)


def came_later(place: Place) -> bool:
    """Say whether it is a list that the script makes empty, or a generator that is made when it is first used."""
    if is_generator(place):
        return is_blank(place.target)
    node = place.node
    is_filled = isinstance(node, RecordsNode) or (isinstance(node, SequenceNode) and node.tag != "set" and node.items)
    return bool(is_filled) and items_of(place.target) == []


def counts_rows(place: Place, rows: int, beside_model: bool) -> bool:
    """Say whether it tells how much of an array with so many rows is in use."""
    value = place.node.value().item() if isinstance(place.node, NumpyScalarNode) else place.encoded
    if not isinstance(value, int):
        return False
    if _is_named(place, _CURSOR):
        return value <= rows or place.name.endswith("added")
    return not beside_model and _is_named(place, _ROW_COUNT)


def rows(place: Place) -> int | None:
    return place.array.shape[0] if isinstance(place.array, ArrayNode) and place.array.shape else None


def most_rows(places: Iterable[Place]) -> int:
    return max(filter(None, map(rows, places)), default=0)


def _has_method(obj: object, name: str) -> bool:
    return callable(getattr(type(obj), name, None))


def _takes_actions(obj: Any) -> bool:
    """A schedule may have `reset` and `step` too."""
    try:
        return _has_method(obj, "step") and len(inspect.signature(type(obj).step).parameters) > 1
    except ValueError:  # native code
        return True


# What follows the number of ranks.


class Scaling:
    """Tells the sizes that a script works out from the number of ranks, such as `num_envs // world_size`."""

    def __init__(self, before: int, now: int) -> None:
        self._before = before
        self._now = now

    def changed_setting(self, place: Place) -> bool:
        stored, own = place.encoded, place.target
        return type(stored) is int and type(own) is int and _is_named(place, _SIZE) and self._follows(stored, own)

    def changed_shape(self, place: Place) -> bool:
        node, target = place.node, place.target
        if is_blank(target):
            return False
        if place.array is not None:
            if place.array.flags.get("parameter") or _has_a_row_per_device(place):
                return False
            stored, own = place.array.shape, getattr(place.target_array(), "shape", ())
            if "key" in place.array.flags:  # its data has an axis more
                stored = stored[:-1]
            return len(stored) == len(own) and any(map(self._follows, stored, own))
        if isinstance(node, SequenceNode):
            return self._follows(len(node.items), len(items_of(target) or ()))
        if isinstance(node, ObjectNode) and node.header.info is not None and is_env(place):
            adapter = adapter_of(target)  # envs in other processes are counted in their `info`
            return self._follows(_first_number(node.header.info), _first_number(adapter and adapter.info(target)))
        return False

    def _follows(self, stored: int, own: int) -> bool:
        """Say whether both are one size times the number of ranks, or one total, divided among them and rounded."""
        if stored == own or min(stored, own) < 1:
            return False
        if (stored < own) == (self._before < self._now):
            return stored * self._now == own * self._before
        return abs(stored * self._before - own * self._now) < max(self._before, self._now)


def _has_a_row_per_device(place: Place) -> bool:
    """So `pmap` holds all things, weights too. That size follows the devices of a process, and not the ranks."""
    if is_sharded(place):
        return False
    match place.array and place.array.flags:
        case {"mesh": {"shape": shape}, "spec": [str(), *_]}:
            return rows(place) == math.prod(shape)
        case {"mesh": str()}:  # on older releases
            return True
    return False


def _first_number(info: object) -> int:
    found = re.search(r"\d+", str(info))
    return int(found[0]) if found else 0
