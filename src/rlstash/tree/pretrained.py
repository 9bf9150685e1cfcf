"""What goes with a Hugging Face model's weights: the note on its other files, and peft's two spellings of names."""

import re
from collections.abc import Iterable

import msgspec

from rlstash.tree import paths
from rlstash.tree.nodes import Fill, ObjectNode, distrust

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG
IN_A_CONFIG = "rlstash.hf"  # the key of the notes in a checkpoint's config, where its weights are bare arrays

ADAPTER_TYPES = "LORA", "IA3", "LOHA", "LOKR", "OFT"  # those whose files hold their weights as they are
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


def notes_of_module(stored: object, fill: Fill, part: str) -> dict[str, Note]:
    structure, encoded, _ = paths.open_part(stored, fill, part)
    with distrust():
        node = structure.read(encoded)
        if isinstance(node, ObjectNode) and node.header.kind == "torch.Module" and node.header.info:
            return as_notes(node.header.info.get("pretrained", {}))
    return {}


def adapters_in(names: Iterable[str]) -> list[str]:
    """Return the adapters that a live model's weights are named after."""
    return sorted({found["adapter"] for name in names if (found := _OF_AN_ADAPTER.search(name))})


def name_in_file(name: str, adapter: str) -> str | None:
    """Return how an adapter's file spells one of a live model's weights, or None if it is not that adapter's."""
    found = _OF_AN_ADAPTER.search(name)
    if found is None or found["adapter"] != adapter:
        return None
    table = "" if found["table"] == "modules_to_save" else f".{found['table']}"
    rest = "" if found["table"] == "lora_magnitude_vector" else name[found.end() :]
    return under_base(name[: found.start()] + table + rest)


def under_base(name: str) -> str:
    """An adapter's file has the names of a `PeftModel`, also where transformers held the adapter itself."""
    return _BASE + name.removeprefix(_BASE)
