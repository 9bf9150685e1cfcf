"""ONNX models: the tensors of their graphs. The `onnx` package parses the file, and is never given a path."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from rlstash.errors import UnsupportedFormat, import_extra
from rlstash.foreign import named_files
from rlstash.foreign.files import InputFile
from rlstash.foreign.folders import InputFolder
from rlstash.foreign.limits import check_depth, reading
from rlstash.foreign.result import Foreign
from rlstash.foreign.values import checked_shape, lazy_range

_MAX_SIZE = 2 << 30  # of any protocol buffer
_CONSTANT_DTYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def read_model(file: InputFile, beside: InputFolder) -> Foreign:
    onnx = import_extra("onnx", "onnx")
    protobuf = import_extra("google.protobuf.message", "onnx")
    try:
        model = onnx.ModelProto.FromString(file.read(_MAX_SIZE))
    except protobuf.DecodeError:
        raise ValueError("it starts as an ONNX model, but is cut off or malformed") from None
    if not model.HasField("graph"):
        raise EOFError("it starts as an ONNX model, but has no graph")
    reader = _GraphReader(onnx, file, beside)
    data = reader.graph(model.graph)
    for function in model.functions:
        _add(data, "functions", function.name, reader.nodes(function.node, {}, depth=0))
    for training in model.training_info:
        _add(data, "training", "initialization", reader.graph(training.initialization))
        _add(data, "training", "algorithm", reader.graph(training.algorithm))
    weights = "initializers" if "initializers" in data else None
    return Foreign("onnx", file.where, data, config=_config(model), weights=weights)


def _config(model: Any) -> dict[str, Any]:
    given = {tensor.name for tensor in model.graph.initializer}  # old exporters list these as inputs too
    return {
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "inputs": {value.name: _declared_shape(value) for value in model.graph.input if value.name not in given},
        "outputs": {value.name: _declared_shape(value) for value in model.graph.output},
        **{entry.key: entry.value for entry in model.metadata_props},
    }


def _declared_shape(value: Any) -> list[int | str]:
    return [
        axis.dim_value if axis.HasField("dim_value") else axis.dim_param for axis in value.type.tensor_type.shape.dim
    ]


def _add(data: dict[str, Any], group: str, name: str, value: Any) -> None:
    """Groups appear only once they hold something. Nodes need no names, so a name that is taken gets a number."""
    if isinstance(value, dict) and not value:
        return
    entries = data.setdefault(group, {})
    while name in entries:
        name = f"{name}#{len(entries)}"
    entries[name] = value


class _GraphReader:
    def __init__(self, onnx: Any, file: InputFile, beside: InputFolder) -> None:
        self.onnx = onnx
        self.file = file
        self.beside = beside
        self.data_files: dict[str, InputFile] = {}

    def graph(self, graph: Any, depth: int = 0) -> dict[str, Any]:
        check_depth(depth)
        data: dict[str, Any] = {}
        for tensor in graph.initializer:
            _add(data, "initializers", tensor.name, self._tensor(tensor))
        for sparse in graph.sparse_initializer:
            _add(data, "initializers", sparse.values.name, self._sparse(sparse))
        self._add_copies(graph, data)
        return self.nodes(graph.node, data, depth)

    def _add_copies(self, graph: Any, data: dict[str, Any]) -> None:
        """torch stores equal weights once, and gives the others their names through Identity nodes."""
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        outputs = {value.name for value in graph.output}
        for node in graph.node:
            if node.op_type == "Identity" and node.input[0] in tensors and node.output[0] not in outputs:
                _add(data, "initializers", node.output[0], self._tensor(tensors[node.input[0]]))

    def nodes(self, nodes: Any, data: dict[str, Any], depth: int) -> dict[str, Any]:
        """Add to `data` what the attributes of the nodes hold."""
        for node in nodes:
            self.file.budget.count(1 + len(node.attribute))
            output = node.output[0] if node.output else node.name
            for attribute in node.attribute:
                is_constant = node.op_type == "Constant"
                name = output if is_constant else f"{output}.{attribute.name}"
                for value in self._values(attribute, is_constant):
                    _add(data, "constants", name, value)
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    _add(data, "subgraphs", name, self.graph(graph, depth + 1))
        return data

    def _values(self, attribute: Any, is_constant: bool) -> Iterator[Any]:
        if attribute.ref_attr_name:  # in a function, whose caller has the value
            return
        if attribute.HasField("t"):
            yield self._tensor(attribute.t)
        elif attribute.HasField("sparse_tensor"):
            yield self._sparse(attribute.sparse_tensor)
        elif attribute.floats:  # where linear models and trees keep their weights, too
            yield np.array(attribute.floats, "f4")
        elif is_constant:
            value = self.onnx.helper.get_attribute_value(attribute)
            yield np.array(value, _CONSTANT_DTYPES[attribute.name]) if attribute.name in _CONSTANT_DTYPES else value
        yield from map(self._tensor, attribute.tensors)
        yield from map(self._sparse, attribute.sparse_tensors)

    def _sparse(self, sparse: Any) -> dict[str, Any]:
        values = self._tensor(sparse.values)
        return {"values": values, "indices": self._tensor(sparse.indices), "shape": list(sparse.dims)}

    def _tensor(self, tensor: Any) -> Any:
        shape = checked_shape(tensor.dims)
        if tensor.data_type not in self.onnx.helper.get_all_tensor_dtypes():
            raise UnsupportedFormat(
                f"{self.file.where} is an ONNX model whose {tensor.name!r} has the data type {tensor.data_type}, "
                f"which onnx {self.onnx.__version__} does not know. Upgrade onnx."
            )
        dtype = np.dtype(self.onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        if tensor.data_location == self.onnx.TensorProto.EXTERNAL:
            return self._external(tensor, dtype, shape)
        self.file.budget.spend(math.prod(shape) * dtype.itemsize)
        return self.onnx.numpy_helper.to_array(tensor)

    def _external(self, tensor: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        place = {entry.key: entry.value for entry in tensor.external_data}
        location = place.get("location", "")
        if location not in self.data_files:
            self.data_files[location] = named_files.file_at(self.beside, location).seekable()
        file = self.data_files[location]
        start = int(place.get("offset", 0))
        size = int(place["length"]) if "length" in place else file.measure() - start
        if start < 0 or size < 0:
            raise ValueError(f"the place of {tensor.name!r} is outside {location!r}")
        with reading(file.where):
            file.expect(start + size, repr(tensor.name))
            if size == math.prod(shape) * dtype.itemsize:
                return lazy_range(file, start, dtype, shape)
            file.budget.spend(size)
        # Several items share a byte, or else the length is wrong, which onnx then finds.
        raw = file.read_range(start, size).tobytes()
        return self._tensor(self.onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw))
