"""Modules: their `state_dict`, what that leaves out, and their weights alone."""

import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch

from rlstash.errors import UnsupportedState, is_users_file
from rlstash.ranks.job import is_in_a_torch_job
from rlstash.tree import parts, registry
from rlstash.tree.adapter import Adapter, Extra, Saved, WeightViews
from rlstash.tree.adapters.torch import ddp, fsdp, pretrained, wrappers
from rlstash.tree.pretrained import MERGED, is_merged

# The attributes that every module has, which are no state.
MACHINERY = (
    frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl", "_flat_weight_refs"} | fsdp.MARKS
)
_WRAPPERS = ("torch._dynamo", "torch.jit", "torch.nn.parallel", "torch.distributed", "torch.fx", "torch.ao")
_MOST_LAYERS = 100_000


class Module(Adapter):
    """The `state_dict`, and on the side what that leaves out: modes, other buffers and plain attributes."""

    kind = "torch.Module"
    strict = True
    accepts = "any class"
    accepts_dict = True
    when_registered = "copy"
    is_model = True
    has_build = True
    late_parts: tuple[str, ...] = ()  # the buffers and submodules that its class makes when it is first called

    def __init__(self, cls: Any) -> None:
        self.has_own_methods = cls.state_dict is not torch.nn.Module.state_dict and not is_torchs(cls.state_dict)
        self.skip |= fsdp.workings(cls)

    def info(self, obj: Any) -> Any:
        notes = pretrained.notes(self.modules(obj)) if "transformers" in sys.modules else None
        return {"pretrained": notes} if notes else None

    def left_out(self, obj: Any) -> dict[str, Any] | None:
        if not self.has_own_methods:
            return None
        with fsdp.showing_shards(obj):
            tensors = dict(obj.named_parameters()) | dict(obj.named_buffers())
        return {name: tensor for name, tensor in tensors.items() if not self.skips(name)}

    def set_left_out(self, obj: Any, parts: dict[str, Any]) -> None:
        """Parameters are filled in place. A buffer may have been replaced."""
        parts = {wrappers.shown(name): part for name, part in parts.items()}
        for prefix, module in self.modules(obj):
            module._buffers.update({name: parts[prefix + name] for name in module._buffers if prefix + name in parts})

    def get(self, obj: Any) -> Any:
        state = self.get_weights(obj)
        if not self.skip:
            return dict(state)
        return {name: value for name, value in state.items() if not self.skips(name)}

    def build(self, obj: Any) -> object:
        layers = [_unwrap(obj)]
        for layer in layers:  # grows as it goes; torch's own walk takes several times as long
            layers += _built_in(layer)
            if isinstance(layer, torch.nn.modules.lazy.LazyModuleMixin) or len(layers) > _MOST_LAYERS:
                return None
        parameters = [each for layer in layers for each in layer._parameters.values() if each is not None]
        if any(map(torch.nn.parameter.is_lazy, parameters)):  # a lazy layer's, which another module holds
            return None
        hooks = [each._backward_hooks for each in parameters]
        for layer in layers:
            hooks += layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks
        own_hooks = sum(_is_users(hook) for table in hooks if table for hook in table.values())
        return [type(layer).__name__ for layer in layers], [each.shape for each in parameters], own_hooks

    def skips(self, name: str) -> bool:
        return name in self.skip or name.partition(".")[0] in self.skip

    def modules(self, obj: Any) -> Iterator[tuple[str, Any]]:
        """Yield the module and those in it, each with the start of its entries' names."""
        for name, module in _unwrap(obj).named_modules():
            if not (self.skip and self.skips(name)):
                yield wrappers.shown(f"{name}.") if name else "", module

    def extra(self, obj: Any) -> Extra | None:
        found = {}
        for prefix, module in self.modules(obj):
            skip = registry.adapter_for(type(module)).skip
            if isinstance(module, ddp.DDP):
                found.update({prefix + name: value for name, value in ddp.extra(module).items()})
                skip |= ddp.machinery()
            if _is_wrapper(module):
                found[prefix + "training"] = module.training
                continue
            own = vars(module)
            if not fsdp.MARKS.isdisjoint(own):
                skip |= fsdp.flat_views(module) | {"_flat_weights"}  # an RNN's may be gathered copies
            for name in itertools.filterfalse(MACHINERY.__contains__, own):
                if name not in skip and not _is_placeholder(own[name]):
                    found[prefix + name] = own[name]
            if module._non_persistent_buffers_set:
                for name in sorted(module._non_persistent_buffers_set - skip):
                    found[prefix + name] = module._buffers.get(name)
        return found

    def extra_for_playing(self, extra: Extra) -> Extra:
        if is_merged(extra):
            raise UnsupportedState(
                "The model's peft adapters are merged into its base, so a model that gets these weights would apply "
                "them twice. Call unmerge_adapter() first."
            )
        return {name: value for name, value in extra.items() if name.rpartition(".")[2] not in wrappers.ENTRIES}

    def extra_of_part(self, extra: Extra, prefix: str) -> Extra | None:
        entries = list(extra.items())
        return parts.starting_with(prefix, entries) or parts.starting_with(prefix, parts.unwrapped(entries))

    def core(self, obj: Any) -> Any:
        return wrappers.core(obj)

    def why_inexact(self, obj: Any) -> str | None:
        reasons = (ddp.why_inexact(module) for _, module in self.parallel_modules(obj))
        return fsdp.why_inexact(obj) or next(filter(None, reasons), None)

    def parallel_modules(self, obj: Any) -> list[tuple[str, Any]]:
        """Return those of `modules` that are a `DistributedDataParallel`."""
        if not is_in_a_torch_job():
            return []
        return [(prefix, module) for prefix, module in self.modules(obj) if isinstance(module, ddp.DDP)]

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if any(parameter.is_meta for parameter in obj.parameters()):
            yield "the module is on the meta device, where it can hold no values. Call to_empty() on it first"

    def own_names(self, obj: Any, stored: list[Any]) -> list[Any]:
        if not all(type(name) is str for name in stored) or not wrappers.may_differ(_unwrap(obj), stored):
            return stored
        names = wrappers.respelled(_unwrap(obj), stored)
        modes = {prefix + "training" for prefix, _ in self.modules(obj)}
        is_wrapped_alike = modes == {name for name in stored if name.rpartition(".")[2] == "training"}
        by_core = {prefix + wrappers.core_prefix(each): (prefix, each) for prefix, each in self.parallel_modules(obj)}
        own: list[str | None] = []
        for old, new in zip(stored, names, strict=True):
            last = new.rpartition(".")[2]
            if last in (wrappers.REDUCER, wrappers.HOOK_STATE):
                prefix, parallel = by_core.get(new.removesuffix(last), ("", None))
                own.append(prefix + last if parallel is not None and ddp.takes(parallel, last) else None)
            else:
                own.append(old if is_wrapped_alike else new)
        return own

    def expected(self, obj: Any, state: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
        if list(state) == keys:
            return state
        late = [prefix + name for prefix, _, name in self.late_parts_in(obj)]
        unset = {name for name, _, _ in self.unset_buffers(obj)}
        gained = {key: None for key in keys if key in unset or _lies_in(key, late)}
        stored = set(keys)
        return gained | {key: value for key, value in state.items() if key in stored or not _lies_in(key, late)}

    def expected_extra(self, obj: Any, extra: Extra, keys: list[Any]) -> Extra:
        """A late part stays as it is if the checkpoint is from before it was made. So does a hook's state."""
        late = [prefix + name for prefix, _, name in self.late_parts_in(obj)]
        late += [prefix + wrappers.HOOK_STATE for prefix, _ in self.parallel_modules(obj)]
        if not late:
            return extra
        return {key: value for key, value in extra.items() if key in keys or not _lies_in(key, late)}

    def skipped_extra(self, obj: Any) -> frozenset[str]:
        skipped = []
        for prefix, module in self.modules(obj):
            skipped += [prefix + name for name in registry.adapter_for(type(module)).skip]
        return frozenset(skipped)

    def implied_extra(self, obj: Any, key: str) -> Any:
        name = key.rpartition(".")[2]
        return getattr(dict(self.modules(obj)).get(key.removesuffix(name)), name, None)

    def late_parts_in(self, obj: Any) -> Iterator[tuple[str, Any, str]]:
        """Yield (the start of its module's names, that module, its name there) for each, made or not."""
        for prefix, module in self.modules(obj):
            for name in _late_parts(module):
                yield prefix, module, name

    def make_late_part(self, obj: Any, name: str) -> None:
        raise NotImplementedError

    def needs_preparing(self, obj: Any, saved: Saved) -> bool:
        return bool(self.late_parts_to_make(obj, saved))

    def late_parts_to_make(self, obj: Any, saved: Saved) -> list[tuple[Any, str]]:
        found = []
        for prefix, module, name in self.late_parts_in(obj):
            is_made = module._modules.get(name) is not None or module._buffers.get(name) is not None
            if not is_made and any(_lies_in(key, [prefix + name]) for key in self.own_names(obj, saved.keys)):
                found.append((module, name))
        return found

    def prepare(self, obj: Any, saved: Saved) -> None:
        for module, name in self.late_parts_to_make(obj, saved):
            cast(Module, registry.adapter_for(type(module))).make_late_part(module, name)

    def unset_buffers(self, obj: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yield (its full name, its module's buffers, its name among those) for each buffer that is None."""
        for prefix, module in self.modules(obj):
            for name, value in list(module._buffers.items()):
                if value is None:
                    yield prefix + name, module._buffers, name

    def set(self, obj: Any, state: Any) -> None:
        module = _unwrap(obj)
        fsdp.reshard(module)
        for full_name, buffers, name in self.unset_buffers(obj):
            if full_name in state:
                buffers[name] = state[full_name]
        # Its own tensors are filled already and copy onto themselves for free. This runs its hooks for the rest.
        own = module.state_dict()
        full: Any = OrderedDict(own | state)
        full._metadata = getattr(own, "_metadata", None)
        _load(module, full, own)

    def set_extra(self, obj: Any, extra: Extra) -> None:
        modules = dict(self.modules(obj))
        for key, value in extra.items():
            name = key.rpartition(".")[2]
            module = modules.get(key.removesuffix(name))
            if module is None or name in MACHINERY or name in registry.adapter_for(type(module)).skip:
                continue
            if name in _late_parts(module) and name in module._modules:  # it was None, and has been made since
                continue
            if name == "training":
                module.training = value
            elif name == wrappers.REDUCER:
                ddp.restore(module, value)
            elif name != wrappers.HOOK_STATE and not _is_wrapper(module):
                table = module._buffers if name in module._buffers else vars(module)
                table[name] = value
        for prefix, module in self.modules(obj):
            if prefix + "training" not in extra or module is not modules[prefix]:  # a new wrapper, or a hidden one
                module.training = wrappers.core(module).training
        if _unwrap(obj) is not obj:  # in old releases of torch, it has a mode of its own
            obj.training = _unwrap(obj).training

    def get_weights(self, obj: Any) -> Any:
        module = _unwrap(obj)
        with fsdp.showing_shards(module):
            try:
                return module.state_dict(keep_vars=True)  # the parameters themselves, so that ties show
            except TypeError:
                return module.state_dict()

    def set_weights(self, obj: Any, old: Any, new: Any) -> None:
        """`load_state_dict` runs the module's hooks, and gives lazy parameters their shapes."""
        changed = {id(old[name]): tensor for name, tensor in new.items() if tensor is not old[name]}
        for name, tensor in old.items():  # a tied weight that is given once must not get its old value back
            if isinstance(tensor, torch.Tensor):
                new[name] = changed.get(id(tensor), tensor)
        _load(_unwrap(obj), new, old)

    def adapter_names(self, obj: Any, names: Iterable[str]) -> dict[str, str]:
        return pretrained.adapter_names(wrappers.core(obj), wrappers.core_prefix(_unwrap(obj)), names)

    def weight_views(self, obj: Any) -> WeightViews:
        held = _Held(obj)
        state = self.get_weights(obj)
        if not held.includes(state) or not all(map(_is_ordinary, state.values())) or _loads_itself(obj):
            return WeightViews({}, held.is_current)
        held.watch_addresses(list(state.values()))
        # The views also keep those addresses from being used again.
        return WeightViews({name: tensor.detach() for name, tensor in state.items()}, held.is_current)


class _Held:
    """The submodules and tensors that a module holds, and the means to tell that it still does."""

    def __init__(self, module: Any) -> None:
        self._tables: list[dict[str, Any]] = []
        for each in module.modules():
            self._tables += each._modules, each._parameters, each._buffers
        self._peft_layers = [each for each in module.modules() if MERGED in vars(each)]
        self._values = self._current_values()
        self._tensors: list[Any] = []
        self._addresses: list[int] = []

    def includes(self, state: dict[str, Any]) -> bool:
        return set(map(id, state.values())) <= set(map(id, self._values))

    def watch_addresses(self, tensors: list[Any]) -> None:
        self._tensors = tensors
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))

    def is_current(self) -> bool:
        values = self._current_values()
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            return False
        if any(getattr(layer, MERGED) for layer in self._peft_layers):  # a plain copy would lose what was merged
            return False
        return list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses

    def _current_values(self) -> list[Any]:
        return [value for table in self._tables for value in table.values()]


def _is_placeholder(value: Any) -> bool:
    """A module that is only called with another's parameters may have tensors with no values in their places."""
    return type(value) is torch.Tensor and bool(value.is_meta)


def _late_parts(module: Any) -> tuple[str, ...]:
    adapter = registry.adapter_for(type(module))
    return adapter.late_parts if isinstance(adapter, Module) else ()


def _built_in(module: Any) -> list[Any]:
    """Return the submodules that its constructor gave it."""
    late = _late_parts(module) if module._modules else ()
    return [child for name, child in module._modules.items() if child is not None and name not in late]


def _lies_in(key: object, names: list[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _load(module: Any, state: dict[str, Any], own: dict[str, Any]) -> None:
    """A buffer that was made under `inference_mode` can be written to only there."""
    if any(isinstance(value, torch.Tensor) and _is_ordinary(value) and value.is_inference() for value in own.values()):
        for name, value in own.items():
            if torch.nn.parameter.is_lazy(value) and not torch.nn.parameter.is_lazy(state[name]):
                value.materialize(state[name].shape)  # if that happened there, it could not be trained
        with torch.inference_mode():
            module.load_state_dict(state)
    else:
        module.load_state_dict(state)


def _is_users(hook: Any) -> bool:
    """A library's hook, such as that of `wandb.watch`, only looks on."""
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return code is not None and is_users_file(code.co_filename)


def is_torchs(function: Any) -> bool:
    return str(function.__module__).startswith("torch.")


def _is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    )


def _loads_itself(model: Any) -> bool:
    """Say whether loading may do more than copy. Torch's own layers only convert old state dicts."""
    for module in model.modules():
        if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks:
            return True
        methods = type(module).load_state_dict, type(module)._load_from_state_dict
        if not all(map(is_torchs, methods)):
            return True
    return False


def _is_wrapper(module: Any) -> bool:
    """Say whether its attributes are the workings of a compiler, or of distributed training."""
    return fsdp.original_class(type(module)).__module__.startswith(_WRAPPERS)


def _unwrap(module: Any) -> Any:
    """Look past `torch.compile`, so that compiled and plain models take each other's checkpoints."""
    return module._orig_mod if type(module).__name__ == "OptimizedModule" else module
