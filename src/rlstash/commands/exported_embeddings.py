"""The embeddings that go with an exported adapter, since its base no longer has them as they are."""

import re
from typing import Any

import numpy as np

from rlstash import sources
from rlstash.errors import about
from rlstash.readers import Reader
from rlstash.storage import locate_file
from rlstash.tree import pretrained
from rlstash.weights.pretrained import Model
from rlstash.weights.stored import Entries, StoredWeights

_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings|lm_head|embed_out)\.(weight|bias)")


def if_changed(
    checkpoint: Reader, model: Model, weights: Entries, base: str | None, config: dict[str, Any]
) -> list[str]:
    """Return the names of the embeddings and the head, if they are seen to differ. `config` is that of `base`."""
    names = [name for name in weights if _EMBEDDING.fullmatch(pretrained.name_without_peft(name))]
    rows = {shape[0] for name in names if (shape := weights[name].shape)}
    sizes = [*_vocabulary_sizes(checkpoint, model), config.get(pretrained.VOCABULARY)]
    is_resized = any(type(size) is int and size not in rows for size in sizes)
    if is_resized or (base and _differ(checkpoint, {name: weights[name] for name in names}, base)):
        return names
    return []


def _vocabulary_sizes(checkpoint: Reader, model: Model) -> list[Any]:
    """`resize_token_embeddings` updates only the outer model's, so the one inside mostly has the size of old."""
    encoded = checkpoint.encoded()
    if encoded is None:
        return []
    with about(checkpoint.where):
        sizes = pretrained.attributes_of_module(*encoded, model.path, pretrained.VOCABULARY)
    return [size for name, size in sizes.items() if name.startswith(model.prefix)]


def _differ(checkpoint: Reader, embeddings: Entries, base: str) -> bool:
    from rlstash import foreign  # slow to import

    if not foreign.has_weights(*locate_file(base)):
        return False
    original = StoredWeights.at(sources.reader(base), None)
    for name, entry in embeddings.items():
        if old := original.entries.get(pretrained.name_without_peft(name)):
            values = checkpoint.load(entry.path)
            if not np.array_equal(values, original.reader.load(old.path).astype(values.dtype)):
                return True
    return False
