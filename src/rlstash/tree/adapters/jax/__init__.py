"""JAX: registered pytrees and flax's nnx objects, and which adapter serves which class."""

import dataclasses
from typing import Any

import jax

from rlstash.tree import general
from rlstash.tree.adapter import Adapter, Framework
from rlstash.tree.adapters.jax.arrays import JaxArrays
from rlstash.tree.general import Code, FrozenDataclass

# Classes are known by (package, name), since flax may not be installed, and JAX moves its own between modules.
_ARRAYS = {("jax", "Array"), ("jaxlib", "ArrayImpl"), ("jax", "PRNGKeyArray"), ("jax", "Tracer")}
_NNX_OBJECTS = {("flax", "Pytree"), ("flax", "Object")}
_SETTINGS = {"Device", "Mesh", "AbstractMesh", "Sharding", "PartitionSpec", "P", "PyTreeDef", "AbstractValue"}


class Pytree(general.Pytree):
    """A registered node. The target supplies the static part."""

    has_build = True

    def build(self, obj: Any) -> object:
        _, treedef = self.flatten(obj)
        _, static = treedef.node_data()
        return [static]

    def flatten(self, obj: Any) -> tuple[dict[Any, Any], Any]:
        pairs, treedef = jax.tree_util.tree_flatten_with_path(obj, is_leaf=lambda node: node is not obj)
        return {_name(path[0]): child for path, child in pairs}, treedef

    def stores_all_of(self, cls: type) -> bool:
        if not dataclasses.is_dataclass(cls):
            return False
        marks = [field.metadata for field in dataclasses.fields(cls)]  # flax's mark, and that of JAX and Equinox
        return all(mark.get("pytree_node", True) and not mark.get("static") for mark in marks)

    def get(self, obj: Any) -> Any:
        children, _ = self.flatten(obj)
        return {name: child for name, child in children.items() if name not in self.skip}

    def set(self, obj: Any, state: Any) -> Any:
        if dataclasses.is_dataclass(obj) and dataclasses.fields(obj) and not getattr(obj, "__dict__", True):
            return FrozenDataclass().set(obj, state)  # a blank instance, which cannot be flattened
        children, treedef = self.flatten(obj)
        return treedef.unflatten([state.get(name, child) for name, child in children.items()])


def _name(key: Any) -> Any:
    for field in "name", "key", "idx":
        if hasattr(key, field):
            return getattr(key, field)
    return str(key)


class Nnx(Adapter):
    """A module, optimizer or stream of keys. They are mutable and share variables, so they are refilled in place."""

    kind = "flax.nnx"

    def skips(self, key: str) -> bool:
        return key in self.skip or key.startswith(("_pytree__", "_object__"))

    def get(self, obj: Any) -> Any:
        return {name: value for name, value in super().get(obj).items() if not self.skips(name)}


class Variable(Adapter):
    kind = "flax.Variable"
    strict = True
    holds_settings = False

    def get(self, obj: Any) -> Any:
        return obj.get_raw_value() if hasattr(type(obj), "get_raw_value") else obj.raw_value

    def set(self, obj: Any, state: Any) -> None:
        if hasattr(type(obj), "set_raw_value"):
            obj.set_raw_value(state)
        else:
            obj.raw_value = state


class VariableState(Variable):
    """What `nnx.state` gives for a variable before flax 0.11."""

    def get(self, obj: Any) -> Any:
        return obj.value

    def set(self, obj: Any, state: Any) -> None:
        obj.value = state


def adapter_for(cls: type) -> Adapter | None:
    names = {(getattr(base, "__module__", "").partition(".")[0], base.__name__) for base in cls.__mro__}
    if names & _ARRAYS or cls is jax.ShapeDtypeStruct:
        return JaxArrays()
    if adapter := _flax_adapter(cls, names):
        return adapter
    if _is_tree_node(cls) and not _is_mutable_dataclass(cls):
        return Pytree()
    return Code() if _is_setting_or_function(cls, names) else None


def _flax_adapter(cls: type, names: set[tuple[str, str]]) -> Adapter | None:
    is_nnx = any(getattr(base, "__module__", "").startswith("flax.nnx") for base in cls.__mro__)
    if is_nnx and ("flax", "Variable") in names:
        return Variable()
    if is_nnx and ("flax", "VariableState") in names:
        return VariableState()
    if is_nnx and names & _NNX_OBJECTS:
        return Nnx()
    return Code() if ("flax", "Module") in names else None  # a linen module holds settings only


def _is_tree_node(cls: type) -> bool:
    if hasattr(jax.tree_util, "is_tree_node"):  # from 0.10
        return bool(jax.tree_util.is_tree_node(cls))
    from jax._src.tree_util import _registry

    return cls in _registry


def _is_mutable_dataclass(cls: type) -> bool:
    params = getattr(cls, "__dataclass_params__", None)
    return params is not None and not params.frozen


def _is_setting_or_function(cls: type, names: set[tuple[str, str]]) -> bool:
    if cls.__name__ == "PmapFunction":  # older releases give it no module
        return True
    own = {name for package, name in names if package in ("jax", "jaxlib")}
    if not own:
        return False
    return bool(own & _SETTINGS) or any("__call__" in vars(base) for base in cls.__mro__)


class Jax(Framework):
    related_packages = "jaxlib", "flax", "equinox"

    def adapter_for(self, cls: type) -> Adapter | None:
        return adapter_for(cls)  # any class can be registered as a pytree

    def to_device(self, policy: Any, device: Any) -> Any:
        if isinstance(device, str):
            platform, _, index = device.partition(":")
            device = jax.devices(platform)[int(index or 0)]

        def move(leaf: Any) -> Any:
            return jax.device_put(leaf, device) if isinstance(leaf, jax.Array) else leaf

        return jax.tree.map(move, policy)


FRAMEWORK = Jax()
