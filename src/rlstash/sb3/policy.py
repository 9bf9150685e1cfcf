"""`load_policy`: a policy and its normaliser, from a run, a pool's member, or a zip of SB3, sb3-contrib or SBX."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from rlstash import sources, tree
from rlstash.errors import Error, StateMismatch, UnsupportedFormat, about
from rlstash.readers import MemberReader, Reader
from rlstash.sb3 import recipe
from rlstash.sb3.normalizer import Normalizer, find_normalizer, load_if_there
from rlstash.sources import Source
from rlstash.weights import load_weights

_MODULES_PER_LAYER = 2  # in SB3's MLPs: a Linear, and its activation


class Policy:
    """An SB3 policy behind a frozen normaliser. `policy` is the bare torch module."""

    def __init__(self, policy: Any, normalizer: Normalizer | None) -> None:
        self.policy = policy
        self._normalizer = normalizer

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """As the model's `predict`, for one observation or a batch that is not normalised. Return (action, state).

        `state` and `episode_start` are for RecurrentPPO, and `action_masks` for MaskablePPO.
        """
        if self._normalizer and not isinstance(observation, tuple):  # SB3 explains what is wrong with a tuple
            observation = self._normalizer.normalize(observation, self.policy.observation_space)
        masks = {} if action_masks is None else {"action_masks": action_masks}
        action, state = self.policy.predict(observation, state, episode_start, deterministic, **masks)
        return action, state


def load_policy(
    source: Source,
    *,
    normalizer: Source | Literal[False] | None = None,
    device: Any = "cpu",
    policy_class: type | None = None,
    **policy_kwargs: Any,
) -> Policy:
    """Return something to `.predict` with. It needs no env, and runs no code that the source names.

    Args:
        source: a checkpoint that `Resume` saved, or a model's own zip; also after `rlstash cp` or `pool.add`.
        normalizer: a saved `VecNormalize`, or False for none. By default it is the checkpoint's own, or the one that
            lies beside the zip.
        device: where the policy runs.
        policy_class: the class, if it is not registered, and not one of SB3, sb3-contrib or SBX.
        policy_kwargs: take the place of stored ones, as in `features_extractor_class=MyNet`.

    Example:
        policy = rlstash.sb3.load_policy("runs/ppo@best")
        action, _ = policy.predict(observation, deterministic=True)
    """
    reader = sources.reader(source)
    how_to_build, weights = _recipe_and_weights(reader)
    if any(name.startswith("mlp_extractor.shared_net.") for name in weights) and "net_arch" not in policy_kwargs:
        policy_kwargs["net_arch"] = _unshare(weights)
    with about(reader.where), torch.random.fork_rng(devices=[]):  # the caller's draws stay as they were
        policy = _build(how_to_build, policy_class, policy_kwargs)
        _fill(policy, weights)
        policy.to(device).set_training_mode(False)
        if how_to_build.get("use_sde"):
            getattr(policy, "actor", policy).reset_noise()
    if normalizer is False:
        return Policy(policy, None)
    return Policy(policy, find_normalizer(reader, normalizer, policy.observation_space))


def _recipe_and_weights(reader: Reader) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """`Resume` saves the recipe as a part. A zip has it in its config, which a copy and a pool's member keep."""
    is_a_member = isinstance(reader, MemberReader)
    saved = load_if_there(reader, "recipe")
    if not recipe.is_recipe(saved):
        saved = reader.config()
    if recipe.is_recipe(saved):
        has_only_weights = is_a_member and not _has_part(reader, "recipe")
        return saved, dict(reader.load(None if has_only_weights else "policy"))
    if is_a_member:
        why = "was added neither from a run of rlstash.sb3.Resume nor from a zip of Stable-Baselines3"
    else:
        why = "was saved neither by rlstash.sb3.Resume nor by Stable-Baselines3"
    raise UnsupportedFormat(
        f"{reader.where} {why}, so it does not say how to build its policy. Build one, and use rlstash.load_weights."
    )


def _has_part(reader: Reader, part: str) -> bool:
    try:
        return bool(reader.outline(part))
    except KeyError:
        return False


def _build(how_to_build: Mapping[str, Any], policy_class: type | None, policy_kwargs: dict[str, Any]) -> Any:
    try:
        return recipe.build(how_to_build, policy_class, policy_kwargs)
    except Error:
        raise
    except Exception as error:
        raise StateMismatch(f"building its policy raised {error!r}. Override the argument by keyword.") from error


def _fill(policy: Any, weights: dict[str, Any]) -> None:
    if recipe.is_of_sbx(policy):  # the types of its counters change in training
        load_weights(policy, weights, part="")
    else:
        _tie(weights, policy)
        tree.restore_plain(weights, policy)


def _tie(weights: dict[str, Any], policy: Any) -> None:
    """Put one array under all three names of a shared extractor. A zip has copies, or before SB3 1.7 only the first."""
    first_names: dict[int, str] = {}
    for name, tensor in policy.state_dict(keep_vars=True).items():
        first_name = first_names.setdefault(id(tensor), name)
        shared = weights.get(first_name)
        if shared is not None and np.array_equal(weights.get(name, shared), shared):
            weights[name] = shared


class _Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


def _unshare(weights: dict[str, Any]) -> dict[str, list[int]]:
    """Give actor and critic each a copy of the layers that they shared before SB3 1.8. Return the new `net_arch`."""
    shared = _take_layers(weights, "shared_net")
    net_arch = {}
    for key, net in {"pi": "policy_net", "vf": "value_net"}.items():
        layers = shared + _take_layers(weights, net)
        net_arch[key] = [len(layer.bias) for layer in layers]
        for index, layer in enumerate(layers):
            name = _layer_name(net, index)
            weights[f"{name}.weight"] = layer.weight.copy()
            weights[f"{name}.bias"] = layer.bias.copy()
    return net_arch


def _take_layers(weights: dict[str, Any], net: str) -> list[_Layer]:
    layers: list[_Layer] = []
    while f"{_layer_name(net, len(layers))}.weight" in weights:
        name = _layer_name(net, len(layers))
        layers.append(_Layer(weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")))
    return layers


def _layer_name(net: str, index: int) -> str:
    return f"mlp_extractor.{net}.{_MODULES_PER_LAYER * index}"
