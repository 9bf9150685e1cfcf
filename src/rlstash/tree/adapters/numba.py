"""Numba, whose compiled functions are code."""

from rlstash.tree.adapter import Adapter
from rlstash.tree.general import Code
from rlstash.tree.nodes import class_name


def adapter_for(cls: type) -> Adapter | None:
    return Code() if "numba.core.dispatcher:Dispatcher" in map(class_name, cls.__mro__) else None
