"""`load_policy`: a policy and its normaliser, from a run or from SB3's own zip."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch

from rlstash import sources, tree
from rlstash.checkpoint import checkpoint_of
from rlstash.errors import Error, StateMismatch, UnsupportedFormat, about, warn
from rlstash.readers import ForeignReader, Reader
from rlstash.sb3 import recipe
from rlstash.sources import Source


class Policy:
    """An SB3 policy behind a frozen normaliser. `policy` is the bare torch module."""

    def __init__(self, policy: Any, normalizer: Mapping[str, Any] | None) -> None:
        self.policy, self._normalizer = policy, normalizer

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]:
        """As SB3's `predict`, for one observation or a batch that is not normalised. Return (action, state)."""
        if self._normalizer and not isinstance(observation, tuple):  # SB3 explains what is wrong with a tuple
            moments = self._normalizer["obs_rms"]
            if isinstance(observation, Mapping):
                space = self.policy.observation_space
                observation = {
                    key: self._normalize(value, moments[key], space[key].shape) if key in moments else value
                    for key, value in observation.items()
                }
            else:
                observation = self._normalize(observation, moments, self.policy.observation_space.shape)
        return self.policy.predict(observation, state, episode_start, deterministic)  # type: ignore[no-any-return]

    def _normalize(self, raw: Any, moments: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
        assert self._normalizer
        raw, mean, limit = np.asarray(raw), moments["mean"], self._normalizer["clip_obs"]
        scale = np.sqrt(moments["var"] + self._normalizer["epsilon"])
        if len(shape) == 3 and raw.shape[-3:] == (*shape[1:], shape[0]) != shape:
            raw = np.moveaxis(raw, -1, -3)  # as VecTransposeImage does
        if raw.shape[raw.ndim - len(shape) :] != shape:
            raise ValueError(f"This policy takes observations of shape {shape}, or a batch of them, not {raw.shape}.")
        axis = _stack_axis(mean.shape, shape)
        frames = [raw] if axis is None else np.split(raw, shape[axis] // mean.shape[axis], axis)
        padding: Any = np.True_
        for index, frame in enumerate(frames):
            # VecFrameStack, when it is outside the normaliser, fills in zeros for frames before an episode's start.
            padding = padding & ~frame.any(tuple(range(-len(shape), 0)), keepdims=True) & (index < len(frames) - 1)
            frames[index] = np.where(padding, 0, np.clip((frame - mean) / scale, -limit, limit)).astype(np.float32)
        return frames[0] if axis is None else np.concatenate(frames, axis)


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
        source: a checkpoint that `Resume` saved, or a zip that SB3 saved.
        normalizer: a saved `VecNormalize`, or False for none. By default it is the checkpoint's own, or the one that
            lies beside the zip.
        device: where the policy runs.
        policy_class: the class, if it is neither SB3's own nor registered.
        policy_kwargs: take the place of stored ones, as in `features_extractor_class=MyNet`.
    """
    checkpoint = sources.reader(source)
    stored = checkpoint.config() if checkpoint.format() == "sb3" else _part(checkpoint, "recipe")
    if not isinstance(stored, Mapping) or "policy_class" not in stored:
        raise UnsupportedFormat(
            f"{checkpoint.where} was saved neither by rlstash.sb3.Resume nor by Stable-Baselines3, so it does not say "
            "how to build its policy. Build one, and use rlstash.load_weights."
        )
    weights = dict(checkpoint.load("policy"))
    if any(name.startswith("mlp_extractor.shared_net.") for name in weights) and "net_arch" not in policy_kwargs:
        policy_kwargs["net_arch"] = _unshare(weights)
    with about(checkpoint.where), torch.random.fork_rng(devices=[]):  # the caller's draws stay as they were
        try:
            policy = recipe.build(stored, policy_class, policy_kwargs)
        except Error:
            raise
        except Exception as error:
            raise StateMismatch(f"building its policy raised {error!r}. Override the argument by keyword.") from error
        tree.restore_plain(_tie(weights, policy), policy)
        policy.to(device).set_training_mode(False)
        if stored.get("use_sde"):
            getattr(policy, "actor", policy).reset_noise()
    found = None if normalizer is False else _normalizer(checkpoint, normalizer, policy.observation_space)
    return Policy(policy, found)


def _part(checkpoint: Reader, name: str) -> Any:
    try:
        return checkpoint.load(name)
    except KeyError:
        return None


def _tie(weights: dict[str, Any], policy: Any) -> dict[str, Any]:
    """A shared extractor goes by three names. A zip has it under each of them, or before SB3 1.7 under the first."""
    first: dict[int, str] = {}
    for name, tensor in policy.state_dict(keep_vars=True).items():
        shared = weights.get(first.setdefault(id(tensor), name))
        if shared is not None and np.array_equal(weights.get(name, shared), shared):
            weights[name] = shared
    return weights


def _unshare(weights: dict[str, Any]) -> dict[str, list[int]]:
    """Give actor and critic each a copy of the layers that they shared before SB3 1.8. Return the new `net_arch`."""

    def take(net: str) -> list[tuple[Any, Any]]:
        prefix = f"mlp_extractor.{net}."
        indexes = range(0, sum(name.startswith(prefix) for name in weights), 2)
        return [(weights.pop(f"{prefix}{index}.weight"), weights.pop(f"{prefix}{index}.bias")) for index in indexes]

    shared, sizes = take("shared_net"), {}
    for key, net in ("pi", "policy_net"), ("vf", "value_net"):
        layers = shared + take(net)
        sizes[key] = [len(bias) for _, bias in layers]
        for index, (weight, bias) in enumerate(layers):
            weights[f"mlp_extractor.{net}.{2 * index}.weight"] = weight.copy()
            weights[f"mlp_extractor.{net}.{2 * index}.bias"] = bias.copy()
    return sizes


def _normalizer(checkpoint: Reader, given: Source | None, space: Any) -> Mapping[str, Any] | None:
    found = _part(checkpoint, "normalizer") if given is None else None
    if found is None and given is None and isinstance(checkpoint, ForeignReader):
        given = _beside(checkpoint)
        config = checkpoint.config()  # only on-policy models leave `_last_original_obs` unset without a normaliser
        if given is None and "gae_lambda" in config and config.get("_last_original_obs") is not None:
            warn(
                f"{checkpoint.where} was trained with VecNormalize, but none lies beside it. Pass normalizer=path, or "
                "normalizer=False if you normalise observations yourself."
            )
    if given is not None:
        checkpoint = sources.reader(given)
        found = _part(checkpoint, "normalizer") or checkpoint.load()
    if found is None or (isinstance(found, Mapping) and not found.get("norm_obs", True)):
        return None
    if not isinstance(found, Mapping) or not {"obs_rms", "clip_obs", "epsilon"} <= found.keys():
        raise UnsupportedFormat(f"{checkpoint.where} holds no VecNormalize. Give the file that its save() wrote.")
    keyed, moments = hasattr(space, "spaces"), found["obs_rms"]
    for key, each in moments.items() if keyed else [(None, moments)]:
        shape = getattr(space.spaces.get(key) if keyed else space, "shape", None)
        stored = getattr(each.get("mean"), "shape", None) if isinstance(each, Mapping) else None
        if shape is None or stored is None or (stored != shape and _stack_axis(stored, shape) is None):
            raise StateMismatch(
                f"The normaliser in {checkpoint.where} is not for this policy's observations, {space}. Pass the right "
                "one as normalizer=path, or normalizer=False for none."
            )
    return found


def _beside(checkpoint: ForeignReader) -> Source | None:
    """Look where `CheckpointCallback`, the RL Zoo and SB3's own examples put the normaliser, in that order."""
    storage, (folder, name) = checkpoint.storage, posixpath.split(checkpoint.name)
    stem, folder = posixpath.splitext(name)[0], folder and f"{folder}/"
    names = storage.list(folder.rstrip("/"))
    own = re.sub(r"(\d+_steps)$", r"vecnormalize_\1", stem) + ".pkl"
    found = [own] if own in names and "vecnormalize" in own else []
    # The zoo names its folder and its final model after the env, and keeps the best and the periodic ones beside them.
    others = stem == "best_model" or stem.startswith("rl_model_")
    for below in sorted(each for each in names if each == f"{stem}/" or (others and re.search(r"-v\d+/$", each))):
        found += [f"{below}vecnormalize.pkl"] * ("vecnormalize.pkl" in storage.list(f"{folder}{below[:-1]}"))
    found += [each for each in sorted(names) if re.fullmatch(rf"({re.escape(stem)}.)?vec_?normalize\.pkl", each)]
    return checkpoint_of(ForeignReader(storage, folder + found[0])) if found else None


def _stack_axis(frame: tuple[int, ...], stack: tuple[int, ...]) -> int | None:
    """The axis, from the end, along which frames of one shape make a stack of the other."""
    axes = [axis for axis in range(-len(stack), 0) if len(frame) == len(stack) and frame[axis] != stack[axis]]
    return axes[0] if len(axes) == 1 and frame[axes[0]] and stack[axes[0]] % frame[axes[0]] == 0 else None
