"""How the drop-ins read their pickles."""

import pickle
import sys
from typing import Any

import numpy as np

from rlstash.compat import _generators
from rlstash.foreign.files import InputFile, stored_file
from rlstash.foreign.limits import reading
from rlstash.foreign.opcodes import Call
from rlstash.foreign.unpickle import Unpickler, state_parts
from rlstash.foreign.values import Lazy, owned
from rlstash.storage import Storage
from rlstash.tree.nodes import imported_class
from rlstash.tree.registry import registered_classes

_FRAMEWORKS = ("dopamine.", "flax.", "optax.", "tensor2tensor.", "trax.")
_RECORDS = ("FrozenDict", "History")  # with named tuples, the frameworks' classes that only hold data


def load(storage: Storage, name: str, trust: bool) -> tuple[Any, list[str]]:
    """Return a pickle's data, and the names of what became placeholders in it."""
    file = stored_file(storage, name)
    if trust:
        return _load_trusted(file), []
    reader = _Rebuilder(file)
    data = reader.load_file()
    return data, sorted(reader.unknown)


def _load_trusted(file: InputFile) -> Any:
    with file.opener() as stream:
        try:
            return pickle.load(stream, encoding="latin1")
        except (EOFError, pickle.UnpicklingError) as error:
            with reading(file.where):  # only here: an error of the user's own classes is no damage
                raise EOFError(f"its pickle is not whole ({error})") from error


class _Rebuilder(Unpickler):
    """The inert unpickler, which also makes NumPy's generators, and instances of the classes that are registered."""

    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        self._registered = _registered_by_name()

    def named(self, name: str) -> Any:
        return self._permitted(name) or super().named(name)

    def instance(self, name: str, call: Call, node: Call) -> Any:
        if cls := self._permitted(name):
            return self._rebuild(cls, call, node)
        if name in _generators.MAKERS:
            generator = _generators.MAKERS[name](self, call)
            if generator is not NotImplemented:
                return generator
        value = super().instance(name, call, node)
        if isinstance(value, Lazy) and name.startswith("torch._"):
            return self._tensor(owned(value))
        if isinstance(value, np.ndarray):
            return value.copy("K")  # it was a view of the pickle's bytes
        return value

    def _permitted(self, name: str) -> type | None:
        if name in self._registered:
            return self._registered[name]
        if name.startswith(_FRAMEWORKS):
            module, _, short_name = name.rpartition(".")
            cls = imported_class(f"{module}:{short_name}")
            if cls and _only_holds_data(cls):
                return cls
        return None

    def _tensor(self, array: np.ndarray) -> Any:
        if sys.modules.get("torch") is None:
            self.unknown.add("torch.Tensor")
            return array
        from rlstash.tree.adapters.torch.tensors import as_tensor

        return as_tensor(array)

    def _rebuild(self, cls: Any, call: Call, node: Call) -> Any:
        args = self.args(call)
        kwargs = self.build(call.kwargs) or {}
        result = cls.__new__(cls, *args, **kwargs) if call.skips_init else cls(*args)
        self.keep(node, result)
        for item in call.items:
            result.append(self.build(item))
        self.fill(result, call.pairs)
        state = self.build(call.state)
        if state is not None:
            _set_state(result, state)
        return result


def _registered_by_name() -> dict[str, type]:
    """Of a class that was defined twice, as in a notebook, take the one that its module has."""
    classes: dict[str, type] = {}
    for cls in registered_classes():
        name = f"{cls.__module__}.{cls.__qualname__}"
        if name not in classes or imported_class(f"{cls.__module__}:{cls.__qualname__}") is cls:
            classes[name] = cls
    return classes


def _only_holds_data(cls: type) -> bool:
    return cls.__name__ in _RECORDS or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


def _set_state(obj: Any, state: Any) -> None:
    if hasattr(type(obj), "__setstate__"):
        obj.__setstate__(state)
        return
    fields, slots = state_parts(state)
    if fields:
        vars(obj).update(fields)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)
