"""The root of a restore. Dicts, namespaces and dataclasses stand in for each other there, and their keys must match."""

import dataclasses
from typing import Any

from rlstash.tree import adapters, paths
from rlstash.tree.adapter import Adapter
from rlstash.tree.general import DictSubclass
from rlstash.tree.nodes import MAPS, SCALARS, Encoded, MapNode, Node, ObjectHeader, ObjectNode, Structure, class_name
from rlstash.tree.plan import DEFAULT_MODE
from rlstash.tree.planner import describe
from rlstash.tree.registry import data_tag
from rlstash.tree.restore_planner import RestorePlanner
from rlstash.tree.targets import entries_of, live_adapter


def node_for(part: paths.Part, target: object) -> Encoded:
    """Return the node to restore. A group of names in a stored object may be one of its kind, as a submodule is."""
    adapter = live_adapter(target)
    if part.group is None or adapter is None:
        return part.node
    whole = part.structure.read(part.group.parent)
    while isinstance(whole, ObjectNode) and isinstance(state := part.structure.read(whole.state), ObjectNode):
        whole = state  # the names are those of the innermost object
    if not isinstance(whole, ObjectNode) or whole.header.kind != adapter.kind:
        return part.node
    extra = adapter.extra_of_part(paths.named_children(part.structure, whole.extra), part.group.prefix)
    if not extra:
        return part.node
    header = ObjectHeader(adapter.kind, class_name(type(target)))  # the part's own class was not stored
    return ObjectNode("object", header, part.node, MapNode.of(extra))


def plan_root(planner: RestorePlanner, encoded: Encoded, target: Any, path: str) -> Any:
    """Like `planner.visit`."""
    node = planner.structure.read(encoded)
    adapter = live_adapter(target)
    if data_tag(type(target)) in MAPS or (isinstance(adapter, DictSubclass) and isinstance(target, dict)):
        return _plan_by_name(planner, node, target, entries_of(target) or {}, path)
    if adapter is None:
        return planner.visit(node, target, path, DEFAULT_MODE)
    if adapter.is_ordinary and (isinstance(node, MapNode) or dataclasses.is_dataclass(target)):
        own, _ = planner.own_state(adapter, target, path)
        return _plan_by_name(planner, node, target, own, path)
    if isinstance(node, MapNode):
        return planner.dict_into_object(node, target, path, DEFAULT_MODE)
    _check_no_attribute_is_lost(planner, node, adapter, target, path)
    return planner.visit(node, target, path, DEFAULT_MODE)


def _stored_fields(structure: Structure, node: object) -> MapNode | None:
    """Return the entries of a node that stands in for a dict."""
    if isinstance(node, ObjectNode):
        kind = node.header.kind
        if kind != Adapter.kind and not adapters.for_kind(kind).fills_dict:
            return None
    content = structure.content(node)
    return content if isinstance(content, MapNode) else None


def _plan_by_name(planner: RestorePlanner, node: object, target: Any, own: dict[Any, Any], path: str) -> Any:
    fields = _stored_fields(planner.structure, node)
    if fields is None or not isinstance(node, Node):
        planner.plan.problem(path, f"stored {describe(node)}, but the target is a {type(target).__name__}")
        return target
    adapter = live_adapter(target)
    if planner.ownership.fresh.has_variables:  # the loop has chosen which of them to restore
        fields = MapNode.of(
            {key: each for key, each in paths.named_children(planner.structure, fields).items() if key in own}
        )
    if own or not path:  # an empty dict takes any part
        _compare_keys(planner, fields, own, adapter.skip if adapter else frozenset(), path)
    if adapter:
        return planner.dict_into_object(node, target, path, DEFAULT_MODE)
    planner.results[node] = target
    return planner.mapping(fields, target, path, DEFAULT_MODE, type(target))


def _compare_keys(planner: RestorePlanner, node: MapNode, own: dict[Any, Any], skip: frozenset[str], path: str) -> None:
    if SCALARS.issuperset(map(type, node.keys)):
        planner.plan.compare_keys(dict.fromkeys(key for key in node.keys if key not in skip), own, path)


def _check_no_attribute_is_lost(
    planner: RestorePlanner, node: object, adapter: Adapter, target: Any, path: str
) -> None:
    """An ordinary object that is the whole state may gain attributes, but lose none."""
    if path or not adapter.is_ordinary:
        return
    fields = _stored_fields(planner.structure, node)
    if fields is not None:
        own, _ = planner.own_state(adapter, target, path)
        lost = [key for key in own if key not in fields.keys and not hasattr(type(target), key)]
        planner.plan.compare_keys((), lost, path)
