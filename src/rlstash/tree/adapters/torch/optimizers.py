"""Optimizers and gradient scalers. Schedulers need only their `state_dict`."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlstash.tree.adapter import Adapter, Extra, Saved, attributes, set_attributes
from rlstash.tree.adapters.torch.modules import is_torchs
from rlstash.tree.adapters.torch.tensors import as_tensor
from rlstash.tree.general import OwnMethods

_PARAMETERS = "params"


class Optimizer(Adapter):
    kind = "torch.Optimizer"
    accepts = "same class"
    accepts_dict = True
    when_registered = "never"
    holds_weights = False
    has_build = True
    wiring = (_PARAMETERS,)

    def __init__(self, cls: Any) -> None:
        self.has_own_methods = not is_torchs(cls.state_dict)

    def info(self, obj: Any) -> Any:
        """Return the shapes of the parameters, group by group."""
        return [list(map(_known_shape, group["params"])) for group in obj.param_groups]

    def build(self, obj: Any) -> object:
        return [len(group["params"]) for group in obj.param_groups]

    def get(self, obj: Any) -> Any:
        return obj.state_dict()

    def owners(self, obj: Any) -> dict[str, Any]:
        return {f"state/{index}": parameter for index, parameter in enumerate(parameters_of(obj))}

    def extra(self, obj: Any) -> Extra | None:
        """The attributes of a home-made optimizer, such as a count of steps."""
        if is_torchs(type(obj)) or type(obj).state_dict is not torch.optim.Optimizer.state_dict:
            return None
        return self.attributes(obj)

    def left_out(self, obj: Any) -> dict[str, Any] | None:
        """A `state_dict` has the parameters' numbers, but neither their values nor which tensors they are."""
        parameters = {_PARAMETERS: [list(group["params"]) for group in obj.param_groups]}
        return parameters | self.attributes(obj) if self.has_own_methods else parameters

    def set_left_out(self, obj: Any, parts: dict[str, Any]) -> None:
        if _PARAMETERS in parts:
            point_at(obj, parts.pop(_PARAMETERS))
        set_attributes(obj, parts)

    def attributes(self, obj: Any) -> dict[str, Any]:
        own = attributes(obj, self.skip | {"defaults", "state", "param_groups", "step", "_opt_called"})
        return {name: value for name, value in own.items() if not name.startswith("_optimizer_")}

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info is not None:
            yield from _shape_differences(saved.info, self.info(obj))
        elif not {"state", "param_groups"} <= set(saved.keys):  # a bare state_dict has no info
            yield f"stored a dict that is no optimizer's state, but the target has a {type(obj).__name__}"

    def set(self, obj: Any, state: Any) -> None:
        moments = state.get("state", {})
        for entry in moments.values():
            entry.update({name: as_tensor(value) for name, value in entry.items() if isinstance(value, np.ndarray)})
        groups = list(obj.param_groups)
        obj.load_state_dict(state)
        for old, new, stored in zip(groups, list(obj.param_groups), state.get("param_groups", ()), strict=False):
            if old is not new:  # loading makes new groups, but others may hold the old ones
                old.clear()
                old.update(new)
            # It also copies a learning rate that is a tensor, which others may hold too.
            old.update({name: value for name, value in stored.items() if torch.is_tensor(value)})
            for index, parameter in zip(stored["params"], new["params"], strict=True):
                if moments.get(index):
                    _undo_casts(obj.state[parameter], moments[index])
        obj.param_groups[:] = groups

    def set_extra(self, obj: Any, extra: Extra) -> None:
        set_attributes(obj, extra)


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def point_at(optimizer: Any, groups: list[list[Any]]) -> None:
    """Give an optimizer these parameters, each with the moments of the one that had its place."""
    old = parameters_of(optimizer)
    new = [parameter for group in groups for parameter in group]
    if all(map(operator.is_, old, new)):
        return
    moments = {
        after: optimizer.state[before] for before, after in zip(old, new, strict=True) if before in optimizer.state
    }
    optimizer.state.clear()
    optimizer.state.update(moments)
    for group, parameters in zip(optimizer.param_groups, groups, strict=True):
        group["params"][:] = parameters


def _known_shape(parameter: Any) -> list[int] | None:
    return None if torch.nn.parameter.is_lazy(parameter) else list(parameter.shape)


def _shape_differences(stored: list[list[Any]], own: list[list[Any]]) -> Iterator[str]:
    stored_sizes = list(map(len, stored))
    own_sizes = list(map(len, own))
    if stored_sizes != own_sizes:
        yield f"stored groups of {stored_sizes} parameters, but the target has {own_sizes}"
        return
    for group, (stored_shapes, own_shapes) in enumerate(zip(stored, own, strict=True)):
        for index, (old, new) in enumerate(zip(stored_shapes, own_shapes, strict=True)):
            if old != new and None not in (old, new):
                yield f"parameter {index} of group {group} had shape {tuple(old)}, not {tuple(new)}"


def _undo_casts(loaded: dict[str, Any], stored: dict[str, Any]) -> None:
    """Loading casts a parameter's moments to the parameter's own dtype."""
    for name, value in stored.items():
        cast: Any = loaded.get(name)
        if torch.is_tensor(value) and torch.is_tensor(cast) and cast.dtype != value.dtype:
            loaded[name] = value.to(cast.device)


class Scaler(OwnMethods):
    has_own_methods = False  # torch's are whole

    def __init__(self) -> None:
        super().__init__("state_dict", "load_state_dict")

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if obj.is_enabled() and not saved.keys:
            yield "stored a disabled GradScaler, but the target's is enabled"
