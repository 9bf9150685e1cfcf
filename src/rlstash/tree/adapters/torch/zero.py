"""`ZeroRedundancyOptimizer`, whose state is that of a plain optimizer, with each parameter's entry on one rank."""

import operator
import weakref
from typing import Any

import torch
import torch.distributed as dist

from rlstash.errors import UnsupportedState
from rlstash.tree import joint
from rlstash.tree.adapter import Extra
from rlstash.tree.adapters.torch.optimizers import Optimizer, parameters_of, point_at
from rlstash.tree.elsewhere import Elsewhere, Holding

# By optimizer: the consolidation that it had when last seen, and how often its own moments had been written by then.
_seen: weakref.WeakKeyDictionary[Any, tuple[list[Any], int]] = weakref.WeakKeyDictionary()


class Zero(Optimizer):
    """`obj.optim` is the plain optimizer of this rank's parameters. Each step gives it the outer groups' settings."""

    def holder(self, obj: Any) -> Holding:
        return Holding(obj.global_rank, type(_local(obj)))

    def get(self, obj: Any) -> Any:
        local = _local(obj).state_dict()
        moments = _by_parameter(parameters_of(obj.optim), local)
        others = _consolidated(obj)
        ranks = _ranks_by_parameter(obj)
        entries = {}
        for index, parameter in enumerate(parameters_of(obj)):
            if ranks[parameter] != obj.global_rank and others is None:
                entries[index] = Elsewhere(ranks[parameter])
            elif entry := moments.get(parameter) or (others or {}).get(parameter):
                entries[index] = entry
        return local | {"state": entries, "param_groups": torch.optim.Optimizer.state_dict(obj)["param_groups"]}

    def set(self, obj: Any, state: Any) -> None:
        indices = {parameter: index for index, parameter in enumerate(parameters_of(obj))}
        stored_indices = [index for group in state["param_groups"] for index in group["params"]]
        entries = {}
        local_groups = []
        for outer, local, stored in zip(obj.param_groups, obj.optim.param_groups, state["param_groups"], strict=True):
            own = [stored_indices[indices[parameter]] for parameter in local["params"]]
            entries.update({index: state["state"][index] for index in own if index in state["state"]})
            local_groups.append(stored | {"params": own})
            parameters = outer["params"]
            outer.clear()
            outer.update(stored, params=parameters)
        _adapter(obj).set(obj.optim, state | {"state": entries, "param_groups": local_groups})
        obj._sync_param_groups(obj.optim.param_groups, obj.param_groups)  # loading may have added defaults
        obj._all_state_dicts = []

    def extra(self, obj: Any) -> Extra | None:
        return _adapter(obj).extra(obj.optim)

    def set_extra(self, obj: Any, extra: Extra) -> None:
        _adapter(obj).set_extra(obj.optim, extra)

    def left_out(self, obj: Any) -> dict[str, Any] | None:
        parts = {} if obj._overlap_with_ddp else _adapter(obj).left_out(obj.optim) or {}
        return parts | {"params": [list(group["params"]) for group in obj.param_groups]}

    def set_left_out(self, obj: Any, parts: dict[str, Any]) -> None:
        if "params" in parts:
            _point_at(obj, parts.pop("params"))
        _adapter(obj).set_left_out(obj.optim, parts)


def _local(obj: Any) -> Any:
    if obj._overlap_with_ddp:
        raise UnsupportedState(
            "with overlap_with_ddp=True, a ZeroRedundancyOptimizer has no state until its third step, so nothing "
            "could be resumed into it. Pass overlap_with_ddp=False, and call step()"
        )
    return obj.optim


def _adapter(obj: Any) -> Optimizer:
    return Optimizer(type(_local(obj)))


def _by_parameter(parameters: list[Any], state: dict[str, Any]) -> dict[Any, Any]:
    """Return the entries of a plain optimizer's `state_dict`."""
    indices = [index for group in state["param_groups"] for index in group["params"]]
    entries = state["state"]
    return {each: entries[index] for each, index in zip(parameters, indices, strict=True) if index in entries}


def _ranks_by_parameter(obj: Any) -> dict[Any, int]:
    ranks = _global_ranks(obj)
    return {parameter: ranks[rank] for parameter, rank in obj._param_to_rank.items()}


def _global_ranks(obj: Any) -> list[int]:
    """Once the job has ended, only a group of all ranks still tells."""
    if obj.rank == obj.global_rank and not dist.is_initialized():
        return list(range(obj.world_size))
    return list(dist.get_process_group_ranks(obj.process_group))


def _point_at(obj: Any, groups: list[list[Any]]) -> None:
    old = parameters_of(obj)
    new = [parameter for group in groups for parameter in group]
    if all(map(operator.is_, old, new)):
        return
    successors = dict(zip(old, new, strict=True))
    point_at(obj.optim, [[successors[each] for each in group["params"]] for group in obj.optim.param_groups])
    point_at(obj, groups)
    obj._all_params = new
    obj._clear_cache()
    obj._build_param_buckets()


# For a rank that saves alone, after `consolidate_state_dict`


def _consolidated(obj: Any) -> dict[Any, Any] | None:
    """Return the other ranks' entries by parameter, unless they save those themselves, or they are stale."""
    if not obj._all_state_dicts or joint.includes(_global_ranks(obj)):
        return None
    others = {}
    for rank, (groups, state) in enumerate(zip(obj._partition_parameters(), obj._all_state_dicts, strict=True)):
        if list(map(len, _lists(groups))) != list(map(len, _lists(state["param_groups"]))):  # a group is newer
            return None
        if rank != obj.rank:
            others.update(_by_parameter([each for group in _lists(groups) for each in group], state))
    return None if _is_stale(obj, list(others.values())) else others


def _lists(groups: list[dict[str, Any]]) -> list[list[Any]]:
    return [group["params"] for group in groups]


def _is_stale(obj: Any, others: list[dict[str, Any]]) -> bool:
    """Torch does not tell. Counts of steps do, and so do writes since the last look."""
    own = list(obj.optim.state.values())
    writes = sum(value._version for entry in own for value in entry.values() if torch.is_tensor(value))
    consolidation, earlier_writes = _seen.get(obj, (None, 0))
    if consolidation is not obj._all_state_dicts:
        _seen[obj] = obj._all_state_dicts, writes
    elif writes != earlier_writes:
        return True
    if len(own) != len(obj._all_state_dicts[obj.rank]["state"]):
        return True
    own_steps = _steps(own)
    other_steps = _steps(others)
    return bool(own_steps and other_steps) and max(own_steps) > max(other_steps)


def _steps(entries: list[dict[str, Any]]) -> list[float]:
    return [float(entry["step"]) for entry in entries if "step" in entry]
