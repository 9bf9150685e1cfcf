"""The Hugging Face models in a module: notes on what their folders hold beside weights, and their adapters' names."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from rlstash.tree import pretrained
from rlstash.tree.adapters import is_a
from rlstash.tree.adapters.torch import fsdp, wrappers
from rlstash.tree.pretrained import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Note


def notes(modules: Iterable[tuple[str, Any]]) -> Any:
    """Return a note on each outermost model, as plain data, by the start of its weights' names."""
    found: dict[str, Note] = {}
    for prefix, module in modules:
        if not prefix.startswith(tuple(found)) and _is_pretrained(type(module)):
            try:
                found[prefix] = _of_adapter(module) if _has_adapter(module) else _of_model(module)
            except Exception as error:  # only an export needs it, so the save goes on
                found[prefix] = Note(failure=ascii(error))
            if not prefix:
                break
    return msgspec.to_builtins(found)


def adapter_names(model: Any, prefix: str, names: Iterable[str]) -> dict[str, str]:
    """Return those of `names` that are the active adapter's, by their spelling in its file."""
    active = _active_adapters(model) if _is_pretrained(type(model)) and _has_adapter(model) else []
    if len(active) != 1:
        return {}
    spelled = {name: pretrained.name_in_file(name.removeprefix(prefix), active[0]) for name in names}
    return {in_file.replace("._orig_mod.", "."): name for name, in_file in spelled.items() if in_file}


def _is_pretrained(cls: type) -> bool:
    return hasattr(cls, "save_pretrained") and (
        is_a(cls, "transformers", "PreTrainedModel") or is_a(cls, "peft", "PeftModel")
    )


def _has_adapter(model: Any) -> bool:
    if is_a(type(model), "peft", "PeftModel"):
        return True
    return "peft_config" in vars(model) and any(is_a(type(each), "peft", "BaseTunerLayer") for each in model.modules())


def _of_model(model: Any) -> Note:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [fsdp.original_class(type(model)).__name__]
    files = {CONFIG: json.dumps(config)}
    if getattr(model, "generation_config", None) is not None:
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)  # which `from_pretrained` cannot read back
        files[GENERATION_CONFIG] = json.dumps(generation)
    return Note(files)


def _of_adapter(model: Any) -> Note:
    active = _active_adapters(model)
    if len(active) != 1:
        raise ValueError(f"{len(active)} of its adapters were active, and a folder holds one")
    (name,) = active
    config = model.peft_config[name].to_dict() | {"inference_mode": True}
    trained = [wrappers.shown(key) for key, parameter in model.named_parameters() if parameter.requires_grad]
    return Note(
        files={ADAPTER_CONFIG: json.dumps(config, default=sorted)},  # some settings are sets
        adapter=name,
        also_trained=[key for key in trained if not pretrained.adapters_in([key])],
    )


def _active_adapters(model: Any) -> list[str]:
    layers = (each for each in model.modules() if is_a(type(each), "peft", "BaseTunerLayer"))
    return list(next(layers, model).active_adapters)
