"""The JSON and YAML files in which tools keep their settings. Trouble with one never keeps the weights from anyone."""

from collections.abc import Callable
from typing import Any

from rlstash.errors import CorruptCheckpoint, DamageWarning, StorageError, UnsupportedFormat, import_extra, warn
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import check_depth, reading
from rlstash.foreign.result import fields

_MAX_YAML = 1 << 20  # bytes; its parser is slow


def json_settings(folder: InputFolder, path: str) -> dict[str, Any]:
    return _settings(folder, path, InputFile.json)


def yaml_settings(folder: InputFolder, path: str) -> dict[str, Any]:
    return _settings(folder, path, _parse_yaml)


def _settings(folder: InputFolder, path: str, parse: Callable[[InputFile], Any]) -> dict[str, Any]:
    try:
        file = folder.find(path)
        return fields(parse(file)) if file else {}
    except CorruptCheckpoint as error:
        warn(f"Only the weights are read: {error}", DamageWarning)
    except (ImportError, StorageError, UnsupportedFormat) as error:
        warn(f"The settings in {folder.where}/{path} are left out. {error}")
    return {}


def _parse_yaml(file: InputFile) -> Any:
    yaml = import_extra("yaml", "yaml")

    def untagged(loader: Any, _tag: str, node: Any) -> Any:
        """A tag such as `!!python/tuple` names code. Keep only the data."""
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node, deep=True)
        return loader.construct_scalar(node)

    with reading(file.where):
        loader = yaml.SafeLoader(file.read(_MAX_YAML).decode())
        loader.yaml_multi_constructors = {"": untagged}
        try:
            root = loader.get_single_node()
            if root is None:
                return {}
            _charge(file, root, depth=0)
            return loader.construct_document(root)
        except yaml.YAMLError as error:
            raise UnsupportedFormat(f"Its YAML cannot be read: {error}") from None


def _charge(file: InputFile, node: Any, depth: int) -> None:
    """Count a node each time that an alias leads to it."""
    check_depth(depth)
    file.budget.count(1)
    if isinstance(node.value, list):
        for item in node.value:
            for child in item if isinstance(item, tuple) else (item,):
                _charge(file, child, depth + 1)
