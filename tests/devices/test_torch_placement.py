"""Which device restored tensors land on."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import rlstash
from tree_helpers import Stored


def learner(device, trained=False):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)).to(device)
    state = {"model": model, "optim": torch.optim.Adam(model.parameters()), "recent": []}
    if trained:
        state["recent"].append(torch.randn(2, 3, device=device))
        model(state["recent"][0]).sum().backward()
        state["optim"].step()
    return state


@pytest.mark.parametrize("device", ["cuda:1", "cpu"])
@pytest.mark.parametrize("part", [None, "optim"])
def test_nothing_is_made_on_the_gpu_that_saved_it(stand_in, device, part):
    old = learner("cuda:0", trained=True)
    stored = Stored(old)
    new = learner(device)
    stand_in.forget_counts()
    stored.restore(new[part] if part else new, part)
    assert {where for where, _ in stand_in.allocations} <= {device}

    weight = new["model"][0].weight
    moments = new["optim"].state[weight]
    assert moments["exp_avg"].tolist() == old["optim"].state[old["model"][0].weight]["exp_avg"].tolist()
    assert moments["exp_avg"].device == torch.device(device)
    assert moments["step"].is_cpu
    assert part or weight.grad.device == new["recent"][0].device == torch.device(device)


def test_moments_follow_each_parameter_of_a_split_model(stand_in):
    stored = Stored(learner("cuda:0", trained=True))
    new = learner("cuda:0")
    new["model"][0].to("cuda:1")
    stand_in.forget_counts()
    stored.restore(new)
    size = new["model"][0].weight.nbytes
    assert stand_in.allocations.count(("cuda:1", size)) == 3  # two moments and a gradient
    assert ("cuda:0", size) not in stand_in.allocations


def test_a_tensor_that_training_moved_goes_back_there(gpu, tmp_path):
    def script():
        return SimpleNamespace(total=torch.zeros(2), shown=torch.zeros(2, device="cuda"))

    with rlstash.Run(tmp_path) as run:
        state = script()
        run.resume(state)
        state.total, state.shown = torch.ones(2, device="cuda"), torch.ones(2)
        run.save(0, state)
    with rlstash.Run(tmp_path) as run:
        state = script()
        run.resume(state)
    assert state.total.is_cuda
    assert state.shown.is_cpu
    assert state.total.tolist() == state.shown.tolist() == [1, 1]


def test_a_buffer_that_the_script_now_builds_on_the_cpu_stays_there(gpu, tmp_path):
    with rlstash.Run(tmp_path) as run:
        state = learner("cuda") | {"buffer": torch.ones(4, device="cuda")}
        run.resume(state)
        state["recent"].append(torch.ones(1, device="cuda"))
        run.save(0, state)
    buffer = torch.zeros(4)
    with rlstash.Run(tmp_path) as run:
        state = learner("cuda") | {"buffer": buffer}
        run.resume(state)
    assert state["buffer"] is buffer
    assert buffer.tolist() == [1] * 4
    assert state["recent"][0].is_cuda


def test_a_lazy_module_is_made_on_its_own_device(gpu, tmp_path):
    outputs = []
    for _ in range(2):
        with rlstash.Run(tmp_path) as run:
            model = nn.LazyLinear(2, device="cuda")
            run.resume({"model": model})
            outputs.append(model(torch.ones(3, device="cuda")).tolist())
            run.save(len(outputs), {"model": model})
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [("cuda:1", None, "cuda:1"), ("cuda:7", None, "cpu"), ("xpu", None, "cpu"), ("cuda:7", "cuda:0", "cuda:0")],
)
def test_load_policy_gives_build_a_device_that_exists(stand_in, tmp_path, stored, given, expected):
    config = {"device": stored, "net": {"rl_device": stored}, "name": stored}
    with rlstash.Run(tmp_path, config=config) as run:
        run.save(0, {"model": nn.Linear(2, 2)})

    def build(device, net, name):
        assert (device, net["rl_device"], name) == (expected, expected, stored)
        return nn.Linear(2, 2, device=device)

    assert rlstash.load_policy(tmp_path, build, device=given).weight.device == torch.device(expected)
