"""NumPy's random generators, from the calls that spell them in a pickle. None of a file's code runs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlstash.foreign.opcodes import Call
from rlstash.foreign.unpickle import Unpickler, name_of

_BIT_GENERATORS = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}
_BIT_GENERATORS |= {cls.__name__: cls for cls in _BIT_GENERATORS.values()}  # NumPy 1 gives only the name
_LARGEST_POOL = 4096  # of a SeedSequence: the time to mix it grows with the square
_TWISTER_WORDS = 624
_PHILOX_WORDS = 4


def _seeds(reader: Unpickler, call: Call) -> Any:
    fields = call.state if call.state is not None else call.args[2]
    entropy, spawned, _, pool_size, spawn_key = reader.build(fields)  # Cython's order is that of the names
    if pool_size > _LARGEST_POOL:
        raise ValueError("the pool of its SeedSequence is too large")
    return np.random.SeedSequence(entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=spawned)


def _bits(reader: Unpickler, call: Call) -> Any:
    spelling = call.args[0]
    cls = _BIT_GENERATORS.get(spelling if isinstance(spelling, str) else name_of(spelling))
    if cls is None:
        return NotImplemented
    state = reader.build(call.state)
    state, seeds = state if isinstance(state, tuple) else (state, None)  # NumPy 1 keeps no seeds
    bits = cls(seeds if isinstance(seeds, np.random.SeedSequence) else None)
    bits.state = _checked(state)
    return bits


def _bits_inside(reader: Unpickler, call: Call) -> Any:
    """NumPy 2 gives a generator its bit generator, which others may share. NumPy 1 spells both in one call."""
    return _bits(reader, call) if isinstance(call.args[0], str) else reader.build(call.args[0])


def _generator(reader: Unpickler, call: Call) -> Any:
    bits = _bits_inside(reader, call)
    return np.random.Generator(bits) if isinstance(bits, np.random.BitGenerator) else NotImplemented


def _random_state(reader: Unpickler, call: Call) -> Any:
    bits = _bits_inside(reader, call)
    if not isinstance(bits, np.random.BitGenerator):
        return NotImplemented
    generator = np.random.RandomState(bits)
    generator.set_state(_checked(reader.build(call.state)))  # it adds the spare normal variate
    return generator


def _checked(state: Any) -> Any:
    """NumPy takes these positions on trust, and would read outside its own memory."""
    twister_position = state["state"].get("pos", 0)
    philox_position = state.get("buffer_pos", 0)
    if not (0 <= twister_position <= _TWISTER_WORDS and 0 <= philox_position <= _PHILOX_WORDS):
        raise ValueError("a random generator's position is out of range")
    return state


# Each may return `NotImplemented`, as for another package's bit generator.
MAKERS: dict[str, Callable[[Unpickler, Call], Any]] = {
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _seeds,
    "numpy.random._pickle.__bit_generator_ctor": _bits,
    "numpy.random._pickle.__generator_ctor": _generator,
    "numpy.random._pickle.__randomstate_ctor": _random_state,
}
