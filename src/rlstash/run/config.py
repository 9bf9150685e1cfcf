"""A run's config: the settings that each checkpoint stores beside the state."""

import dataclasses
import reprlib
from argparse import Namespace
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlstash import tree
from rlstash.compare import differences
from rlstash.errors import UnsupportedState, warn
from rlstash.readers import Reader
from rlstash.tree.memory import fill_from, to_bytes


def capture_config(config: Any) -> tree.Snapshot:
    """Return `config` as a snapshot of a dict, which later changes to it do not reach."""
    if isinstance(config, Namespace | SimpleNamespace):
        config = vars(config)
    if not isinstance(config, Mapping) and not _is_dataclass_instance(config):
        raise TypeError(f"config must be a mapping, a Namespace or a dataclass, not {type(config).__name__}.")
    try:
        snapshot = tree.capture(_plain(config))
    except UnsupportedState as error:
        raise UnsupportedState(f"In the config, {error}") from None
    except RecursionError:
        raise UnsupportedState(
            "The config contains itself. Give plain settings, and keep the rest in the state."
        ) from None
    copies = []
    for blob in snapshot.blobs:
        copies.append(tree.Blob(f"(config)/{blob.path}", np.frombuffer(to_bytes(blob.data), np.uint8)))
    return tree.Snapshot(snapshot.structure, copies)


def with_entries(config: tree.Snapshot, entries: dict[str, Any]) -> tree.Snapshot:
    return capture_config(_loaded(config) | entries)


def _loaded(config: tree.Snapshot) -> Any:
    return tree.load(config.structure, fill_from([blob.data for blob in config.blobs]))


def config_changes(checkpoint: Reader, config: tree.Snapshot) -> list[str]:
    stored = checkpoint.config()
    given = _loaded(config)
    return [
        f"{path!r} was {reprlib.repr(old)}, is {reprlib.repr(new)}" for path, old, new in differences(stored, given)
    ]


def warn_of_config_changes(checkpoint: Reader, config: tree.Snapshot) -> None:
    if changes := config_changes(checkpoint, config):
        warn(
            f"The config differs from that of {checkpoint.where}: {'; '.join(changes)}. Restored values override the "
            "new config: a learning rate in the optimizer, say, keeps its stored value unless you set it after "
            "resuming."
        )


def _is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _plain(value: Any) -> Any:
    """Turn the containers of configuration libraries into dicts and lists."""
    if _is_dataclass_instance(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if type(value).__module__.startswith("gym"):  # some spaces are mappings or sequences
        return value
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple | range | bytearray):
        return [_plain(item) for item in value]
    return value
