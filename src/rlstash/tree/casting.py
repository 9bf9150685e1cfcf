"""The capture for a publish: weights alone, with their floats cast as they are read."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from rlstash.errors import UnsupportedState
from rlstash.text import quoted
from rlstash.tree import joint
from rlstash.tree._capture import Capture
from rlstash.tree.array_adapter import NUMPY, ArrayAdapter
from rlstash.tree.dtypes import DType, DTypeCode, encode_dtype
from rlstash.tree.memory import Window
from rlstash.tree.nodes import Blob, Encoded, Flags, Snapshot, has_tag, show
from rlstash.tree.sharded import Sharded

FLOATS = {np.dtype(each).name: np.dtype(each) for each in (ml_dtypes.bfloat16, np.float16, np.float32, np.float64)}
# In the path of what a model keeps beside its weights, such as a table of rotary frequencies.
_EXTRA = re.compile(r"(^|/)~(/|$)|\b_extra_state\b")


def float_dtype(dtype: Any) -> DType:
    """Take a name, or the dtype of NumPy, torch or JAX."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in FLOATS:
        raise ValueError(f"dtype must be None or one of {quoted(FLOATS)}, not {dtype!r}.")
    return FLOATS[name]


def capture_weights(weights: object, dtype: DType | None) -> Snapshot:
    return _WeightsCapture(dtype).snapshot(weights)


class _WeightsCapture(Capture):
    inlined = None

    def __init__(self, dtype: DType | None) -> None:
        super().__init__(playing=True)
        self._dtype = dtype
        self._by_memory: dict[Hashable, Any] = {}

    def whole(self, state: object) -> Encoded:
        """Views and rings go unnoted, since a cast moves every byte."""
        root = self.node(state, "")
        self.walk_deeper()
        self.refusals.raise_if_any()
        return root

    def any_array(self, adapter: ArrayAdapter, array: Any, path: str) -> Encoded:
        if (tied := self._first_with_its_memory(adapter, array)) is not array and id(tied) in self.met:
            return self.link(tied)
        node: Any = super().any_array(adapter, array, path)
        if has_tag(node, "array") and (dtype := self._cast_of(adapter.dtype(array), path)):
            _, blob, _, _, flags = node
            node[2] = encode_dtype(dtype)
            self.blobs[blob] = _cast(self.blobs[blob], adapter, array, flags.get("axes"), dtype)
        return node

    def sharded_array(self, array: Any, sharded: Sharded, code: DTypeCode, flags: Flags, path: str) -> list[Any]:
        pieces = sharded.filled_pieces()
        held = sum(math.prod(piece.adapter.shape(piece.array)) for piece in pieces)
        if held < math.prod(sharded.shape) and not joint.has_several_ranks():
            raise UnsupportedState(
                f"cannot publish {show(path)}: it is sharded, and this process holds only a part of it. Make the Run "
                "with ranks=True, and publish on every rank."
            )
        dtype = self._cast_of(sharded.dtype, path)
        if dtype is None:
            return super().sharded_array(array, sharded, code, flags, path)
        first = len(self.blobs)
        node = super().sharded_array(array, sharded, encode_dtype(dtype), flags, path)
        for blob, piece in enumerate(pieces, first):
            self.blobs[blob] = _cast(self.blobs[blob], piece.adapter, piece.array, None, dtype)
        return node

    def _cast_of(self, dtype: DType, path: str) -> DType | None:
        """Return the dtype that an array is to be cast to, if any."""
        if self._dtype is None or dtype == self._dtype or dtype.name not in FLOATS or _EXTRA.search(path):
            return None
        return self._dtype

    def _first_with_its_memory(self, adapter: ArrayAdapter, array: Any) -> Any:
        """A `state_dict` gives a tied weight as two tensors."""
        span = adapter.span(array) if adapter.has_plain_memory(array) and adapter.writable(array) else None
        if span is None:
            return array
        place = adapter.device(array), span.address, *span.strides
        return self._by_memory.setdefault((adapter.kind, place, array.dtype, adapter.shape(array)), array)


def _cast(blob: Blob, adapter: ArrayAdapter, array: Any, axes: list[int] | None, dtype: DType) -> Blob:
    if adapter.immutable and (host := adapter.host(array)) is not None:
        adapter, array = NUMPY, host
    return blob._replace(data=_CastWindow(array, adapter, axes, dtype, blob.path))


class _CastWindow(Window):
    def __init__(self, array: Any, adapter: ArrayAdapter, axes: list[int] | None, dtype: DType, path: str) -> None:
        super().__init__(array, adapter, axes)
        self._may_overflow = ml_dtypes.finfo(dtype).maxexp < ml_dtypes.finfo(self.dtype).maxexp
        self._path = path
        self.dtype = dtype
        self.nbytes = math.prod(self.shape) * dtype.itemsize

    @staticmethod
    def read_all(ranges: Iterable[tuple[Any, int, int]]) -> Iterator[np.ndarray]:
        ranges = list(ranges)
        all_data = Window.read_all(ranges)
        for window, _, _ in ranges:
            with np.errstate(over="ignore"):
                data = next(all_data)
                window.check_range(data)
            yield data

    def check_range(self, data: np.ndarray) -> None:
        """An infinity is no fault if the array had it, as a mask may."""
        if not (self._may_overflow and np.isinf(data.view(self.dtype)).any()):
            return
        values = self.adapter.to_numpy(self.array)
        if (np.isinf(values.astype(self.dtype)) & ~np.isinf(values)).any():
            raise UnsupportedState(
                f"cannot publish {show(self._path)}: it has values that are too large for {self.dtype}. Choose a dtype "
                "with more range."
            )
        self._may_overflow = False
