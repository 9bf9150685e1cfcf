"""What `fully_shard` does to a module. Nothing here imports it, talks to another rank, or frees anything."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

_PACKAGE = "torch.distributed.fsdp"
MARKS = frozenset({"_is_fsdp_managed_module", "_fsdp_use_orig_params"})  # on each module that it manages


def _mixin() -> Any:
    return getattr(sys.modules.get(_PACKAGE), "FSDPModule", None)


def is_machinery(cls: type) -> bool:
    """Say whether it is one of FSDP's policies, or of the objects that its hooks lead to."""
    return str(cls.__module__).startswith(f"{_PACKAGE}._fully_shard.")


def original_class(cls: type) -> type:
    """`fully_shard` and `replicate` give a module a made-up subclass of its own class, such as `FSDPLinear`."""
    while len(cls.__bases__) == 2 and "__deepcopy__" in vars(cls):  # its `__module__` does not tell: it may be "abc"
        mixin, original = cls.__bases__
        if not (mixin.__module__.startswith("torch.distributed.") and cls.__name__.endswith(original.__name__)):
            break
        cls = original
    return cls


def workings(cls: type) -> frozenset[str]:
    """Return the attributes in which such a class has FSDP's own objects. Their names differ in each process."""
    if original_class(cls) is cls:
        return frozenset()
    contract = sys.modules["torch.distributed._composable.contract"]
    return frozenset({contract.STATE_KEY, contract.REGISTRY_KEY})


def flat_views(module: Any) -> frozenset[str]:
    """Return the attributes that the older `FullyShardedDataParallel` has made of parameters. It sets them anew."""
    own = vars(module)
    if not own.get("_is_fsdp_managed_module") or own.get("_fsdp_use_orig_params"):
        return frozenset()
    bases = {name: value._base for name, value in own.items() if isinstance(value, torch.Tensor)}
    return frozenset(name for name, base in bases.items() if getattr(base, "_is_flat_param", False))


def _groups(model: Any) -> list[Any]:
    """Return the groups of parameters that are gathered together."""
    mixin = _mixin()
    if mixin is None or not mixin.__subclasses__():  # the usual case, which needs no walk
        return []
    groups: list[Any] = []
    for module in model.modules():
        if isinstance(module, mixin):
            state = module._get_fsdp_state()
            groups += state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in dict.fromkeys(groups) if group is not None]


@contextlib.contextmanager
def showing_shards(model: Any) -> Iterator[None]:
    """Have a model show its sharded parameters, although a rollout has left it with gathered copies of them.

    `state_dict` alone would free those. The next forward would then need a collective that other ranks may not join.
    """
    with contextlib.ExitStack() as undo:
        for group in _groups(model):
            if not group.is_sharded:
                undo.callback(setattr, group, "_sharded_state", group._sharded_state)
                group._sharded_state = type(group._sharded_state).SHARDED
                for each in group.fsdp_params:
                    gathered = getattr(each._module_info.module, each._module_info.param_name)
                    undo.callback(each._setattr_on_modules, gathered)
                    each._setattr_on_modules(each.sharded_param)
        yield


def reshard(model: Any) -> None:
    """Free the gathered copies, or the next forward would use those and not the restored shards."""
    for group in _groups(model):
        group._to_sharded()


def why_inexact(model: Any) -> str | None:
    for group in _groups(model):
        if group._partial_reduce_output is not None or any(map(_has_unreduced_gradient, group.fsdp_params)):
            return "has gradients that FSDP has yet to reduce, which are not stored. Save after the optimizer's step"
        if group.is_unsharded and any(map(_has_drifted, group.fsdp_params)):
            return (
                "uses gathered parameters that differ from its shards, and only the shards are stored. A forward pass "
                "with no backward pass leaves them gathered, so call its reshard() before you change its weights"
            )
    return None


def _has_unreduced_gradient(parameter: Any) -> bool:
    """One lies beside the parameter while `set_requires_gradient_sync` is off."""
    gathered = getattr(parameter, "_unsharded_param", None)
    return parameter.unsharded_accumulated_grad is not None or getattr(gathered, "grad", None) is not None


def _has_drifted(parameter: Any) -> bool:
    """Say whether the shard or its gathered copy was written to, as by an update of a target network."""
    shard = parameter.sharded_param._local_tensor.detach()
    gathered = getattr(parameter._unsharded_param, "_local_tensor", parameter._unsharded_param).detach()
    if not shard.numel() or type(shard) is not torch.Tensor or type(gathered) is not torch.Tensor:
        return False
    if gathered.shape != shard.shape:
        mesh = parameter.mesh_info
        gathered = gathered.chunk(mesh.shard_mesh_size, parameter.fsdp_placement.dim)[mesh.shard_mesh_rank]
    shard = shard.to(gathered)
    return not (torch.equal(gathered, shard) or torch.allclose(gathered, shard, rtol=0, atol=0, equal_nan=True))
