"""The Hugging Face models in a checkpoint: finding them, and what to tell of a target that differs."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from rlstash.errors import about, warn
from rlstash.readers import Reader
from rlstash.tree import parts, pretrained
from rlstash.tree.pretrained import Note
from rlstash.tree.registry import adapter_for
from rlstash.weights import guess
from rlstash.weights.stored import StoredWeights


class Model(NamedTuple):
    """The weights whose names start with `prefix`, in the module or the dict at `path`."""

    path: str
    prefix: str
    note: Note

    @property
    def part(self) -> str:
        return "/".join(word for word in (self.path, *self.prefix.split(".")) if word)

    def lies_in(self, part: str) -> bool:
        """The levels of wrappers may be left out, as in any part."""
        own, wanted = (
            parts.unwrapped_name(re.sub("[/.,]+", ".", f"{each}/").lstrip(".")) for each in (self.part, part)
        )
        return bool(own.startswith(wanted))


def models(reader: Reader, part: str | None) -> list[Model]:
    """Return those in the part that have a note."""
    found = []
    if encoded := reader.encoded():
        for path in _may_be_modules(StoredWeights.at(reader, part)):
            with about(reader.where), suppress(KeyError):  # a key may have a slash in it
                found += [Model(path, *each) for each in pretrained.notes_of_module(*encoded, path).items()]
    if not found and (in_config := reader.config().get(pretrained.IN_A_CONFIG)):
        with about(reader.where):
            found = [Model("", *each) for each in pretrained.as_notes(in_config).items()]
    return [model for model in found if model.lies_in(part or "")]


def _may_be_modules(stored: StoredWeights) -> list[str]:
    """Return the paths above the part, and those in it that hold arrays under dotted names."""
    above = [stored.part[: slash.start()] for slash in re.finditer("^|/", stored.part)]
    split = (entry.path.rpartition("/") for entry in stored.arrays().values())
    return list(dict.fromkeys(above + [path for path, _, name in split if "." in name]))


def config_for_copy(reader: Reader, part: str | None) -> dict[str, Any]:
    """Return the config for a copy of the weights in `part`. Those are bare arrays, so their notes go in here."""
    config = {key: value for key, value in reader.config().items() if key != pretrained.IN_A_CONFIG}
    found = models(reader, part)
    if not found:
        return config
    path = guess.likely_model(reader).part if part is None else part.strip("/")
    notes = {}
    for model in found:
        if model.path == path:
            notes[model.prefix] = model.note
        elif Model(path, "", model.note).lies_in(model.part):  # the part is that very model, within its module
            notes[""] = model.note
    return config | {pretrained.IN_A_CONFIG: msgspec.to_builtins(notes)}


def warn_of_another_scale(target: Any, reader: Reader) -> None:
    """An adapter's weights fit a target that scales them otherwise, and then give another model."""
    stored = reader.config()
    if "peft_type" not in stored:
        return
    model = adapter_for(type(target)).core(target)
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    own = model.peft_config[active[0]]
    for name in "lora_alpha", "alpha_pattern", "use_rslora":
        if name in stored and stored[name] != getattr(own, name, stored[name]):
            warn(f"The adapter of {reader.where} has {name}={stored[name]}, but the target has {getattr(own, name)}.")


def advice(reader: Reader) -> list[str]:
    """Return the lines for an error about names that differ."""
    config = reader.config() if reader.format() != "rlstash" else {}
    if "peft_type" in config:
        return ["This is a peft adapter. The target must have one like it, as get_peft_model gives."]
    if "model_type" in config:
        return [
            "transformers saves some models under other names than they have, such as those with experts. "
            "For those, pass the state_dict() of what from_pretrained gives."
        ]
    return []
