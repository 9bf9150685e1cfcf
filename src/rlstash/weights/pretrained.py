"""The Hugging Face models in a checkpoint: finding them, and what to tell of a target that differs."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from rlstash import containers
from rlstash.errors import StateMismatch, UnsupportedState, about, warn
from rlstash.readers import Reader
from rlstash.tree import parts, pretrained
from rlstash.tree.adapter import Adapter
from rlstash.tree.array_adapter import ArrayAdapter
from rlstash.tree.pretrained import Note
from rlstash.tree.targets import adapter_of
from rlstash.weights import guess
from rlstash.weights.stored import StoredWeights

UNMERGE = "Restore it into a model with rlstash.open(source).restore, and call unmerge_adapter()."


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
    if is_merged(StoredWeights.at(reader, path)):
        raise UnsupportedState(
            f"The peft adapters of {reader.where} are merged into the base, so a model that gets a copy of its weights "
            f"would apply them twice. {UNMERGE}"
        )
    notes = {}
    for model in found:
        if model.path == path:
            notes[model.prefix] = model.note
        elif Model(path, "", model.note).lies_in(model.part):  # the part is that very model, within its module
            notes[""] = model.note
    return config | {pretrained.IN_A_CONFIG: msgspec.to_builtins(notes)}


def is_merged(stored: StoredWeights) -> bool:
    """Say whether a module was saved after `merge_adapter()`."""
    if encoded := stored.reader.encoded():
        for path in _may_be_modules(stored):
            with about(stored.reader.where), suppress(KeyError):
                if pretrained.is_merged(pretrained.attributes_of_module(*encoded, path, pretrained.MERGED)):
                    return True
    return False


def check_adapters(target: Any, stored: StoredWeights, loaded: Iterable[str]) -> list[str]:
    """A peft model's weights also fit a target that applies them otherwise, and then give another model.

    Refuse if only one side is merged. Return how their scales differ, which the user may want.
    """
    if not any(map(pretrained.is_of_a_peft_layer, loaded)):
        return []
    live = _live_models(target, {})
    target_is_merged = any(pretrained.is_merged(adapter.extra(model) or {}) for adapter, model in live)
    source_is_merged = is_merged(stored)
    if target_is_merged and not source_is_merged:
        raise StateMismatch(
            f"The target's peft adapters are merged into its base, so it would not apply those of {stored.where}. "
            f"{pretrained.UNMERGE_FIRST}"
        )
    if source_is_merged and not target_is_merged:
        raise StateMismatch(
            f"The peft adapters of {stored.where} are merged into the base, so the target would apply them twice. Call "
            "its merge_adapter() first."
        )
    return other_scales(target, stored)


def other_scales(target: Any, stored: StoredWeights) -> list[str]:
    """Return a phrase for each setting by which the target scales its peft adapter otherwise."""
    live = _live_models(target, {})
    own = [note for adapter, model in live for note in pretrained.notes_in(adapter.info(model)).values()]
    if not any(note.adapter for note in own):
        return []
    with about(stored.reader.where):
        return pretrained.other_scales(own, [model.note for model in models(stored.reader, stored.part)])


def _live_models(value: Any, seen: dict[int, Any]) -> Iterator[tuple[Adapter, Any]]:
    if id(value) in seen:
        return
    seen[id(value)] = value  # which keeps its id from being used again
    adapter = adapter_of(value)
    if adapter is not None and adapter.kind == "torch.Module":
        yield adapter, value
        return
    holds_more = adapter is not None and adapter.holds_weights and not isinstance(adapter, ArrayAdapter)
    content = adapter.get_weights(value) if adapter and holds_more else value
    for _, child in containers.children(content) or ():
        yield from _live_models(child, seen)


def warn_of_scale(stored: StoredWeights, difference: str) -> None:
    warn(f"The adapter of {stored.where} has {difference}.")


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
