"""`Resumable`, and the methods through which an AsyncVectorEnv's adapter reaches into a worker."""

import copy
from typing import Any

import gymnasium

from rlstash import tree
from rlstash.errors import UnsupportedState
from rlstash.gym.episode_log import EpisodeLog
from rlstash.gym.pool_log import PoolLog
from rlstash.gym.serialized import deserialize, serialize
from rlstash.tree import registry
from rlstash.tree.adapters import is_a
from rlstash.tree.adapters.envpool import POOL_LOG, is_pool
from rlstash.tree.adapters.gymnasium import EPISODE_LOG, callers, comes_from, layers
from rlstash.tree.packed import in_passing


class Resumable(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):  # type: ignore[misc]
    """Lets a checkpoint hold an environment that lives in a worker process or has a native simulator.

    Put it anywhere among the wrappers, before the first `reset`. It changes nothing that the environment does.
    `method` says how the simulator gets back to where it was:

    - "auto": from its attributes if they can all be saved, and otherwise as "replay".
    - "replay": a restore plays the episode's actions again, and checks the outcome against a stored digest.
    - "fresh": it does not. The first step after a restore repeats the last observation with no reward and
      `truncated=True`, so the loop starts a new episode. For robots, networked games and BipedalWalker.

    It takes a whole envpool too, and returns that very object. There a replay plays all the steps of the run again.

    Example:
        env = rlstash.gym.Resumable(gym.make("LunarLander-v3"))
    """

    def __new__(cls, env: Any = None, *, method: str = "auto") -> Any:
        if method not in ("auto", "replay", "fresh"):
            raise ValueError(f'method must be "auto", "replay" or "fresh", not {method!r}')
        innermost: Any = getattr(env, "unwrapped", env)
        if is_pool(type(innermost)):
            if POOL_LOG not in vars(innermost):
                PoolLog(innermost, method)  # the pool holds it
            return env
        if method == "auto" and comes_from(type(env), "pettingzoo."):
            return env  # it is saved through its attributes
        return super().__new__(cls)

    def __init__(self, env: Any, *, method: str = "auto") -> None:
        if not isinstance(env, gymnasium.Env) or is_a(type(env.unwrapped), "gymnasium", "VectorEnv"):
            advice = "For a vector environment, wrap each environment in the function that makes it"
            if is_a(type(env), "dm_env", "Environment"):
                advice = "dm_control's suite needs no wrapper. Give it others as shimmy.DmControlCompatibilityV0(env)"
            raise TypeError(f"Resumable takes a single gymnasium.Env, not a {type(env).__name__}. {advice}")
        gymnasium.utils.RecordConstructorArgs.__init__(self, method=method)
        gymnasium.Wrapper.__init__(self, env)
        self._rlstash_rng = tree.plain(tree.global_rng())
        self._attach()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._attach()  # a copy of an EzPickle environment is a new one

    def _attach(self) -> None:
        method = self._saved_kwargs["method"]
        log = vars(self.unwrapped).get(EPISODE_LOG)
        if log is None or method not in ("auto", log.method):
            running = any(vars(layer).get("_has_reset") for layer in layers(self))
            EpisodeLog(self.unwrapped, method, running)  # the environment holds it

    # For worker processes. The AsyncVectorEnv's adapter calls these with the outermost wrapper as `env`.

    def _rlstash_is_there(self, env: Any) -> bool:
        return True

    def _rlstash_get_state(self, env: Any) -> dict[str, Any]:
        """Return a plain value: the serialized environment, and the process's global generators."""
        # Generators that nothing has drawn on may hold entropy, which would make equal runs look different.
        now = tree.plain(tree.global_rng())
        used = {key: state for key, state in now.items() if state != self._rlstash_rng.get(key)}
        return serialize(env, in_passing()) | {"rng": used}

    def _rlstash_set_state(self, env: Any, value: dict[str, Any], own_run: bool) -> None:
        deserialize(value, env, own_run)
        rng = tree.global_rng()
        registry.adapter_for(type(rng)).set(rng, copy.deepcopy(self._rlstash_rng | value.get("rng", {})))

    def _rlstash_autoreset(self, env: Any) -> bool:
        """Say whether the worker will reset at its next step."""
        found = next((names["autoreset"] for names in callers() if "autoreset" in names), None)
        if found is None:
            raise UnsupportedState("a custom worker hides whether it is about to reset. Use same-step autoreset")
        return bool(found)

    def _rlstash_fake_step(self, env: Any, observation: Any, done: bool) -> None:
        """Have the next `step` or `reset` answer with these, without reaching the environment."""
        own = {name: vars(env)[name] for name in ("step", "reset") if name in vars(env)}

        def once(*answer: Any) -> Any:
            del env.step, env.reset
            vars(env).update(own)
            return answer

        env.step = lambda _: once(observation, 0.0, done, False, {})
        env.reset = lambda: once(observation, {})
