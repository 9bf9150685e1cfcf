"""What goes with a Hugging Face model's weights: the note on its other files, and how peft names and applies them."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from rlstash.tree import paths
from rlstash.tree.nodes import Fill, ObjectNode, SequenceNode, Structure, distrust

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG
IN_A_CONFIG = "rlstash.hf"  # the key of the notes in a checkpoint's config, where its weights are bare arrays

ADAPTER_TYPES = "LORA", "IA3", "LOHA", "LOKR", "OFT"  # those whose files hold their weights as they are
MERGED = "merged_adapters"  # the attribute of a peft layer that lists those which its base's weight includes
UNMERGE_FIRST = "Call its unmerge_adapter() first, and merge_adapter() afterwards."
VOCABULARY = "vocab_size"
_OF_THE_SCALE = "lora_alpha", "alpha_pattern", "use_rslora"
_BASE = "base_model.model."
_OF_AN_ADAPTER = re.compile(
    r"\.(?P<table>(lora|ia3|hada|lokr|oft)_\w+|trainable_tokens_delta|modules_to_save)"
    r"\.(?!(weight|bias)$)(?P<adapter>[^.]+)"
)


class Note(msgspec.Struct, omit_defaults=True, rename={"also_trained": "also trained"}):
    """What a model's folder holds beside its weights."""

    files: dict[str, str] = {}  # JSON, by the file's name
    adapter: str | None = None  # the name of the active peft adapter
    also_trained: list[str] = []  # the weights outside any adapter that were not frozen
    failure: str | None = None  # why there are no files


def as_notes(stored: object) -> dict[str, Note]:
    """Check stored notes. Each goes by the start of its model's names."""
    with distrust():
        return msgspec.convert(stored, dict[str, Note])


def notes_in(info: Any) -> dict[str, Note]:
    """Return the notes in a module's `Adapter.info`."""
    with distrust():
        return as_notes(info.get("pretrained", {})) if info else {}


def notes_of_module(stored: object, fill: Fill, part: str) -> dict[str, Note]:
    _, module = _module_at(stored, fill, part)
    return notes_in(module.header.info) if module else {}


def attributes_of_module(stored: object, fill: Fill, part: str, name: str) -> dict[str, Any]:
    """Return its layers' attributes of that name, by their dotted names. Each is a plain value, or a list of some."""
    structure, module = _module_at(stored, fill, part)
    if module is None or module.extra is None:
        return {}
    found = {}
    with distrust():
        for key, encoded in paths.named_children(structure, module.extra).items():
            if key.rpartition(".")[2] == name:
                node = structure.read(encoded)
                found[key] = node.items if isinstance(node, SequenceNode) else node
    return found


def _module_at(stored: object, fill: Fill, part: str) -> tuple[Structure, ObjectNode | None]:
    structure, encoded, _ = paths.open_part(stored, fill, part)
    with distrust():
        node = structure.read(encoded)
    return structure, node if isinstance(node, ObjectNode) and node.header.kind == "torch.Module" else None


def is_merged(attributes: Mapping[str, Any]) -> bool:
    """Say whether a module's attributes are those after `merge_adapter()`. Its weights' names do not show that."""
    return any(value for key, value in attributes.items() if key.endswith(f".{MERGED}"))


def other_scales(targets: Iterable[Note], stored: Iterable[Note]) -> list[str]:
    """Return a phrase for each setting by which the target scales its peft adapter otherwise."""
    own, theirs = _scales(targets), _scales(stored)
    return [
        f"{name}={theirs[name][0]}, but the target has {value}"
        for name in own
        for value in own[name]
        if name in theirs and value not in theirs[name]
    ]


def _scales(notes: Iterable[Note]) -> dict[str, list[Any]]:
    """Return each setting's values, one for each adapter that has it."""
    found: dict[str, list[Any]] = {}
    for note in notes:
        with distrust():
            config = dict(json.loads(note.files.get(ADAPTER_CONFIG, "{}")))
        for name in _OF_THE_SCALE:
            if config.get(name) is not None:
                found.setdefault(name, []).append(config[name])
    return found


def adapters_in(names: Iterable[str]) -> list[str]:
    """Return the adapters that a live model's weights are named after."""
    return sorted({found["adapter"] for name in names if (found := _OF_AN_ADAPTER.search(name))})


def is_of_a_peft_layer(name: str) -> bool:
    return ".base_layer." in name or bool(_OF_AN_ADAPTER.search(name))


def name_in_file(name: str, adapter: str) -> str | None:
    """Return how an adapter's file spells one of a live model's weights, or None if it is not that adapter's."""
    found = _OF_AN_ADAPTER.search(name)
    if found is None or found["adapter"] != adapter:
        return None
    table = "" if found["table"] == "modules_to_save" else f".{found['table']}"
    rest = "" if found["table"] == "lora_magnitude_vector" else name[found.end() :]
    return under_base(name[: found.start()] + table + rest)


def name_without_peft(name: str) -> str:
    """Return the name that a weight of the base had before it got an adapter."""
    return re.sub(r"\.(token_adapter|base_layer|original_module)\b", "", name.removeprefix(_BASE))


def under_base(name: str) -> str:
    """An adapter's file has the names of a `PeftModel`, also where transformers held the adapter itself."""
    return _BASE + name.removeprefix(_BASE)
