"""ZeroRedundancyOptimizer on real gloo jobs. A job costs seconds, so each does many things."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import rlstash
from jobs import torch_job
from rlstash.tree.shards.fetching import Fetcher

REGROUPED = r"bit for bit\. (?!.*optimizer)"  # and the warning does not name it


class Homemade(torch.optim.Optimizer):
    """Its entries have a plain number and a list, and it counts its own steps."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                entry = self.state[parameter]
                entry["step"] = entry.get("step", 0) + 1
                entry["last"] = [*entry.get("last", [])[-1:], parameter.grad.clone()]
                parameter -= group["lr"] * sum(entry["last"]) / (entry["step"] + self.calls)


def two_groups(model):
    return [{"params": list(model[0].parameters())}, {"params": list(model[1:].parameters()), "lr": 0.05}]


# By name: the optimizer's class, what it is given, its own arguments, and those of ZeRO.
KINDS = {
    "Adam": (torch.optim.Adam, nn.Module.parameters, {}, {}),
    "groups": (torch.optim.AdamW, two_groups, {"amsgrad": True}, {}),
    "views": (torch.optim.SGD, nn.Module.parameters, {"momentum": 0.9}, {"parameters_as_bucket_view": True}),
    "one parameter": (torch.optim.RMSprop, lambda model: [model[0].weight], {}, {}),
    "homemade": (Homemade, two_groups, {}, {}),
}


def build(kind, seed, sharded=True):
    cls, parameters, options, zero_options = KINDS[kind]
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(2, 2), nn.Linear(3, 3))
    if sharded:
        optimizer = ZeroRedundancyOptimizer(parameters(model), cls, lr=0.1, **options, **zero_options)
    else:
        optimizer = cls(parameters(model), lr=0.1, **options)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(state, steps):
    """All ranks have the same gradients. The third layer gets one at every other step, and the fourth never."""
    for step in steps:
        x = torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
        state["model"].zero_grad()
        state["model"][: 2 + step % 2](x).square().mean().backward()
        state["optimizer"].step()
        state["schedule"].step()


def weights(state):
    return [parameter.tolist() for parameter in state["model"].parameters()]


def plain_run(kind, steps):
    state = build(kind, seed=0, sharded=False)
    train(state, range(steps))
    return state


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_lists, value))
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value


def expecting(warning):
    return pytest.warns(rlstash.InexactWarning, match=warning) if warning else nullcontext()


def go_on(rank, folder, stop, seed, warning=None, sharded=True):
    """Resume each kind, train it until `stop`, and save it."""
    for kind in KINDS:
        with rlstash.Run(f"{folder}/{kind}", ranks=True) as run:
            with expecting(warning):
                state, start = run.resume(build(kind, seed, sharded))
            train(state, range(start, stop))
            run.save(stop - 1, state)
        assert weights(state) == weights(plain_run(kind, stop)), kind


def start_and_go_on(rank, folder):
    go_on(rank, folder, 1, seed=0)
    go_on(rank, folder, 3, seed=1)


def check_reads_as_a_plain_optimizer(folder, steps, rank=0):
    for kind in KINDS:
        expected = plain_run(kind, steps)["optimizer"].state_dict()
        checkpoint = rlstash.open(f"{folder}/{kind}", rank=rank)
        assert as_lists(checkpoint.load("optimizer")) == as_lists(expected), kind
        assert as_lists(checkpoint.load("optimizer/state/0")) == as_lists(expected["state"][0]), kind


def test_every_parameter_keeps_its_own_moments_on_any_number_of_ranks(tmp_path):
    torch_job(start_and_go_on, 2, tmp_path)
    check_reads_as_a_plain_optimizer(tmp_path, 3)
    torch_job(go_on, 3, tmp_path, 5, 2, REGROUPED)
    check_reads_as_a_plain_optimizer(tmp_path, 5, rank=2)
    go_on(0, tmp_path, 6, seed=3, warning=REGROUPED, sharded=False)
    torch_job(go_on, 2, tmp_path, 8, 4, REGROUPED)
    check_reads_as_a_plain_optimizer(tmp_path, 8)


def each_rank_alone(rank, folder):
    for kind in "Adam", "views":  # with a count of steps, and with none
        state = build(kind, seed=0)
        with rlstash.Run(f"{folder}/{kind}{rank}", ranks=False, keep=rlstash.Keep(last=2)) as run:
            train(state, range(2))
            state["optimizer"].consolidate_state_dict(to=0)
            run.save(1, state)
            train(state, range(2, 4))
            run.save(3, state)
            resumed, _ = run.resume(build(kind, seed=1))
        train(resumed, range(4, 6))
        assert weights(resumed) == weights(plain_run(kind, 6))

        dist.barrier()
        resumed = rlstash.open(f"{folder}/{kind}0@1").restore(build(kind, seed=1))  # which rank 0 had consolidated
        train(resumed, range(2, 6))
        assert weights(resumed) == weights(plain_run(kind, 6))

    state = build("Adam", seed=0)
    train(state, range(2))
    state["optimizer"].consolidate_state_dict(to=0)
    train(state, range(2, 4))
    with rlstash.Run(f"{folder}/stale{rank}", ranks=False) as run:
        run.save(3, state)
    check_refusals(folder, state)


def check_refusals(folder, state):
    parameters = list(state["model"].parameters())
    with rlstash.Run(f"{folder}/refusals", ranks=True) as run:
        overlapped = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, overlap_with_ddp=True)
        with pytest.raises(rlstash.UnsupportedState, match="Pass overlap_with_ddp=False"):
            run.save(0, {"optimizer": overlapped})
    with rlstash.Run(f"{folder}/refusals", ranks=True) as run:
        run.save(0, state)
        other = state | {"optimizer": ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1)}
        with pytest.raises(rlstash.StateMismatch, match="Adam, but the target has a ZeroRedundancyOptimizer of SGD"):
            run.resume(other)


def test_a_rank_that_saves_alone_takes_a_consolidation_only_while_it_is_current(tmp_path):
    torch_job(each_rank_alone, 2, tmp_path)
    for stale in "Adam0@3", "views0@3", "stale0":
        with pytest.raises(rlstash.StateMismatch, match=r"was on rank 1.*ranks=True"):
            rlstash.open(f"{tmp_path}/{stale}").load("optimizer")
    model = build("Adam", seed=1, sharded=False)["model"]
    rlstash.load_weights(model, tmp_path / "stale0")  # the rest of such a checkpoint is whole
    assert weights({"model": model}) == weights(plain_run("Adam", 4))


def resume_without_fetching(rank, folder):
    go_on(rank, folder, 2, seed=0)
    with mock.patch.object(Fetcher, "fetch", side_effect=AssertionError("It read another rank's moments.")):
        go_on(rank, folder, 3, seed=1)


def test_a_resume_on_as_many_ranks_reads_only_the_ranks_own_moments(tmp_path):
    torch_job(resume_without_fetching, 3, tmp_path)
