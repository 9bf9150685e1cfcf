"""Checkpoints as files: chunks in packs, manifests, epochs and collection. It knows bytes, not objects."""

from rlstash.store.blobs import reader
from rlstash.store.format import Contents, Pack, decode, encode
from rlstash.store.marks import kind_at, kind_of, mark
from rlstash.store.packing import write_blobs
from rlstash.store.reading import Fill

__all__ = ["Contents", "Fill", "Pack", "decode", "encode", "kind_at", "kind_of", "mark", "reader", "write_blobs"]
