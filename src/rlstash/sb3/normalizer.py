"""A frozen `VecNormalize`: finding the one that belongs to a policy, and applying it with no env."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlstash import sources
from rlstash.errors import StateMismatch, UnsupportedFormat, warn
from rlstash.readers import ForeignReader, MemberReader, Reader
from rlstash.sources import Source

Shape = tuple[int, ...]

_IMAGE_AXES = 3
_ZOO_FILE = "vecnormalize.pkl"


class Normalizer:
    """It normalises observations as the stored `VecNormalize` did, and never updates its statistics."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self._moments = stored["obs_rms"]  # a mean and a variance, or for a Dict space those of each key
        self._limit = stored["clip_obs"]
        self._epsilon = stored["epsilon"]

    def fits(self, space: Any) -> bool:
        if not hasattr(space, "spaces"):
            return _moments_fit(self._moments, space)
        return all(_moments_fit(moments, space.spaces.get(key)) for key, moments in self._moments.items())

    def normalize(self, observation: Any, space: Any) -> Any:
        if not isinstance(observation, Mapping):
            return self._normalize_array(observation, self._moments, space.shape)
        result = dict(observation)
        for key, value in observation.items():
            if key in self._moments:
                result[key] = self._normalize_array(value, self._moments[key], space[key].shape)
        return result

    def _normalize_array(self, observation: Any, moments: Mapping[str, Any], shape: Shape) -> np.ndarray:
        raw = _in_shape(np.asarray(observation), shape)
        frame_shape = moments["mean"].shape
        axis = _stack_axis(frame_shape, shape)
        if axis is None:
            return self._scale(raw, moments)
        # VecFrameStack, when it is outside the normaliser, fills in zeros for frames before an episode's start.
        *earlier, newest = np.split(raw, shape[axis] // frame_shape[axis], axis)
        frame_axes = tuple(range(-len(shape), 0))
        before_the_start: Any = np.True_
        frames = []
        for frame in earlier:
            before_the_start = before_the_start & ~frame.any(frame_axes, keepdims=True)
            frames.append(np.where(before_the_start, np.float32(0), self._scale(frame, moments)))
        return np.concatenate([*frames, self._scale(newest, moments)], axis)

    def _scale(self, raw: np.ndarray, moments: Mapping[str, Any]) -> np.ndarray:
        scaled = (raw - moments["mean"]) / np.sqrt(moments["var"] + self._epsilon)
        return np.asarray(np.clip(scaled, -self._limit, self._limit), np.float32)


def _in_shape(raw: np.ndarray, shape: Shape) -> np.ndarray:
    """Check an observation's shape, after putting an image's channels first, as VecTransposeImage does."""
    if len(shape) == _IMAGE_AXES:
        channels, height, width = shape
        given = raw.shape[-_IMAGE_AXES:]
        if given != shape and given == (height, width, channels):
            raw = np.moveaxis(raw, -1, -_IMAGE_AXES)
    if raw.shape[raw.ndim - len(shape) :] != shape:
        raise ValueError(f"This policy takes observations of shape {shape}, or a batch of them, not {raw.shape}.")
    return raw


def _moments_fit(moments: object, space: object) -> bool:
    shape = getattr(space, "shape", None)
    stored = getattr(moments.get("mean"), "shape", None) if isinstance(moments, Mapping) else None
    if shape is None or stored is None:
        return False
    return bool(stored == shape) or _stack_axis(stored, shape) is not None


def _stack_axis(frame: Shape, stack: Shape) -> int | None:
    """The axis, from the end, along which frames of one shape make a stack of the other."""
    if len(frame) != len(stack):
        return None
    match [axis for axis in range(-len(stack), 0) if frame[axis] != stack[axis]]:
        case [axis] if frame[axis] and stack[axis] % frame[axis] == 0:
            return axis
    return None


def find_normalizer(reader: Reader, given: Source | None, space: Any) -> Normalizer | None:
    """Return the `given` one, or else the checkpoint's own, or else the one that lies beside a zip."""
    if given is not None:
        return _read(sources.reader(given), space)
    own = load_if_there(reader, "normalizer")
    if own is not None:
        return _checked(own, reader.where, space)
    if isinstance(reader, ForeignReader) and (beside := next(_files_beside(reader), None)):
        return _read(ForeignReader(reader.storage, beside), space)
    if _trained_with_one(reader.config()):
        warn(
            f"{reader.where} was trained with VecNormalize, but none lies beside it. Pass normalizer=path, or "
            "normalizer=False if you normalise observations yourself."
        )
    return None


def load_if_there(reader: Reader, part: str) -> Any:
    """Return `recipe` or `normalizer`, or None. A member that was added from a run has them in its config."""
    if isinstance(reader, MemberReader) and (kept := reader.config().get("rlstash.sb3")):
        return kept.get(part)
    try:
        return reader.load(part)
    except KeyError:
        return None


def _trained_with_one(config: Mapping[str, Any]) -> bool:
    """Only on-policy models tell: they alone leave `_last_original_obs` unset without a normaliser."""
    return "gae_lambda" in config and config.get("_last_original_obs") is not None


def _read(reader: Reader, space: Any) -> Normalizer | None:
    """Read a checkpoint's normaliser, or a file that holds nothing else."""
    return _checked(load_if_there(reader, "normalizer") or reader.load(), reader.where, space)


def _checked(stored: object, where: str, space: Any) -> Normalizer | None:
    if stored is None or (isinstance(stored, Mapping) and not stored.get("norm_obs", True)):
        return None
    if not isinstance(stored, Mapping) or not {"obs_rms", "clip_obs", "epsilon"} <= stored.keys():
        raise UnsupportedFormat(f"{where} holds no VecNormalize. Give the file that its save() wrote.")
    normalizer = Normalizer(stored)
    if not normalizer.fits(space):
        raise StateMismatch(
            f"The normaliser in {where} is not for this policy's observations, {space}. Pass the right one as "
            "normalizer=path, or normalizer=False for none."
        )
    return normalizer


def _files_beside(model: ForeignReader) -> Iterator[str]:
    """Look where `CheckpointCallback`, the RL Zoo and SB3's own examples put the normaliser, in that order."""
    folder, file = posixpath.split(model.name)
    stem, _ = posixpath.splitext(file)
    names = sorted(model.storage.list(folder))

    of_the_callback = re.sub(r"(\d+_steps)$", r"vecnormalize_\1", stem) + ".pkl"
    if of_the_callback in names and "vecnormalize" in of_the_callback:
        yield posixpath.join(folder, of_the_callback)
    for name in names:
        below = posixpath.join(folder, name).rstrip("/")
        if _is_its_zoo_folder(name, stem) and _ZOO_FILE in model.storage.list(below):
            yield posixpath.join(below, _ZOO_FILE)
    for name in names:
        if re.fullmatch(rf"({re.escape(stem)}.)?vec_?normalize\.pkl", name):
            yield posixpath.join(folder, name)


def _is_its_zoo_folder(name: str, stem: str) -> bool:
    """The zoo names its folder and its final model after the env, and keeps the best and periodic ones beside them."""
    if name == f"{stem}/":
        return True
    is_best_or_periodic = stem == "best_model" or stem.startswith("rl_model_")
    return is_best_or_periodic and re.search(r"-v\d+/$", name) is not None
