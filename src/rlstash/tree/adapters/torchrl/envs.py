"""Environments and their specs."""

from collections.abc import Iterator
from typing import Any

from rlstash.tree.adapter import Adapter, Saved, attributes
from rlstash.tree.adapters.tensordict import CACHES
from rlstash.tree.adapters.torch.modules import MACHINERY, Module


class Box(Adapter):
    """A spec's bounds. A transformed environment works its specs out when asked, so a fresh one may have none."""

    rebuilds = True
    rebinds = True
    holds_weights = False


class Spec(Box):
    """Mostly settings, but an action's mask is state."""

    skip = CACHES | {"encode", "_encode_memo_dict", "_bounds_cache"}

    def new(self, cls: Any, info: Any) -> Any:
        spec = object.__new__(cls)
        vars(spec).update(encode=spec._encode_eager, _encode_memo_dict={})
        return spec


class Env(Adapter):
    """It is a torch module, but no model: what it holds comes and goes with its episodes."""

    kind = "torchrl.Env"
    accepts = "same class"
    accepts_dict = True  # a bare `state_dict`, which `former` restores
    when_registered = "never"
    rebinds = True
    is_model = True  # so that `load_weights` gives it the statistics of its transforms
    skip = frozenset({"_cache", "_collector", "is_closed"})

    def __init__(self, cls: type) -> None:
        self.former = self._as_module = Module(cls)

    def get(self, obj: Any) -> Any:
        parts = attributes(obj, MACHINERY) | obj._modules | obj._parameters | obj._buffers
        return {name: part for name, part in parts.items() if name not in self.skip}

    def set(self, obj: Any, state: Any) -> None:
        for name, part in state.items():
            tables = [table for table in (obj._modules, obj._parameters, obj._buffers) if name in table]
            table = tables[0] if tables else vars(obj)
            table[name] = part
        vars(obj).get("_cache", {}).clear()

    def get_weights(self, obj: Any) -> Any:
        return self._as_module.get_weights(obj)

    def set_weights(self, obj: Any, old: Any, new: Any) -> None:
        self._as_module.set_weights(obj, old, new)


class Serial(Env):
    """It makes its environments when it is first used, and lets go of them when it is closed."""

    skip = Env.skip | {"create_env_fn", "create_env_kwargs", "_meta_data", "meta_data"}
    skip |= {"_sync_m2w_value", "_sync_w2m_value"}  # functions, which it chooses at their first use

    def info(self, obj: Any) -> Any:
        return obj.num_workers

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info != obj.num_workers:
            yield f"stored {saved.info} environments, but the target has {obj.num_workers}"

    def get(self, obj: Any) -> Any:
        return None if obj.is_closed else super().get(obj)

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        return bool(obj.is_closed) and "_envs" in saved.keys

    def prepare(self, obj: Any, saved: Saved) -> None:
        obj.start()

    def set(self, obj: Any, state: Any) -> None:
        if state is not None:
            super().set(obj, state)


class Parallel(Env):
    kind = "torchrl.ParallelEnv"

    def get(self, obj: Any) -> Any:
        return {}

    def why_inexact(self, obj: Any) -> str | None:
        return (
            "is a ParallelEnv, whose environments live in other processes, so a resume begins new episodes. SerialEnv "
            "takes the same arguments, and is exact"
        )
