"""MuJoCo's model and data.

Every array is kept, not only the integrator's state: environments read derived fields that the last step left behind
(Ant's and Humanoid's rewards do), and domain randomisation writes into the model.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from rlstash.errors import InexactWarning, warn
from rlstash.tree.adapter import Adapter, Saved
from rlstash.tree.general import Code

SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom", "nsensordata")
_POINTERS = ("plugin", "plugin_data")
_array_names: dict[type, list[str]] = {}
# In MuJoCo 3.0.0, data does not know its model. An environment has its model first, and so restores that just before.
_last_restored: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _arrays(obj: Any) -> dict[str, np.ndarray]:
    if type(obj) not in _array_names:
        _array_names[type(obj)] = [name for name in _properties(obj) if _is_fixed_array(obj, name)]
    return {name: array for name in _array_names[type(obj)] if (array := getattr(obj, name)).size}


def _is_fixed_array(obj: Any, name: str) -> bool:
    """The arrays of the arena, which each step makes anew, come as a new object each time."""
    if name in _POINTERS:
        return False
    value = getattr(obj, name)
    return isinstance(value, np.ndarray) and value is getattr(obj, name)


def _properties(obj: Any) -> list[str]:
    cls: type = type(obj)
    return _properties_of(cls)


@functools.cache
def _properties_of(cls: type) -> list[str]:
    return [name for name in dir(cls) if not name.startswith("_") and isinstance(getattr(cls, name), property)]


def _values(obj: Any) -> dict[str, Any]:
    return {name: getattr(obj, name) for name in _properties(obj)}


def _flags(obj: Any) -> dict[str, Any]:
    return {name: getattr(obj, name) for name in _properties(obj) if name.startswith("flg_")}


def _write(obj: Any, values: dict[str, Any]) -> None:
    for name in values.keys() & _properties(obj):
        value = values[name]
        own = getattr(obj, name)
        if isinstance(value, dict):
            _write(own, value)
        elif isinstance(own, np.ndarray):
            if own is not value:
                own[...] = value
        elif own != value:
            setattr(obj, name, value)


def _check_release(own: dict[str, Any], saved: Saved, is_model: bool) -> Iterator[str]:
    """Releases add fields, which does no harm. They also reshape arrays, and number a model's kinds of parts anew."""
    if set(saved.keys) == own.keys() and (is_model or "model" in own):  # then the model's sizes tell all
        return
    for name, stored in saved.state().items():
        array = own.get(name)
        if not isinstance(array, np.ndarray):
            continue
        is_numbering = is_model and array.dtype.kind != "f"
        if np.shape(stored) != array.shape or (is_numbering and not np.array_equal(stored, array)):
            yield (
                f"it was saved from another MuJoCo model, or by another release than {mujoco.__version__}: its {name} "
                "does not fit. Install the release that saved it"
            )
            return


class Model(Adapter):
    kind = "mujoco.MjModel"
    holds_weights = False
    suggests_skip = False

    def info(self, obj: Any) -> Any:
        return {name: getattr(obj, name) for name in SIZES}

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info != self.info(obj):
            yield f"stored a MuJoCo model with {saved.info}, but the target has {self.info(obj)}"
        else:
            yield from _check_release(self.get(obj), saved, is_model=True)

    def get(self, obj: Any) -> Any:
        return _arrays(obj) | _flags(obj) | {"opt": _values(obj.opt), "stat": _values(obj.stat)}

    def set(self, obj: Any, state: Any) -> None:
        _write(obj, state)
        _last_restored["model"] = obj


def _model_of(data: Any) -> Any:
    if hasattr(data, "model"):
        return data.model
    model = _last_restored.get("model")
    return model if model is not None and _shapes(mujoco.MjData(model)) == _shapes(data) else None


def _shapes(data: Any) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in _arrays(data).items()}


class Data(Adapter):
    kind = "mujoco.MjData"
    holds_weights = False
    suggests_skip = False

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        yield from _check_release(self.get(obj), saved, is_model=False)

    def get(self, obj: Any) -> Any:
        # As an array, whose length changes with each step, a restore would take the forces for a resized buffer.
        contacts = {"count": obj.ncon, "forces": obj.efc_force.tobytes()}
        model = {"model": obj.model} if hasattr(obj, "model") else {}
        return model | {"contacts": contacts, "time": obj.time} | _arrays(obj) | _flags(obj)

    def set(self, obj: Any, state: Any) -> None:
        model = _model_of(obj)
        contacts = state["contacts"]
        fields = {}
        for name, value in state.items():
            if name not in ("model", "contacts"):  # the arrays are the target's own, which the calls below overwrite
                fields[name] = value.copy() if isinstance(value, np.ndarray) else value
        if model is None:
            _write(obj, fields)
            advice = "Put the MjModel in the state, before its MjData"
            warn(f"MuJoCo {mujoco.__version__} needs the model to bring back contacts. {advice}.", InexactWarning)
            return
        # Contacts and constraints live in the arena, so they are computed again: first for the present positions...
        _write(obj, fields)
        mujoco.mj_fwdPosition(model, obj)
        mujoco.mj_fwdVelocity(model, obj)
        lagging = not np.array_equal(obj.geom_xpos, fields.get("geom_xpos", obj.geom_xpos))
        _write(obj, fields)
        # ...and then, since `mj_step` leaves those from before its last move, for the poses that it left.
        if not contacts["count"]:
            obj.ncon = 0
        elif lagging:
            mujoco.mj_collision(model, obj)
            mujoco.mj_makeConstraint(model, obj)
            _write(obj, fields)
        forces = np.frombuffer(contacts["forces"], np.float64)
        if rows := min(obj.nefc, len(forces)):  # the contacts' rows come last
            obj.efc_force[-rows:] = forces[-rows:]


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, mujoco.MjModel):
        return Model()
    if issubclass(cls, mujoco.MjData):
        return Data()
    name = cls.__name__  # named views, such as `data.body("torso")`, and whatever draws
    return Code() if name.endswith("Views") or name.startswith(("Mjv", "Mjr", "Renderer", "GLContext")) else None
