"""OpenSpiel's native half: games, their states, and the solvers and bots that are written in C++."""

from collections.abc import Iterator
from typing import Any

import pyspiel

from rlstash.errors import InexactWarning, UnsupportedState, warn
from rlstash.tree.adapter import Adapter, Saved, attributes, set_attributes
from rlstash.tree.general import Code, Refuse, Value
from rlstash.tree.packed import pack, unpack

_DESCRIPTIONS = ("GameInfo", "IIGObservationType", "UniformPolicy")
_INTERFACES = ("Bot", "Evaluator")
_PICKLED_ATTRIBUTES = "__dict__="  # how the text of a state that is written in Python ends
_NO_ATTRIBUTES = _PICKLED_ATTRIBUTES + "fS4="  # an empty dict


def _is_native(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "pyspiel"


class Game(Adapter):
    """The rules, which the script supplies. One that is written in Python may have attributes too."""

    kind = "pyspiel.Game"
    holds_weights = False
    suggests_skip = False

    def info(self, obj: Any) -> Any:
        return str(obj)

    def get(self, obj: Any) -> Any:
        if _is_native(type(obj)) and obj.get_type().chance_mode == pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC:
            raise UnsupportedState(
                f"the game {obj} draws from a generator of its own, which cannot be put back. Keep it and its env out "
                "of the state: make them anew in each step, and give the game the parameter {'rng_seed': step}"
            )
        return super().get(obj)

    def check(self, obj: Any, saved: Saved) -> Iterator[str]:
        if saved.info != str(obj):
            yield f"stored the game {saved.info}, but the target has {obj}"

    def new(self, cls: Any, info: Any) -> Any:
        return pyspiel.load_game(info)


class State(Adapter):
    """A position. The target's own plays on to it, if it lies on the way. Otherwise a new one takes its place."""

    kind = "pyspiel.State"
    rebuilds = True
    has_successor = True
    opaque = True
    holds_weights = False

    def get(self, obj: Any) -> Any:
        own = attributes(obj, self.skip)
        return {"game": obj.get_game(), "history": obj.history(), "text": _text_of(obj), "attributes": own}

    def new(self, cls: Any, info: Any) -> Any:
        return object()  # only a game can make one

    def set(self, obj: Any, state: Any) -> Any:
        game = state["game"]
        game_before = None if _is_native(type(game)) else pack(game)  # it may have a generator that its states use
        if not _play_on(obj, game, state["history"]) or _text_of(obj) != state["text"]:
            obj = _from_text(game, state["text"])
        set_attributes(obj, state["attributes"])
        if game_before is not None:
            unpack(game_before, game)
        if obj.history() != state["history"]:
            warn(f"A state of {game} comes back without its history. Save between episodes.", InexactWarning)
        return obj


def _text_of(state: Any) -> str:
    if _is_native(type(state)):
        return str(state.serialize())
    moves = ",".join(f"{move.player}:{move.action}" for move in state.full_history())
    return f"history={moves}\nmove_number={state.move_number()}\n{_PICKLED_ATTRIBUTES}"


def _from_text(game: Any, text: str) -> Any:
    """OpenSpiel unpickles a Python state's attributes, so it never gets those from a file."""
    if _is_native(type(game)) and _PICKLED_ATTRIBUTES not in text:
        return game.deserialize_state(text)
    history, move_number, _ = text.split("\n")
    if _PICKLED_ATTRIBUTES in history + move_number:
        raise UnsupportedState("this is no state of a game")
    return game.deserialize_state(f"{history}\n{move_number}\n{_NO_ATTRIBUTES}")


def _play_on(state: Any, game: Any, history: list[int]) -> bool:
    """Return whether the state could make the moves that it lacks."""
    if not isinstance(state, pyspiel.State) or state.get_game() is not game:
        return False
    done = len(state.history())
    if state.history() != history[:done]:
        return False
    while done < len(history):
        if state.is_simultaneous_node():
            state.apply_actions(history[done : done + game.num_players()])
        elif not state.is_mean_field_node() and history[done] in state.legal_actions():
            state.apply_action(history[done])
        else:
            return False
        done = len(state.history())
    return True


class Constant(Adapter):
    """A member of one of its C++ enums."""

    kind = "pyspiel.Constant"
    rebuilds = True
    immutable = True
    holds_weights = False

    def get(self, obj: Any) -> Any:
        return int(obj)

    def new(self, cls: Any, info: Any) -> Any:
        return cls(0)

    def set(self, obj: Any, state: Any) -> Any:
        return type(obj)(state)


def _game_type(text: str, _: Any) -> Any:
    game_type = pyspiel.GameType.__new__(pyspiel.GameType)
    game_type.__setstate__(text)
    return game_type


class Implementation(Adapter):
    """A Python class whose native base is a mere interface. That still needs its constructor."""

    when_registered = "never"


class Native(Refuse):
    suggests_skip = False

    def __init__(self, cls: type) -> None:
        why = f"a {cls.__name__} is written in C++, and cannot be refilled. Use one from open_spiel.python.algorithms"
        if hasattr(cls, "__setstate__"):
            why += (
                f", or have a resume replace it: rlstash.register(pyspiel.{cls.__name__}, get=pickle.dumps, "
                "set=lambda _, data: pickle.loads(data))"
            )
        super().__init__(why)


def adapter_for(cls: type) -> Adapter | None:
    if issubclass(cls, pyspiel.Game):
        return Game()
    if issubclass(cls, pyspiel.State):
        return State()
    if issubclass(cls, pyspiel.GameType):  # every TabularPolicy holds one, and a resume may have to make the policy
        return Value("pyspiel.GameType", pyspiel.GameType.__getstate__, _game_type)
    native = next(filter(_is_native, cls.__mro__)).__name__
    if native in _DESCRIPTIONS:
        return Code()
    if hasattr(cls, "__members__"):
        return Constant()
    if native in _INTERFACES and not _is_native(cls):
        return Implementation()
    return Native(cls) if native.endswith(("Solver", "Bot", "Evaluator")) else None
