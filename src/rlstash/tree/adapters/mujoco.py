"""MuJoCo's model and data.

Every array is kept, not only the integrator's state: environments read derived fields that the last step left behind
(Ant's and Humanoid's rewards do), and domain randomisation writes into the model.
"""

from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from rlstash.tree.adapter import Adapter, Code, Saved

SIZES = ("nq", "nv", "nu", "na", "nbody", "ngeom", "nsensordata")
_POINTERS = ("plugin", "plugin_data")
_fields: dict[type, list[str]] = {}
_names: dict[type, list[str]] = {}


def _arrays(obj: Any) -> dict[str, np.ndarray]:
    """The struct's arrays of fixed size. Those of the arena, which each step makes anew, come as new objects."""
    if type(obj) not in _names:
        fields = ((name, getattr(obj, name)) for name in _properties(obj) if name not in _POINTERS)
        _names[type(obj)] = [name for name, x in fields if isinstance(x, np.ndarray) and x is getattr(obj, name)]
    return {name: array for name in _names[type(obj)] if (array := getattr(obj, name)).size}


def _properties(obj: Any) -> list[str]:
    cls = type(obj)
    if cls not in _fields:
        _fields[cls] = [name for name in dir(cls) if name[0] != "_" and isinstance(getattr(cls, name), property)]
    return _fields[cls]


def _flags(obj: Any) -> dict[str, Any]:
    return {name: getattr(obj, name) for name in _properties(obj) if name.startswith("flg_")}


def _write(obj: Any, values: dict[str, Any]) -> None:
    for name in values.keys() & _properties(obj):
        value, own = values[name], getattr(obj, name)
        if isinstance(value, dict):
            _write(own, value)
        elif isinstance(own, np.ndarray):
            if own is not value:
                own[...] = value
        elif own != value:
            setattr(obj, name, value)


class Model(Adapter):
    kind = "mujoco.MjModel"

    def info(self, obj: Any) -> Any:
        return {name: getattr(obj, name) for name in SIZES}

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info != self.info(obj):
            yield f"stored a MuJoCo model with {saved.info}, but the target has {self.info(obj)}"

    def get(self, obj: Any) -> Any:
        parts = {"opt": obj.opt, "stat": obj.stat}
        settings = {key: {name: getattr(x, name) for name in _properties(x)} for key, x in parts.items()}
        return _arrays(obj) | _flags(obj) | settings

    def set(self, obj: Any, state: Any) -> None:
        _write(obj, state)


class Data(Adapter):
    kind = "mujoco.MjData"

    def get(self, obj: Any) -> Any:
        contacts = {"count": obj.ncon, "forces": obj.efc_force.copy()}
        return {"model": obj.model, "contacts": contacts, "time": obj.time} | _arrays(obj) | _flags(obj)

    def set(self, obj: Any, state: Any) -> None:
        model, contacts = obj.model, state["contacts"]
        fields = {name: value for name, value in state.items() if name not in ("model", "contacts")}
        fields = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in fields.items()}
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
        if rows := min(obj.nefc, len(contacts["forces"])):  # the contacts' rows come last
            obj.efc_force[-rows:] = contacts["forces"][-rows:]


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, mujoco.MjModel):
        return Model()
    if issubclass(cls, mujoco.MjData):
        return Data()
    name = cls.__name__  # named views, such as `data.body("torso")`, and whatever draws
    return Code() if name.endswith("Views") or name.startswith(("Mjv", "Mjr", "Renderer", "GLContext")) else None
