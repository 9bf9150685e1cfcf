"""OpenSpiel's Python half. Nearly all of it is plain attributes, given pyspiel.py."""

import inspect
import sys
from typing import Any

from rlstash.tree.adapter import Adapter, set_attributes
from rlstash.tree.adapters import packages
from rlstash.tree.general import methods_of
from rlstash.tree.nodes import class_name

_FICTITIOUS_PLAY = "open_spiel.python.algorithms.fictitious_play"


class FictitiousPlay(Adapter):
    """Its policies are closures, each around one table. The tables are stored."""

    kind = "open_spiel.XFPSolver"

    def get(self, obj: Any) -> Any:
        state = super().get(obj)
        state["_policies"] = _tables_of(obj._policies)
        state["_best_responses"] = _tables_of(obj._best_responses)
        if obj._oracles is not None:
            state["_oracles"] = [_tables_of(oracles) for oracles in obj._oracles]
        return state

    def set(self, obj: Any, state: Any) -> None:
        module = sys.modules[_FICTITIOUS_PLAY]

        def policies(tables: list[Any], wrap: Any, default: Any = module._uniform_policy) -> list[Any]:
            return [default if table is None else wrap(table) for table in tables]

        obj._policies[:] = policies(state.pop("_policies"), module._callable_tabular_policy)  # others hold the list
        state["_best_responses"] = policies(state["_best_responses"], module._full_best_response_policy, None)
        if state["_oracles"] is not None:
            state["_oracles"] = [policies(tables, module._full_best_response_policy) for tables in state["_oracles"]]
        set_attributes(obj, state)


def _tables_of(policies: list[Any]) -> list[Any]:
    """The uniform policy has none."""
    closures = [inspect.getclosurevars(policy).nonlocals if policy else {} for policy in policies]
    return [next(iter(closure.values()), None) for closure in closures]


class TorchAgent(Adapter):
    """It keeps the outputs of its last forward pass, whose graph nothing needs."""

    rebinds = True


def adapter_for(cls: type) -> Adapter | None:
    names = list(map(class_name, cls.__mro__))
    if f"{_FICTITIOUS_PLAY}:XFPSolver" in names:
        return FictitiousPlay()
    is_agent = "open_spiel.python.rl_agent:AbstractAgent" in names and not methods_of(cls)
    if is_agent and any(name.startswith("open_spiel.python.pytorch.") for name in names):
        return TorchAgent() if "torch" not in packages(cls) else None  # some are modules
    return None
