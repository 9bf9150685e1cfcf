"""What `DistributedDataParallel` keeps beside its module.

After its first backward pass it sorts the gradients into new buckets, in the order in which they came. On more than
two ranks, the place in a bucket decides the order of a sum, and a communication hook may keep state by bucket. So a
resume gives it a reducer with the saved order. That needs no collective, but every rank of its group must do it.
"""

import functools
import gc
import weakref
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist

from rlstash import tree
from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.ranks.job import is_in_a_torch_job
from rlstash.tree import joint
from rlstash.tree.adapter import Adapter, Extra
from rlstash.tree.adapters.torch.wrappers import HOOK_STATE, REDUCER
from rlstash.tree.registry import with_subclasses
from rlstash.tree.targets import is_code

DDP = torch.nn.parallel.DistributedDataParallel
_STATELESS_HOOKS = "allreduce_hook", "fp16_compress_hook", "bf16_compress_hook", "BuiltinCommHookType"

_orders: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()  # once known, one never changes
_saved: weakref.WeakSet[Any] = weakref.WeakSet()  # by several ranks together
_can_save_hook: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Sampler(Adapter):
    """A `DistributedSampler` takes back its epoch. Its share of the data is for the present job to say."""

    skip = frozenset({"rank", "num_replicas", "num_samples", "total_size"})


@functools.cache
def machinery() -> frozenset[str]:
    """Return the names that DDP's own code uses, to tell them from the attributes of a subclass."""
    methods = [each for each in vars(DDP).values() if isinstance(each, FunctionType)]
    return frozenset(name for method in methods for name in method.__code__.co_names) - {"training"}


def extra(ddp: Any) -> Extra:
    if joint.has_several_ranks():
        _saved.add(ddp)
    order = _order(ddp) if _order_matters(ddp) else None
    hook_state = _hook_state(ddp)
    reducer = {
        "order": order,
        "has_run": order is not None or getattr(ddp, "_static_graph_delay_allreduce_enqueued", False),
        "syncs_buffers": ddp.require_forward_param_sync,  # it does not after a forward pass without gradients
    }
    if hook_state is None or not _can_save(ddp, hook_state):
        return {REDUCER: reducer}
    return {REDUCER: reducer, HOOK_STATE: hook_state}


def takes(ddp: Any, name: str) -> bool:
    """Say whether to restore this entry of `extra`. A hook whose state differs by rank would make the job hang."""
    return name == REDUCER or (HOOK_STATE in extra(ddp) and _are_all_ranks_here(ddp))


def why_inexact(ddp: Any) -> str | None:
    hook_state = _hook_state(ddp)
    if hook_state is not None and not _can_save(ddp, hook_state):
        return (
            f"has a communication hook whose state, a {type(hook_state).__name__}, cannot be saved. Put its parts "
            "that training changes into the state"
        )
    if _has_hidden_hook(ddp) and not any(name in _hook_name(ddp) for name in _STATELESS_HOOKS):
        return f"has the communication hook {_hook_name(ddp)}, whose state this release of torch hides. Upgrade torch"
    return None


def why_unsaved_matters() -> str | None:
    """Name one that no state holds, as when a script saves only its `module` or its `state_dict`."""
    if not joint.has_several_ranks() or not is_in_a_torch_job() or not _unsaved():
        return None
    gc.collect()  # it may be one that the script has let go of
    for ddp in _unsaved():
        name = type(ddp.module).__name__
        lost = "the order in which it sums gradients" if _hook_state(ddp) is None else "its communication hook's state"
        if isinstance(ddp.module, torch.nn.ParameterList):
            return f"replicate() hides {lost}, so a resume will not go on bit for bit. Use DistributedDataParallel."
        return (
            f"The DistributedDataParallel around {name} is not in the state, so a resume loses {lost}, and will not "
            "go on bit for bit. Put the wrapper itself into the state, and not only its module or its state_dict()."
        )
    return None


def _unsaved() -> list[Any]:
    """A module does not know its wrapper. But each instance refers to its class."""
    alive = [each for each in gc.get_referrers(*with_subclasses([DDP])) if issubclass(type(each), DDP)]
    return [each for each in alive if each not in _saved and _has_own_state(each) and _are_all_ranks_here(each)]


def _has_own_state(ddp: Any) -> bool:
    return _order_matters(ddp) and (_sorts_buckets(ddp) or _hook_state(ddp) is not None)


def restore(ddp: Any, stored: dict[str, Any]) -> None:
    """Call it once the gradients are back, since they may have to move into the buckets."""
    if _are_all_ranks_here(ddp):
        ddp.require_forward_param_sync = stored["syncs_buffers"]
        why = _set_order(ddp, stored) if _order_matters(ddp) else None
    else:
        why = _lost_alone(ddp, stored)
    if why and tree.IN_OWN_RUN.get():
        name = type(ddp.module).__name__
        warn(f"The DistributedDataParallel around {name} may not go on bit for bit: {why}.", InexactWarning)


def _are_all_ranks_here(ddp: Any) -> bool:
    return joint.includes(dist.get_process_group_ranks(ddp.process_group))


def _lost_alone(ddp: Any, stored: dict[str, Any]) -> str | None:
    lost = []
    if _order_matters(ddp) and stored["has_run"]:
        lost.append("the order of its gradients")
    if _hook_state(ddp) is not None and stored["has_run"]:
        lost.append("its communication hook's state")
    if stored["syncs_buffers"] != ddp.require_forward_param_sync and ddp.broadcast_buffers and ddp.modules_buffers:
        lost.append("when it next copies rank 0's buffers")
    if not lost:
        return None
    return f"only all ranks together can take back {' and '.join(lost)}. Give every rank Run(..., ranks=True)"


# Communication hooks


def _hook_name(ddp: Any) -> str:
    return str(ddp.logger._get_ddp_logging_data().strs_map.get("comm_hook", "")) if ddp.logger else ""


def _hooks(ddp: Any) -> list[tuple[Any, Any]]:
    return getattr(ddp, "_comm_hooks", [])


def _has_hidden_hook(ddp: Any) -> bool:
    """Those in C++ are not listed, and in old releases of torch none is."""
    return bool(_hook_name(ddp)) and not _hooks(ddp)


def _hook_state(ddp: Any) -> Any:
    return next((state for _, state in _hooks(ddp) if not is_code(state)), None)


def is_hook_state(obj: object) -> bool:
    """Say whether it is that of a wrapper whose `extra` has been taken."""
    return obj is not None and any(obj is _hook_state(ddp) for ddp in _can_save_hook)


def _can_save(ddp: Any, hook_state: object) -> bool:
    """Nobody put it into the state, so it must not fail the save."""
    if ddp not in _can_save_hook:
        _can_save_hook[ddp] = False  # it may lead back here
        try:
            tree.capture(hook_state)
        except UnsupportedState:
            return False
        _can_save_hook[ddp] = True
    return _can_save_hook[ddp]


# The order of the gradients in the buckets, as positions in `module.parameters()`


def _order_matters(ddp: Any) -> bool:
    has_buckets = hasattr(ddp, "reducer") and not getattr(ddp, "_use_python_reducer", False)
    is_trained = any(parameter.requires_grad for parameter in ddp.module.parameters())  # unlike a frozen copy
    return has_buckets and is_trained and (ddp.process_group.size() > 2 or _hook_state(ddp) is not None)


def _sorts_buckets(ddp: Any) -> bool:
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def _order(ddp: Any) -> list[int] | None:
    """Return the order that the next backward pass will use. None is the one that it was built with."""
    if ddp not in _orders:
        if ddp._has_rebuilt_buckets:
            buckets = ddp.reducer._get_zeros_like_grad_buckets()
            _orders[ddp] = _positions(ddp, [parameter for bucket in buckets for parameter in bucket.parameters()])
        elif arrived := _arrived(ddp):
            _orders[ddp] = _positions(ddp, arrived)
    return list(_orders[ddp]) if ddp in _orders else None


def _arrived(ddp: Any) -> list[Any]:
    """Return the parameters as the next forward pass will sort them, or none if it will not."""
    times = ddp.reducer.get_backward_stats()
    if not any(times) or not _sorts_buckets(ddp):
        return []
    parameters, _ = ddp._build_params_for_reducer()
    if len(parameters) != len(times):  # some were frozen since
        return []
    uses = ddp.reducer._get_local_used_map().tolist() if ddp.static_graph else [1] * len(times)
    indices = sorted(range(len(times)), key=lambda index: (not uses[index], times[index]))
    return [parameters[index] for index in indices]


def _positions(ddp: Any, parameters: list[Any]) -> list[int]:
    positions = {id(parameter): position for position, parameter in enumerate(ddp.module.parameters())}
    return [positions.get(id(parameter), -1) for parameter in parameters]


def _set_order(ddp: Any, stored: dict[str, Any]) -> str | None:
    """Return why that cannot be done, if so."""
    order = stored["order"]
    if order is None and stored["has_run"] and ddp.static_graph:
        return "with static_graph=True, the order of its gradients is not known until its second backward pass"
    if order == _order(ddp) and not ddp.gradient_as_bucket_view:
        return None
    if _has_hidden_hook(ddp):
        return f"its hook {_hook_name(ddp)} keeps it from taking back the order of its gradients"
    parameters, are_sparse = ddp._build_params_for_reducer()
    indices = {position: index for index, position in enumerate(_positions(ddp, parameters))}
    if len(parameters) != len(ddp.reducer.get_backward_stats()):
        return "parameters were frozen or unfrozen after it was made"
    if order is not None:
        if sorted(order) != sorted(indices) or not _sorts_buckets(ddp):
            return "it no longer reduces the same parameters in the same way"
        parameters = [parameters[indices[position]] for position in order]
        are_sparse = [are_sparse[indices[position]] for position in order]
    _replace_reducer(ddp, parameters, are_sparse)
    _orders.pop(ddp, None)
    if order is not None:
        _orders[ddp] = list(order)
        ddp.reducer._push_all_rebuilt_params()  # as if they had come in this order, so the next forward sorts them so
    return None


def _replace_reducer(ddp: Any, parameters: list[Any], are_sparse: list[bool]) -> None:
    """Repeat the part of the constructor that makes it."""
    ddp.reducer._remove_autograd_hooks()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    with torch.inference_mode(False):  # which turns gradients on
        ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    if getattr(ddp, "mixed_precision", None) is not None:
        ddp.reducer._set_mixed_precision_param_dtype(ddp.mixed_precision.param_dtype)
    if ddp._lazy_init_ran and any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters):
        ddp.reducer._set_optimizer_in_backward()
    for hook, state in _hooks(ddp):
        ddp.logger._set_comm_hook_name(hook.__qualname__)
        dist._register_comm_hook(ddp.reducer, state, hook)
