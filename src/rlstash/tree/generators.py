"""Python's and NumPy's random generators, and the global ones."""

import random
import struct
import sys
from typing import Any, NamedTuple

import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree import adapters
from rlstash.tree.adapter import Adapter, Extra, Saved, attributes, set_attributes
from rlstash.tree.general import Code, Value

_WORDS = struct.Struct("<625I")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_LARGEST_POOL = 4096  # of a SeedSequence: the time to mix it grows with the square


def _seeds(state: dict[str, Any]) -> "np.random.SeedSequence":
    if state["pool_size"] > _LARGEST_POOL:
        raise ValueError("the pool of its SeedSequence is too large")
    return np.random.SeedSequence(**state)


def _bit_generator(name: str) -> Any:
    if name not in _BIT_GENERATORS:
        raise UnsupportedState(f"the bit generator {name!r} is not NumPy's own, so the target must hold one")
    return getattr(np.random, name)(0)


def _pack(state: tuple[Any, ...]) -> dict[str, Any]:
    version, words, gauss = state
    return {"version": version, "words": _WORDS.pack(*words), "gauss": gauss}


def _unpack(state: dict[str, Any]) -> tuple[Any, ...]:
    return state["version"], _WORDS.unpack(state["words"]), state["gauss"]


class RandomAdapter(Adapter):
    """What the adapters of all generators have in common. The live one is refilled, so its aliases follow."""

    rebuilds = True
    opaque = True
    holds_weights = False


class PythonRandom(RandomAdapter):
    kind = "random.Random"

    def new(self, cls: Any, info: Any) -> Any:
        return random.Random.__new__(cls)

    def get(self, obj: random.Random) -> dict[str, Any]:
        return _pack(random.Random.getstate(obj))

    def extra(self, obj: random.Random) -> Extra | None:
        return attributes(obj, self.skip | {"gauss_next"}) or None

    def set(self, obj: random.Random, state: Any) -> None:
        random.Random.setstate(obj, _unpack(state))

    def set_extra(self, obj: random.Random, extra: Extra) -> None:
        set_attributes(obj, extra)


def _bits(obj: Any) -> Any:
    return getattr(obj, "_bit_generator", obj)


class NumpyBitGenerator(RandomAdapter):
    kind = "numpy.BitGenerator"

    def info(self, obj: Any) -> str:
        return type(_bits(obj)).__name__

    def check(self, obj: Any, saved: Saved) -> list[str]:
        return [] if saved.info == self.info(obj) else [f"stored a {saved.info} generator, not {self.info(obj)}"]

    def new(self, cls: Any, info: Any) -> Any:
        return _bit_generator(info)

    def get(self, obj: Any) -> Any:
        return _bits(obj).state

    def extra(self, obj: Any) -> Extra | None:
        seeds = _bits(obj).seed_seq  # `spawn` draws on it
        return {"seeds": seeds.state} if isinstance(seeds, np.random.SeedSequence) else None

    def set(self, obj: Any, state: Any) -> None:
        _bits(obj).state = state

    def set_extra(self, obj: Any, extra: Extra) -> None:
        bits = _bits(obj)
        state = bits.state
        type(bits).__init__(bits, _seeds(extra["seeds"]))  # the seeds cannot be assigned
        bits.state = state


class NumpyGenerator(NumpyBitGenerator):
    kind = "numpy.Generator"

    def new(self, cls: Any, info: Any) -> Any:
        return np.random.Generator(_bit_generator(info))


class NumpyRandomState(NumpyBitGenerator):
    kind = "numpy.RandomState"

    def new(self, cls: Any, info: Any) -> Any:
        return np.random.RandomState(_bit_generator(info))

    def get(self, obj: Any) -> Any:
        return obj.get_state(legacy=False)

    def set(self, obj: Any, state: Any) -> None:
        obj.set_state(state)


class _Globals:
    """Stands for the process's global generators. Its name is stored."""


def global_rng() -> object:
    """Return an object that stands, in a state tree, for Python's, NumPy's and the frameworks' global generators."""
    return _Globals()


class GlobalStates(NamedTuple):
    """Copies of their states. They hold no tensor, so any thread may pack and free them."""

    python: tuple[Any, ...]
    numpy: dict[str, Any]
    frameworks: dict[str, Any]

    def has_default_numpy(self) -> bool:
        return bool(self.numpy["bit_generator"] == "MT19937")


def read_globals() -> GlobalStates:
    frameworks = {}
    for framework in adapters.frameworks():
        frameworks.update(framework.get_global_rng())
    numpy: Any = np.random.get_state(legacy=False)
    return GlobalStates(random.getstate(), numpy, frameworks)


def pack_globals(states: GlobalStates) -> dict[str, Any]:
    numpy = states.numpy
    if states.has_default_numpy():
        key = numpy["state"]["key"].astype("<u4").tobytes()
        numpy = numpy | {"state": numpy["state"] | {"key": key}}
    return {"python": _pack(states.python), "numpy": numpy, **states.frameworks}


class GlobalRandom(RandomAdapter):
    kind = "global_rng"

    def get(self, obj: Any) -> dict[str, Any]:
        return pack_globals(read_globals())

    def set(self, obj: Any, state: Any) -> None:
        random.setstate(_unpack(state["python"]))
        numpy = state["numpy"]
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = np.frombuffer(numpy["state"]["key"], "<u4")
        random_module: Any = np.random
        if type(random_module.get_bit_generator()).__name__ != numpy["bit_generator"]:
            random_module.set_bit_generator(_bit_generator(numpy["bit_generator"]))
        np.random.set_state(numpy)
        for framework in adapters.frameworks():
            framework.set_global_rng(state)


def adapter_for(cls: type) -> Adapter | None:
    if cls is _Globals:
        return GlobalRandom()
    if issubclass(cls, random.SystemRandom):
        return Code()
    if issubclass(cls, random.Random):
        return PythonRandom()
    if "numpy.random" not in sys.modules:
        return None
    if cls is np.random.SeedSequence:
        return Value("numpy.SeedSequence", lambda seeds: seeds.state, lambda state, _: _seeds(state))
    if issubclass(cls, np.random.Generator):
        return NumpyGenerator()
    if issubclass(cls, np.random.RandomState):
        return NumpyRandomState()
    return NumpyBitGenerator() if issubclass(cls, np.random.BitGenerator) else None
