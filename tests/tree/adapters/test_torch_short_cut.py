"""`Tensors.usual` is only quicker: a save gives the same with it as without it."""

import itertools
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from rlstash import UnsupportedState, tree
from rlstash.tree import memory
from rlstash.tree.adapters.torch.tensors import Tensors

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"


class Tagged(torch.Tensor):
    pass


def with_grad(tensor, grad):
    tensor.grad = grad
    return tensor


def tensors():
    """Each kind of tensor, and of sharing."""
    flat, array, grad = torch.arange(24.0), np.arange(6.0), torch.ones(8)
    weight = nn.Parameter(torch.ones(2, 3))
    with torch.inference_mode():
        inferred = torch.ones(2)
    return {
        **{name: torch.arange(3).to(getattr(torch, name)) for name in DTYPES.split()},
        "scalar": torch.tensor(1.0),
        "empty": torch.ones(0, 3),
        "é\udc80": torch.ones(1),
        "flat": flat,
        "start": flat[:4],
        "detached start": flat[:4].detach(),
        "middle": flat[4:8],
        "middle's data": flat[4:8].data,
        "reshaped": flat.view(4, 6),
        "stepped": flat[::2],
        "expanded": torch.ones(1).expand(5),
        "column major": torch.ones(3, 2).T.clone(),
        "parameter in flat": nn.Parameter(flat[8:12]),
        "array": array,
        "from the array": torch.from_numpy(array),
        "from its end": torch.from_numpy(array[3:]),
        "as an array": flat.numpy()[20:],
        "weight": weight,
        "detached weight": weight.detach(),
        "frozen": nn.Parameter(torch.ones(2), requires_grad=False),
        "leaf": torch.ones(2, requires_grad=True),
        "computed": weight.clone(),
        "with grad": with_grad(nn.Parameter(torch.ones(8)), grad),
        "with part of that grad": with_grad(torch.ones(2), grad[2:4]),
        "with sparse grad": with_grad(nn.Parameter(torch.ones(2)), torch.ones(2).to_sparse()),
        "inferred": inferred,
        "conjugated": torch.tensor([1j]).conj(),
        "negated": torch.tensor([1j]).conj().imag.detach(),
        "subclass": torch.ones(2).as_subclass(Tagged),
    }


def unsavable():
    with warnings.catch_warnings(action="ignore"):  # torch calls some of them prototypes
        return [
            torch.ones(2, device="meta"),
            torch.ones(2).to_sparse(),
            torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
            torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8),
            nn.parameter.UninitializedParameter(),
        ]


def saved(state):
    try:
        structure, blobs = tree.checked_capture(state, tree.FreshState())
    except UnsupportedState as error:
        return str(error)
    return structure, [(blob.path, memory.to_bytes(blob.data)) for blob in blobs]


def saved_the_long_way(state):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tensors, "usual", lambda self, tensor: None)
        return saved(state)


@pytest.mark.filterwarnings("ignore:.*autograd graph")
def test_any_two_tensors_are_saved_the_same():
    for pair in itertools.product(tensors().items(), repeat=2):
        state = dict(pair)
        structure, blobs = saved(state)
        assert (structure, blobs) == saved_the_long_way(state), list(state)


def test_the_same_tensors_are_refused():
    for tensor in unsavable():
        assert "cannot save 'x'" in saved({"x": tensor})
        assert saved({"x": tensor}) == saved_the_long_way({"x": tensor})


def test_a_model_and_its_optimizer_take_the_short_cut(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optim = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optim.step()
    expected = saved_the_long_way([model, optim])
    monkeypatch.setattr(Tensors, "flags", lambda self, tensor: pytest.fail("it was asked one by one"))
    assert saved([model, optim]) == expected
