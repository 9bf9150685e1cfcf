"""What a checkpoint of a Stable-Baselines3 training holds. Its keys are stored, so they are part of the format."""

from collections.abc import Iterable, Set
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from stable_baselines3.common.vec_env import VecNormalize

from rlstash.errors import InexactWarning, warn
from rlstash.sb3 import recipe, schedules
from rlstash.sb3.ars import is_ars
from rlstash.sb3.settings import Settings, Values, decode
from rlstash.sb3.survey import Place, Survey, mark_of_schedule
from rlstash.text import quoted
from rlstash.tree.adapter import set_attributes
from rlstash.tree.adapters.stable_baselines3 import WithNote
from rlstash.tree.registry import adapter_for, register

_SCALARS = (int, float, str, np.generic)
_FILLING = ("pos", "full", "generator_ready")  # of a rollout buffer
# Of the model's attributes: what `learn` itself sets up.
_PROGRESS = frozenset(
    {"_last_obs", "_last_original_obs", "_last_episode_starts", "ep_info_buffer", "ep_success_buffer"}
    | {"num_timesteps", "_total_timesteps", "_episode_num", "_current_progress_remaining"}
)
# Of the model's attributes: stored under another name, views of the policy's tensors, or empty between rollouts.
_ELSEWHERE = ("env", "_vec_normalize_env", "replay_buffer", "rollout_buffer", "_num_timesteps_at_start")
_NORMALIZER_ATTRIBUTES = ("obs_rms", "norm_obs", "clip_obs", "epsilon")


class Callbacks(WithNote):
    """The other callbacks, by name. It is no dict, so that a resume can skip those that the script has dropped.

    Its note is `Settings.encoded`.
    """

    __module__ = "rlstash.sb3.resume"  # stored states name the class so


class TrainingState:
    """Builds the state of a model in training, and puts a resumed one back. It is made before any resume or training.

    Args:
        model: the algorithm.
        root: the one callback that `learn` calls, which is usually a list of others.
        resume: the `Resume` among them, which is no part of the state.
        trained: the paths of the values that this process's earlier calls of `learn` changed.
    """

    def __init__(self, model: Any, root: BaseCallback, resume: BaseCallback, trained: Set[str]) -> None:
        self._model = model
        self._root = root
        self._resume = resume
        self.settings = Settings(self._survey, trained)
        self._schedule_places = _schedule_places(self.settings.script)

    def build(self, notes: dict[str, Any], skip_callbacks: list[str] | None = None) -> dict[str, Any]:
        """Return the tree to save, with `notes` in its part `learn`."""
        model = self._model
        callbacks = self.other_callbacks()
        holder = _as_attributes(callbacks, skip_callbacks)
        holder.note = self.settings.encoded
        own = _own_attributes(model)
        return {
            "policy": model.policy,
            "recipe": recipe.describe(model),
            "normalizer": _normalizer(model.env),
            "model": own,
            "replay_buffer": getattr(model, "replay_buffer", None),
            "env": model.env,
            "callbacks": holder,
            "learn": {
                "callbacks": list(callbacks),
                "settings": [],  # older checkpoints list here the scalars that training left alone
                "schedules": self._schedules(own),
                "rollout_buffer": _rollout_settings(model),
                **notes,
            },
        }

    def target(self, stored_notes: dict[str, Any], skip_callbacks: list[str]) -> dict[str, Any]:
        """Return the tree to resume into. The resume passes over the stored or live `skip_callbacks`."""
        target = self.build({}, skip_callbacks)
        target["callbacks"].note = None
        target["learn"] = {}
        if "schedules" in stored_notes:
            _match_schedules(target["model"], stored_notes["schedules"])
        return target

    def put_back(self, resumed: dict[str, Any], where: str) -> None:
        """Give the model its resumed attributes, and then whatever the script has changed since the save."""
        notes = resumed["learn"]
        set_attributes(self._model, resumed["model"])
        if "rollout_buffer" in vars(self._model):
            set_attributes(self._model.rollout_buffer, notes.get("rollout_buffer", {}))
        first_values = resumed["callbacks"].note
        if first_values is None:
            self._put_back_listed(notes["settings"])
            return
        old = decode(first_values)
        lost = self._put_back_schedules(notes["schedules"], old)
        if lost:
            warn(
                f"Before {where}, training put a function in {quoted(lost)}. A function cannot be stored, so the "
                f"script's value counts. Use SB3's {schedules.STORABLE}, or have the callback set the "
                "function at each rollout.",
                InexactWarning,
            )
        other_callbacks = set(notes["callbacks"]) != set(self.other_callbacks())
        self.settings.merge(old, where, is_later_call=bool(notes["calls"]), other_callbacks=other_callbacks)
        self._schedule_places = _schedule_places(self._survey())

    def other_callbacks(self) -> dict[str, BaseCallback]:
        """Return the callbacks that have state, by class name. A second one of a class gets a prime."""
        return _by_name(each for each in flatten(self._root) if each is not self._resume)

    def _survey(self) -> Values:
        model = self._model
        survey = Survey(model, self._resume, self._root if isinstance(self._root, CallbackList) else None)
        survey.add(Place("env"), model.env)  # first, so that what others share with it has the env's path
        survey.add(Place("policy"), model.policy)
        survey.add(Place("replay_buffer"), getattr(model, "replay_buffer", None))
        own = {name: value for name, value in _own_attributes(model).items() if name not in _PROGRESS}
        if is_ars(model):
            del own["weights"]  # the policy's parameters, as one vector
        survey.add_attributes("model", model, own)
        survey.add_attributes("rollout_buffer", getattr(model, "rollout_buffer", None), _rollout_settings(model))
        for name, callback in self.other_callbacks().items():
            survey.add(Place(f"callbacks/{name}"), callback)
        return survey.found

    def _schedules(self, own: dict[str, Any]) -> dict[str, schedules.Description]:
        """Describe the model's schedules, and those at the places where the script put one."""
        values = {f"model/{name}": value for name, value in own.items() if type(value) in schedules.TYPES}
        values["model/learning_rate"] = own.get("learning_rate")  # a number may take a schedule's place
        values |= {place.path: place.get() for place in self._schedule_places}
        described = {path: schedules.describe(value) for path, value in values.items()}
        return {path: description for path, description in described.items() if description}

    def _put_back_schedules(self, stored: dict[str, schedules.Description], old: dict[str, str]) -> list[str]:
        """Return the paths of those that training changed and that cannot be made. `old` has the first values."""
        live = self._survey()
        lost = []
        for path, description in stored.items():
            if path not in live or live[path].place.holder is None:
                continue
            place = live[path].place
            if schedules.describe(place.get()) == description:
                continue
            schedule = schedules.rebuild(description)
            if schedule is not None:
                place.put(schedule)
            elif mark_of_schedule(description) != old.get(path):
                lost.append(path)
        return lost

    def _put_back_listed(self, paths: list[str]) -> None:
        """An older checkpoint has no first values, but lists the scalars for which the script's values count."""
        script = {_older_path(path): found for path, found in self.settings.script.items()}
        for path in paths:
            if found := script.get(_older_path(path)):
                found.place.put(found.value)


def _match_schedules(own: dict[str, Any], stored: dict[str, schedules.Description]) -> None:
    """Shape the model's attributes like the stored ones. A restore keeps the target's code, whatever was stored."""
    for name, value in own.items():
        description = stored.get(f"model/{name}")
        if description is None:
            if type(value) in schedules.TYPES and schedules.describe(value):
                own[name] = None
        elif (schedule := schedules.rebuild(description)) is not None:
            own[name] = schedule


def _older_path(path: str) -> str:
    """Older checkpoints number the callbacks inside another, even where there is only one."""
    return path.replace("/callbacks/", "/").replace("/0/", "/")


def _schedule_places(values: Values) -> list[Place]:
    found = values.values()
    return [each.place for each in found if type(each.value) in schedules.OWN_TYPES and each.place.holder is not None]


def _by_name(callbacks: Iterable[BaseCallback]) -> dict[str, BaseCallback]:
    found = {}
    for callback in callbacks:
        if isinstance(callback, ProgressBarCallback):
            continue
        name = type(callback).__name__
        while name in found:
            name += "'"
        found[name] = callback
    return found


def _rollout_settings(model: Any) -> dict[str, Any]:
    """Return the rollout buffer's numbers, such as its own gamma. Each rollout makes its arrays anew."""
    buffer = getattr(model, "rollout_buffer", None)
    values = {} if buffer is None else vars(buffer)
    return {name: value for name, value in values.items() if isinstance(value, _SCALARS) and name not in _FILLING}


def flatten(callback: BaseCallback) -> list[BaseCallback]:
    """Return the callbacks in a list of them, however deeply nested, or the one that is given."""
    if isinstance(callback, CallbackList):
        return [member for each in callback.callbacks for member in flatten(each)]
    return [callback]


def _as_attributes(callbacks: dict[str, BaseCallback], skip: list[str] | None) -> Callbacks:
    cls: type = Callbacks
    if skip:  # a registration lasts, so it gets a class of its own with the same name
        cls = register(type(Callbacks.__name__, (WithNote,), {"__module__": Callbacks.__module__}), skip=skip)
    holder: Callbacks = cls()
    set_attributes(holder, callbacks)
    return holder


def _own_attributes(model: Any) -> dict[str, Any]:
    policy_parts = {id(module) for module in model.policy.modules()}
    return {
        name: value
        for name, value in adapter_for(type(model)).get(model).items()
        if name not in _ELSEWHERE and id(value) not in policy_parts and "batch_norm_stats" not in name
    }


def _normalizer(env: Any) -> dict[str, Any] | None:
    """Return what `load_policy` needs of the wrapper that normalises observations, if there is one."""
    while env is not None:
        if isinstance(env, VecNormalize) and env.norm_obs:
            return {name: getattr(env, name) for name in _NORMALIZER_ATTRIBUTES}
        env = vars(env).get("venv")
    return None
