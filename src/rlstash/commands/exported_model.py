"""Which model of a checkpoint goes into a folder for `from_pretrained`, under which names, and with which files."""

import json
import math
from collections import Counter
from typing import Any, NamedTuple

from rlstash.commands import exported_embeddings
from rlstash.errors import CheckpointNotFound, StateMismatch, UnsupportedState
from rlstash.readers import Reader
from rlstash.storage import locate_file
from rlstash.text import quoted
from rlstash.tree import pretrained
from rlstash.tree.pretrained import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Note
from rlstash.weights import guess
from rlstash.weights.pretrained import UNMERGE, Model, is_merged, models
from rlstash.weights.stored import Entries, StoredWeights

_FLOATS = "float16", "bfloat16", "float32", "float64"
_EMBEDDINGS = "embed_tokens.base_layer.weight", "lm_head.base_layer.weight"


class ExportedModel(NamedTuple):
    part: str
    weights: Entries  # by their names in the folder
    files: dict[str, bytes]  # all the others

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files


def choose(checkpoint: Reader, part: str | None, base: str | None) -> ExportedModel:
    """`base` is a model's folder or its config, for the files that the checkpoint lacks."""
    model, weights = _find(checkpoint, part)
    if not weights:
        raise StateMismatch(f"{checkpoint.where} holds no arrays there. `rlstash show` lists what it holds.")
    noted = {name: text.encode() for name, text in model.note.files.items() if name in pretrained.CONFIGS}
    files = checkpoint.side_files() | (_files_at(base) if base else {}) | noted
    adapters = pretrained.adapters_in(weights)
    is_adapter = ADAPTER_CONFIG in model.note.files or bool(adapters) or any(".lora_" in name for name in weights)
    main, unwanted = (ADAPTER_CONFIG, CONFIG) if is_adapter else (CONFIG, ADAPTER_CONFIG)
    if main not in files:
        raise _lacks(checkpoint, model.note, main, base)
    other_config = files.pop(unwanted, b"{}")
    configs = {name: _parsed(name, files[name]) for name in (main, GENERATION_CONFIG) if name in files}
    if not is_adapter:
        if "model_type" not in configs[main]:
            raise ValueError(f"The {main} for {checkpoint.where} is none of transformers': it has no 'model_type'.")
        weights = _without_tied_head(weights, configs[main])
        _set_dtype(configs[main], weights)
    elif model.note.adapter or adapters:  # else they are named as in a file already
        embeddings = exported_embeddings.if_changed(checkpoint, model, weights, base, _parsed(CONFIG, other_config))
        weights = _of_adapter(weights, model.note, configs[main], embeddings)
        _check_base_is_unmerged(checkpoint, model, weights)
    files |= {name: json_file(config) for name, config in configs.items()}
    return ExportedModel(model.part, weights, files)


def json_file(content: object) -> bytes:
    return f"{json.dumps(content, indent=2, sort_keys=True)}\n".encode()


def _find(checkpoint: Reader, part: str | None) -> tuple[Model, Entries]:
    distinct: dict[object, tuple[Model, Entries]] = {}  # a state may hold one model both bare and wrapped
    for model in sorted(models(checkpoint, part), key=lambda model: model.path != "model"):
        weights = _named_within(StoredWeights.at(checkpoint, model.path), model.prefix)
        distinct.setdefault(tuple(entry.blob for entry in weights.values()), (model, weights))
    found = list(distinct.values())
    found = [(model, weights) for model, weights in found if model.path == "model"] or found
    if len(found) > 1:
        choices = [model.part for model, _ in found]
        raise StateMismatch(
            f"{checkpoint.where} holds {len(found)} models: {quoted(choices)}. Choose one, as in --part {choices[0]}."
        )
    if found:
        return found[0]
    stored = guess.likely_model(checkpoint) if part is None else StoredWeights.at(checkpoint, part)
    return Model(stored.part, "", Note()), _named_within(stored, "")


def _named_within(stored: StoredWeights, prefix: str) -> Entries:
    inside = {name.removeprefix(prefix): entry for name, entry in stored.arrays().items() if name.startswith(prefix)}
    while inside and all(name.startswith(("module.", "_orig_mod.")) for name in inside):
        inside = {name.partition(".")[2]: entry for name, entry in inside.items()}
    return {_uncompiled(name): entry for name, entry in inside.items()}


def _uncompiled(name: str) -> str:
    return name.replace("._orig_mod.", ".")


def _files_at(base: str) -> dict[str, bytes]:
    from rlstash import foreign  # slow to import

    files = foreign.side_files(*locate_file(base))
    if not files:
        raise CheckpointNotFound(f"There is no config or tokenizer at {base!r}. Give a model's folder, or its config.")
    return files


def _lacks(checkpoint: Reader, note: Note, name: str, base: str | None) -> Exception:
    why = f" (at the save: {note.failure})" if note.failure else ""
    advice = (
        f"Nor has {base!r}." if base else "Give a folder that has it with --base, or export to a .safetensors file."
    )
    return UnsupportedState(f"{checkpoint.where} has no {name} for these weights{why}. {advice}")


def _parsed(name: str, text: bytes) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise ValueError(f"The model's {name} is not JSON: {error}.") from None
    if not isinstance(config, dict):
        raise ValueError(f"The model's {name} holds no settings by name.")
    return config


def _without_tied_head(weights: Entries, config: dict[str, Any]) -> Entries:
    """Any other tied weight is written under each of its names, which loads as well."""
    head = weights.get("lm_head.weight")
    others = {name: entry for name, entry in weights.items() if entry is not head}
    is_tied = head is not None and any(entry.blob == head.blob for entry in others.values())
    return others if is_tied and config.get("tie_word_embeddings") else weights


def _set_dtype(config: dict[str, Any], weights: Entries) -> None:
    """`from_pretrained` casts to the config's dtype, which is stale once a model has been cast."""
    elements: Counter[str] = Counter()
    for entry in weights.values():
        if entry.kind in _FLOATS:
            elements[entry.kind] += math.prod(entry.shape or ())
    if elements and "quantization_config" not in config:
        ((dtype, _),) = elements.most_common(1)
        config.setdefault("dtype", dtype)
        _replace_dtypes(config, dtype)


def _replace_dtypes(config: dict[str, Any], dtype: str) -> None:
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            config[key] = dtype
        elif isinstance(value, dict) and "model_type" in value:  # the config of one of its parts
            _replace_dtypes(value, dtype)


def _of_adapter(weights: Entries, note: Note, config: dict[str, Any], embeddings: list[str]) -> Entries:
    """Return the adapter's weights, and those of the base that may have changed with it."""
    if config.get("peft_type") not in pretrained.ADAPTER_TYPES:
        raise UnsupportedState(
            f"Only adapters of the types {quoted(pretrained.ADAPTER_TYPES)} are exported, not "
            f"{config.get('peft_type')!r}. Load it with rlstash.load_weights, and call save_pretrained."
        )
    adapters = pretrained.adapters_in(weights)
    adapter = note.adapter or (adapters[0] if len(adapters) == 1 else "default")
    if adapter not in adapters:
        raise StateMismatch(f"The weights are those of the adapters {quoted(adapters)}, and not of {adapter!r}.")
    changed = {*map(_uncompiled, note.also_trained), *embeddings}
    has_biases = config.get("bias", "none") != "none"
    found = {}
    for name, entry in weights.items():
        if new := pretrained.name_in_file(name, adapter):
            found[new] = entry
        elif pretrained.adapters_in([name]):
            continue
        elif name in changed or name.endswith(_EMBEDDINGS) or (has_biases and name.endswith(".bias")):
            found[pretrained.under_base(name)] = entry
    return found


def _check_base_is_unmerged(checkpoint: Reader, model: Model, exported: Entries) -> None:
    """Merging leaves the adapter's own weights as they were."""
    if any(".base_layer." in name for name in exported) and is_merged(StoredWeights.at(checkpoint, model.path)):
        raise UnsupportedState(
            f"The adapter of {checkpoint.where} is merged into weights that its folder needs too, so it would be "
            f"applied twice. {UNMERGE}"
        )
