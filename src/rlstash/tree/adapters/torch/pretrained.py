"""Notes on the Hugging Face models in a module: what their folders hold beside weights. A restore ignores them."""

import json
from collections.abc import Iterable
from typing import Any

from rlstash.tree.adapters import is_a
from rlstash.tree.adapters.torch import fsdp, wrappers

Note = dict[str, Any]  # docs/format-tree.md lists its keys


def notes(modules: Iterable[tuple[str, Any]]) -> dict[str, Note]:
    """Return a note on each outermost model, by the start of its weights' names."""
    found: dict[str, Note] = {}
    for prefix, module in modules:
        if not prefix.startswith(tuple(found)) and _is_pretrained(type(module)):
            try:
                found[prefix] = _of_adapter(module) if _has_adapter(module) else _of_model(module)
            except Exception as error:  # only an export needs it, so the save goes on
                found[prefix] = {"failure": ascii(error)}
            if not prefix:
                break
    return found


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
    files = {"config.json": json.dumps(config)}
    if getattr(model, "generation_config", None) is not None:
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)  # which `from_pretrained` cannot read back
        files["generation_config.json"] = json.dumps(generation)
    return {"files": files}


def _of_adapter(model: Any) -> Note:
    active = _active_adapters(model)
    if len(active) != 1:
        raise ValueError(f"{len(active)} of its adapters were active, and a folder holds one")
    (name,) = active
    config = model.peft_config[name].to_dict() | {"inference_mode": True}
    trained = [wrappers.shown(key) for key, parameter in model.named_parameters() if parameter.requires_grad]
    return {
        "files": {"adapter_config.json": json.dumps(config, default=sorted)},  # some settings are sets
        "adapter": name,
        "also trained": [key for key in trained if model.peft_config.keys().isdisjoint(key.split("."))],
    }


def _active_adapters(model: Any) -> list[str]:
    layers = (each for each in model.modules() if is_a(type(each), "peft", "BaseTunerLayer"))
    return list(next(layers, model).active_adapters)
