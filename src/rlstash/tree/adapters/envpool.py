"""envpool's pools, in both flavours. All of their state is in C++, so a log of their calls stands in for it."""

import gc
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.tree.adapter import Adapter, Extra, Framework, Saved, attributes, set_attributes
from rlstash.tree.adapters import is_a

POOL_LOG = "_rlstash_pool_log"  # the attribute that `rlstash.gym.Resumable` gives a pool
LOGGED_METHODS = ("_reset", "_send", "_recv", "_xla")  # which the log takes over
WRAP = "Wrap it as it is made: rlstash.gym.Resumable(envpool.make(...))"
FRESH = 'To go on with fresh episodes after a resume, use rlstash.gym.Resumable(envpool.make(...), method="fresh")'
LEAVE_OUT = "Or leave it out of the state, as run.loop(..., skip=[its name]) does, and a resume starts new episodes"


def is_pool(cls: type) -> bool:
    return is_a(cls, "envpool", "EnvPoolMixin")


def why_not_logged(pool: Any) -> str | None:
    if pool.is_async:
        why = "an envpool with batch_size < num_envs answers in the order of its threads, so it cannot be resumed"
        return f"{why}. Make it without batch_size. {LEAVE_OUT}"
    return None


class Pool(Adapter):
    opaque = True
    accepts = "same class"
    when_registered = "never"
    holds_weights = False
    suggests_skip = False
    skip = frozenset({POOL_LOG, *LOGGED_METHODS, "spec"})

    def info(self, obj: Any) -> Any:
        shapes = [tuple(spec.shape) for spec in obj.spec.action_array_spec.values()]
        return f"{len(obj)} environments with actions of the shapes {shapes}"

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if "method" not in saved.keys:
            return
        if POOL_LOG not in vars(obj):
            yield f"it was saved inside rlstash.gym.Resumable, but the target is not. {WRAP}"
        elif saved.info != self.info(obj):  # the C++ side does not check what it is sent
            yield f"stored {saved.info}, but the target has {self.info(obj)}"

    def get(self, obj: Any) -> Any:
        if POOL_LOG not in vars(obj):
            hidden = f"envpool keeps its state out of Python's sight, so a resume must replay the run. {WRAP}. {FRESH}"
            raise UnsupportedState(why_not_logged(obj) or hidden)
        return vars(obj)[POOL_LOG].save()

    def extra(self, obj: Any) -> Extra | None:
        """Return the attributes that the script has given it, and the space that actions are sampled from."""
        parts = {name: value for name, value in attributes(obj, self.skip).items() if not name.startswith("_")}
        if is_a(type(obj), "envpool", "GymnasiumEnvPoolMixin"):
            parts["_gym_action_space"] = obj.action_space
        return parts

    def set_extra(self, obj: Any, extra: Extra) -> None:
        set_attributes(obj, extra)

    def set(self, obj: Any, state: Any) -> None:
        if "method" in state:
            vars(obj)[POOL_LOG].load(state)
        else:  # rlstash 0.1 stored its Python attributes
            warn(f"The checkpoint holds no episodes of the {type(obj).__name__}, which stays as it is.", InexactWarning)


class EnvPool(Framework):
    def why_inexact(self) -> str | None:
        """A script that uses `xla()` may never name its pool again, so the functions that it gave are looked for."""
        module = sys.modules.get("envpool.python.lax")  # there is none without JAX
        if module is None:
            return None
        functions = [value for value in module.XlaMixin.xla.__code__.co_consts if isinstance(value, CodeType)]
        if not any(isinstance(holder, FunctionType) for holder in gc.get_referrers(*functions)):
            return None
        return (
            "The steps of envpool's xla() cannot be recorded, so a resume starts new episodes, which the stored "
            f"observations do not belong to. For an exact resume, use its step(). {WRAP}."
        )


FRAMEWORK = EnvPool()


def adapter_for(cls: type) -> Adapter | None:
    return Pool() if is_pool(cls) else None
