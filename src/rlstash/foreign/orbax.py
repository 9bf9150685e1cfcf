"""Orbax's folders: a pytree, or a step whose subfolders are its items."""

from functools import cache
from typing import Any

from rlstash.errors import CorruptCheckpoint, DamageWarning, UnsupportedFormat, warn
from rlstash.foreign import arrays, numbered
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import reading
from rlstash.foreign.nesting import Path, nested
from rlstash.foreign.result import FileReader, Foreign, described, fields, numbers
from rlstash.foreign.signatures import sniff
from rlstash.foreign.values import owned
from rlstash.foreign.zarr_arrays import MANIFEST, ZarrArrays

_TREE = numbered.ORBAX_TREE
_STEP = numbered.ORBAX_STEP
_AGGREGATE = "checkpoint"  # older releases keep the tree here, as msgpack, with its small values in it
_STRINGS = "_strings.json"
_COMMITTED = "commit_success.txt"
_JSON_ITEMS = ("metadata", "metrics", "data.json")  # the file in an item that is JSON
_UNNAMED_ITEMS = ("default", "pytree")  # what Orbax calls an item that was given no name
_PLACEHOLDER = "PLACEHOLDER://"
_SEQUENCE_KEY = 1
_EMPTY: dict[str, type] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple, "NamedTuple": tuple}
_MSGPACK_CONTAINERS = bytes([*range(0x81, 0xA0), *range(0xC7, 0xCA), *range(0xD4, 0xD9), *range(0xDC, 0xE0)])


def is_checkpoint(folder: InputFolder) -> bool:
    """Say whether the folder is one, whole or not."""
    return _is_tree(folder) or _is_step(folder)


def _is_tree(folder: InputFolder) -> bool:
    if any(name in folder for name in (_TREE, MANIFEST, "_sharding", "ocdbt.process_0/")):
        return True
    if _AGGREGATE not in folder or _other_files(folder):
        return False
    first = folder.file(_AGGREGATE).head(1)  # TensorFlow's file of this name is text
    return bool(first) and first in _MSGPACK_CONTAINERS


def _is_one_array(folder: InputFolder) -> bool:
    """Older releases write nothing about the tree of an `ArraySave`."""
    names = set(folder.names) - {"_sharding", _COMMITTED}
    if names == {f"{_AGGREGATE}/"}:
        return ".zarray" in folder.folder(_AGGREGATE)
    return names == {MANIFEST, "d/"}


def _is_step(folder: InputFolder) -> bool:
    if _STEP in folder:
        return not any("checkpoint.msgpack" in item for item in folder.subfolders())  # that is Dopamine's buffer
    # Older releases leave no mark on a step.
    may_be_one = "default/" in folder or numbered.step_in(folder.name) is not None
    if not may_be_one or _other_files(folder) or numbered.series(folder):
        return False
    return any(_is_tree(item) and _STEP not in item for item in folder.subfolders())


def _other_files(folder: InputFolder) -> list[str]:
    return [name for name in numbered.candidates(folder) if not name.endswith("/") and name != _STEP]


def is_unfinished(folder: InputFolder) -> bool:
    """On disk a save has a temporary name until it is whole. In a bucket it is marked then."""
    if numbered.ORBAX_UNFINISHED in folder.name:
        return True
    if "://" not in folder.where or _STEP not in folder or _COMMITTED in folder:
        return False
    return not _json(folder, _STEP).get("commit_timestamp_nsecs")


def read_folder(folder: InputFolder, read_file: FileReader) -> Foreign:
    if is_unfinished(folder):
        raise CorruptCheckpoint(f"{folder.where} is a save that Orbax has not finished. Wait, or open an earlier one.")
    notes = _json(folder, _STEP)
    metrics = numbers(notes.get("metrics"))
    if _is_tree(folder):
        data = _read_tree(folder)
    else:
        data = _read_items(folder, read_file)
        if "metrics/" in folder and "metrics" in folder.folder("metrics"):  # the manager's own item
            metrics |= numbers(data.pop("metrics"))
        if len(data) == 1 and next(iter(data)) in _UNNAMED_ITEMS:
            (data,) = data.values()
    result = described("orbax", folder.where, data, weights=_brax_policy(data))
    result.config = _settings_of_run(folder) | fields(notes.get("custom_metadata")) | _settings(folder) | result.config
    result.metrics |= metrics
    return result


def _read_items(folder: InputFolder, read_file: FileReader) -> dict[str, Any]:
    handlers = _json(folder, _STEP).get("item_handlers")
    if isinstance(handlers, str):  # of a pytree that was saved alone
        raise folder.incomplete(_TREE)
    for name in fields(handlers):
        if f"{name}/" not in folder:
            raise folder.incomplete(f"{name}/")
    if not folder.subfolders():
        raise folder.incomplete("default/")
    return {item.name: _read_item(item, read_file) for item in folder.subfolders()}


def _read_item(folder: InputFolder, read_file: FileReader) -> Any:
    if _is_tree(folder) or _is_one_array(folder):
        return _read_tree(folder)
    names = [name for name in folder.names if name not in (_STEP, _COMMITTED)]
    if not names or any(".zarray" in each or "zarr.json" in each for each in folder.subfolders()):
        raise folder.incomplete(_TREE)
    if len(names) == 1 and names[0] in _JSON_ITEMS:
        return folder.file(names[0]).json()
    # A handler of the user's own, or one that is made of others.
    data = {item.name: _read_item(item, read_file) for item in folder.subfolders()}
    for name in names:
        if name.endswith("/"):
            continue
        file = folder.file(name)
        try:
            data[name] = file.json() if sniff(file) == "json" else read_file(file).data
        except UnsupportedFormat as error:
            warn(f"A file of this Orbax checkpoint is left out: {error}")
    return data


def _read_tree(folder: InputFolder) -> Any:
    with reading(folder.where):
        if _TREE not in folder and _AGGREGATE in folder:
            leaves = _Leaves(folder, has_every_chunk=False)
            return leaves.filled(leaves.aggregate(), [])
        if _TREE not in folder and _is_one_array(folder):
            return {_AGGREGATE: ZarrArrays(folder, has_every_chunk=False).array(_AGGREGATE)}
        file = folder.file(_TREE)
        metadata = file.json()
        leaves = _Leaves(folder, has_every_chunk=bool(metadata.get("store_array_data_equal_to_fill_value")))
        entries = []
        for entry in metadata["tree_metadata"].values():
            keys = entry["key_metadata"]
            path = [int(key["key"]) if key["key_type"] == _SEQUENCE_KEY else str(key["key"]) for key in keys]
            entries.append((path, leaves.value(path, entry["value_metadata"])))
        return nested(entries, file.budget)


class _Leaves:
    """Finds each value of a pytree where Orbax put it: in an array, among the strings, or in the aggregate."""

    def __init__(self, folder: InputFolder, has_every_chunk: bool) -> None:
        self.folder = folder
        self.strings = _json(folder, _STRINGS)
        self.arrays = cache(lambda: ZarrArrays(folder, has_every_chunk))
        self.aggregate = cache(self._read_aggregate)

    def _read_aggregate(self) -> Any:
        file = self.folder.file(_AGGREGATE)
        with reading(file.where):
            return arrays.read_msgpack(file)

    def value(self, path: Path, description: dict[str, Any]) -> Any:
        kind = description["value_type"]
        if description.get("skip_deserialize"):
            # Some releases give the type "None" to whatever is in the aggregate.
            if kind in _EMPTY and (kind != "None" or _AGGREGATE not in self.folder):
                return _EMPTY[kind]()
            return self.filled(_child_at(self.aggregate(), path), path)
        name = _name_of(path)
        if kind == "string":
            if name in self.strings:
                return self.strings[name]
            if _STRINGS not in self.folder:
                raise self.folder.incomplete(_STRINGS)
            return _child_at(self.strings, name.split("/"))  # older releases took the name for a JSON pointer
        array = self.arrays().array(name)
        return owned(array).item() if kind == "scalar" and array.shape == () else array

    def filled(self, value: Any, path: Path) -> Any:
        """Return a part of the aggregate, with what is stored beside it in the place of each placeholder."""
        match value:
            case str() if value.startswith(_PLACEHOLDER):
                name = value.removeprefix(_PLACEHOLDER)
                return self.strings[name] if name in self.strings else self.arrays().array(name)
            case {"driver": "zarr", "kvstore": _}:  # the first releases' placeholder, whose own path is not used
                return self.arrays().array(_name_of(path))
            case dict():
                return {key: self.filled(item, [*path, key]) for key, item in value.items()}
            case list():
                return [self.filled(item, [*path, index]) for index, item in enumerate(value)]
        return value


def _name_of(path: Path) -> str:
    return ".".join(map(str, path))


def _child_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[int(key)] if isinstance(tree, list) else {str(name): tree[name] for name in tree}[str(key)]
    return tree


def _brax_policy(data: Any) -> str | None:
    """Brax saves its normaliser, then its policy, and then perhaps its value function."""
    match data:
        case [{"summed_variance": _}, {"policy": _, "value": _}]:
            return "1/policy"
        case [{"summed_variance": _}, dict(), *_]:
            return "1"
    return None


def _json(folder: InputFolder, name: str) -> dict[str, Any]:
    return fields(folder.file(name).json()) if name in folder else {}


def _settings(folder: InputFolder) -> dict[str, Any]:
    """Return what Brax's `ppo_network_config.json`, MuJoCo Playground's `config.json` and the like hold."""
    settings: dict[str, Any] = {}
    for name in folder.names:
        if name.endswith("config.json"):
            settings |= _optional_json(folder, name)
    return settings


def _settings_of_run(step: InputFolder) -> dict[str, Any]:
    """Return the settings that lie beside a step, and those that its manager was given."""
    root = step.parent() if step.name[-1:].isdigit() else None
    if root is None:
        return {}
    beside = {} if numbered.step_in(step.name) is None else _settings(root)
    if "metadata/" not in root:
        return beside
    folder = root.folder("metadata")
    given = fields(_optional_json(folder, "_ROOT_METADATA").get("custom_metadata"))
    return beside | _optional_json(folder, "metadata") | given


def _optional_json(folder: InputFolder, name: str) -> dict[str, Any]:
    try:
        return _json(folder, name)
    except CorruptCheckpoint as error:
        warn(f"Its settings are left out: {error}", DamageWarning)
        return {}
