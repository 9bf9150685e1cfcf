"""Python's and NumPy's random generators, and the global ones."""

import random
import struct
import sys
from typing import Any

import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.tree import adapters
from rlstash.tree.adapter import Adapter, Code, Saved, Value, attributes, set_attributes

_WORDS = struct.Struct("<625I")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def _seeds(state: dict[str, Any]) -> Any:
    if state["pool_size"] > 4096:  # the time to mix it grows with the square
        raise ValueError("the pool of its SeedSequence is too large")
    return np.random.SeedSequence(**state)


def _bit_generator(name: str) -> Any:
    if name not in _BIT_GENERATORS:
        raise UnsupportedState(f"the bit generator {name!r} is not NumPy's own, so the target must hold one")
    return getattr(np.random, name)(0)


def _pack(state: Any) -> dict[str, Any]:
    return {"version": state[0], "words": _WORDS.pack(*state[1]), "gauss": state[2]}


def _unpack(state: dict[str, Any]) -> Any:
    return state["version"], _WORDS.unpack(state["words"]), state["gauss"]


class PythonRandom(Adapter):
    kind = "random.Random"
    rebuilds = opaque = True

    def new(self, cls: Any, info: Any) -> Any:
        return random.Random.__new__(cls)

    def get(self, obj: Any) -> Any:
        return _pack(random.Random.getstate(obj))

    def extra(self, obj: Any) -> dict[str, Any] | None:
        return attributes(obj, self.skip | {"gauss_next"}) or None

    def set(self, obj: Any, state: Any) -> None:
        random.Random.setstate(obj, _unpack(state))

    def set_extra(self, obj: Any, extra: dict[str, Any]) -> None:
        set_attributes(obj, extra)


class NumpyRandom(Adapter):
    """A Generator, a RandomState or a bare bit generator. The live one is refilled, so its aliases follow."""

    rebuilds = opaque = True

    def __init__(self, kind: str) -> None:
        self.kind = f"numpy.{kind}"

    def bits(self, obj: Any) -> Any:
        return getattr(obj, "_bit_generator", obj)

    def info(self, obj: Any) -> Any:
        return type(self.bits(obj)).__name__

    def check(self, obj: Any, saved: Saved) -> list[str]:
        return [] if saved.info == self.info(obj) else [f"stored a {saved.info} generator, not {self.info(obj)}"]

    def new(self, cls: Any, info: Any) -> Any:
        bits = _bit_generator(info)
        return bits if self.kind == "numpy.BitGenerator" else getattr(np.random, self.kind[6:])(bits)

    def get(self, obj: Any) -> Any:
        return obj.get_state(legacy=False) if self.kind == "numpy.RandomState" else self.bits(obj).state

    def extra(self, obj: Any) -> dict[str, Any] | None:
        seeds = self.bits(obj).seed_seq  # `spawn` draws on it
        return {"seeds": seeds.state} if isinstance(seeds, np.random.SeedSequence) else None

    def set(self, obj: Any, state: Any) -> None:
        if self.kind == "numpy.RandomState":
            obj.set_state(state)
        else:
            self.bits(obj).state = state

    def set_extra(self, obj: Any, extra: dict[str, Any]) -> None:
        bits = self.bits(obj)
        state = bits.state
        type(bits).__init__(bits, _seeds(extra["seeds"]))  # the seeds cannot be assigned
        bits.state = state


class _Globals:
    """Stands for the process's global generators."""


class GlobalRandom(Adapter):
    kind = "global_rng"
    rebuilds = opaque = True

    def get(self, obj: Any) -> Any:
        return pack_globals(*read_globals())

    def set(self, obj: Any, state: Any) -> None:
        random.setstate(_unpack(state["python"]))
        numpy = state["numpy"]
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = np.frombuffer(numpy["state"]["key"], "<u4")
        random_module: Any = np.random
        if type(random_module.get_bit_generator()).__name__ != numpy["bit_generator"]:
            random_module.set_bit_generator(_bit_generator(numpy["bit_generator"]))
        np.random.set_state(numpy)
        if "torch" in state and "torch" in sys.modules:
            adapters.module("torch").set_global_rng(state)


def read_globals() -> tuple[Any, Any, dict[str, Any]]:
    """Copies of Python's, NumPy's and torch's states. They hold no tensor, so any thread may pack and free them."""
    torch = adapters.module("torch").get_global_rng() if "torch" in sys.modules else {}
    return random.getstate(), np.random.get_state(legacy=False), torch


def pack_globals(python: Any, numpy: Any, torch: dict[str, Any]) -> dict[str, Any]:
    if numpy["bit_generator"] == "MT19937":
        numpy = numpy | {"state": numpy["state"] | {"key": numpy["state"]["key"].astype("<u4").tobytes()}}
    return {"python": _pack(python), "numpy": numpy, **torch}


def global_rng() -> object:
    """An object that stands, in a state tree, for Python's, NumPy's and torch's global generators."""
    return _Globals()


def adapter_for(cls: type) -> Adapter | None:
    if cls is _Globals:
        return GlobalRandom()
    if issubclass(cls, random.Random):
        return Code() if issubclass(cls, random.SystemRandom) else PythonRandom()
    if "numpy.random" not in sys.modules:
        return None
    if cls is np.random.SeedSequence:
        return Value("numpy.SeedSequence", lambda seeds: seeds.state, lambda state, _: _seeds(state))
    kinds = (kind for kind in ("Generator", "RandomState", "BitGenerator") if issubclass(cls, getattr(np.random, kind)))
    return next(map(NumpyRandom, kinds), None)
