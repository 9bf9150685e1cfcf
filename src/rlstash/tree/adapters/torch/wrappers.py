"""Wrappers around a module. Each adds a level to its names, and a script may have one at one start and not the next."""

import re
from collections import defaultdict
from typing import Any

import torch

from rlstash.tree.adapters.torch import fsdp

# The entries that ddp.py adds to a model's `extra`.
REDUCER = "(reducer)"
HOOK_STATE = "(hook state)"
ENTRIES = "training", REDUCER, HOOK_STATE  # all that a wrapper may have there

_COMPILED = "_orig_mod"
_PARALLEL = "module"  # which a layer may really be called
_PARALLEL_CLASSES = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel
_HIDDEN = "_checkpoint_wrapped_module", "_fsdp_wrapped_module"  # these wrappers take their level out of a `state_dict`
_HIDDEN_LEVEL = re.compile(rf"(?<![^.])({'|'.join(_HIDDEN)})\.")


def level_of(module: Any) -> str | None:
    """Return the name under which a wrapper holds its module, or None for any other module."""
    if fsdp.original_class(type(module)).__name__ == "OptimizedModule":
        return _COMPILED
    if isinstance(module, _PARALLEL_CLASSES):
        return _PARALLEL
    return next((level for level in _HIDDEN if level in module._modules), None)


def shown(name: str) -> str:
    """Return a name as a `state_dict` spells it."""
    return _HIDDEN_LEVEL.sub("", name) if "_wrapped_module." in name else name


def core(module: Any) -> Any:
    """Return the module inside all wrappers."""
    while level := level_of(module):
        module = module._modules[level]
    return module


def core_prefix(module: Any) -> str:
    """Return what its wrappers put before the names of the module inside."""
    level = level_of(module)
    return shown(f"{level}.") + core_prefix(module._modules[level]) if level else ""


def may_differ(module: Any, stored: list[str]) -> bool:
    """Say whether either side has a wrapper's level."""
    text = ".".join(stored)
    return any(f"{level}." in text for level in (_COMPILED, _PARALLEL, *_HIDDEN)) or any(
        map(level_of, module.modules())
    )


def respelled(module: Any, stored: list[str]) -> list[str]:
    """Return the module's own spelling of each stored name. What was a wrapper's goes to the module in it."""
    stored = list(map(shown, stored))
    found = _respelled(module, stored)
    distinct = [name for name in stored if not _may_be_a_wrappers(name)]
    if len({found[name] for name in distinct}) < len(distinct):  # so a stored `module` was no wrapper's
        return stored
    return [found[name] for name in stored]


def _respelled(module: Any, stored: list[str]) -> dict[str, str]:
    prefix = core_prefix(module)
    module = core(module)
    most = _most_levels_to_drop(module, stored)
    found = {}
    by_child: dict[str, dict[str, str]] = defaultdict(dict)  # the rest of each stored name
    for name in stored:
        bare = _without_levels(name, most)
        child, dot, rest = bare.partition(".")
        if dot and module._modules.get(child) is not None:
            by_child[child][name] = rest
        else:
            found[name] = prefix + bare
    for child, rests in by_child.items():
        inner = _respelled(module._modules[child], list(rests.values()))
        found.update({name: f"{prefix}{child}.{inner[rest]}" for name, rest in rests.items()})
    return found


def _most_levels_to_drop(module: Any, stored: list[str]) -> int:
    """Count the stored levels called `module`, less those that are layers of this one."""
    deepest = max(map(_parallel_levels, stored), default=0)
    layers = max(map(_parallel_levels, [*module._parameters, *module._buffers]), default=0)  # TensorDict's have dots
    if not layers and module._modules.get(_PARALLEL) is None:
        return deepest
    while (inner := module._modules.get(_PARALLEL)) is not None:
        layers += 1
        module = core(inner)
    # A wrapper's own entries aside, every name has the levels that lie above this module.
    common = min((_parallel_levels(name) for name in stored if not _may_be_a_wrappers(name)), default=0)
    return max(0, min(common, deepest - layers))


def _may_be_a_wrappers(name: str) -> bool:
    return name.rpartition(".")[2] in ENTRIES


def _parallel_levels(name: str) -> int:
    return name[: len(name) - len(_without_levels(name, len(name)))].count(f"{_PARALLEL}.")


def _without_levels(name: str, most_parallel: int) -> str:
    while True:
        level, dot, rest = name.partition(".")
        if dot and level == _PARALLEL and most_parallel:
            most_parallel -= 1
        elif not (dot and level == _COMPILED):
            return name
        name = rest
