"""DistributedDataParallel on real gloo jobs. A job costs seconds, so each does many things."""

import copy
import functools
import os
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import rlstash
from jobs import torch_job

STEPS = 5


class Net(nn.Module):
    """Its layers are not used in the order in which they are made, so DDP moves them to other buckets."""

    def __init__(self, spare=False):
        super().__init__()
        self.head = nn.Linear(24, 3)
        self.spare = nn.Linear(24, 3) if spare else None
        self.norm = nn.BatchNorm1d(24)
        self.body = nn.Linear(7, 24)
        self.calls = 0

    def forward(self, x):
        return self.head(torch.tanh(self.norm(self.body(x))))


class Counting(DistributedDataParallel):
    def __init__(self, module):
        super().__init__(module)
        self.forwards = 0

    def forward(self, x):
        self.forwards += 1
        return super().forward(x) * self.forwards


def with_power_sgd(net):
    model = DistributedDataParallel(net)  # with several buckets, this hook deadlocks on gloo
    state = powerSGD_hook.PowerSGDState(dist.group.WORLD, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def with_half_floats(net):
    model = DistributedDataParallel(net)
    model.register_comm_hook(dist.group.WORLD, default_hooks.fp16_compress_hook)
    return model


class Holder(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.parallel = DistributedDataParallel(net, gradient_as_bucket_view=True)
        self.target = copy.deepcopy(self.parallel).requires_grad_(False)

    def forward(self, x):
        return self.parallel(x)


WRAPS = {
    "plain": DistributedDataParallel,
    "small buckets": lambda net: DistributedDataParallel(net, bucket_cap_mb=0.0005),
    "views": lambda net: DistributedDataParallel(net, gradient_as_bucket_view=True),
    "unused": lambda net: DistributedDataParallel(net, find_unused_parameters=True, gradient_as_bucket_view=True),
    "static, unused": lambda net: DistributedDataParallel(net, static_graph=True),
    "no_sync": DistributedDataParallel,
    "compiled inside": lambda net: DistributedDataParallel(torch.compile(net, backend="eager")),
    "compiled around": lambda net: torch.compile(DistributedDataParallel(net), backend="eager"),
    "PowerSGD": with_power_sgd,
    "half floats": with_half_floats,
    "subclass": Counting,
    "in a module": Holder,
}


def build(kind, seed):
    torch.manual_seed(seed)
    agent = Net(spare="unused" in kind)
    model = WRAPS[kind](agent)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    draws = torch.Generator().manual_seed(seed + dist.get_rank())
    return {"agent": agent, "model": model, "optimizer": optimizer, "draws": draws}


def train(state, kind, step):
    model = state["model"]
    x = torch.randn(6, 7, generator=state["draws"])
    if kind == "no_sync" and step % 2 == 0:
        with model.no_sync():
            model(x).square().mean().backward()
        return
    model(x).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad(set_to_none=False)
    state["agent"].calls += 1
    with torch.no_grad():  # a rollout, after which the ranks' batch norms differ
        model(x + 1)


def outcome(state):
    return {name: value.tolist() for name, value in state["agent"].state_dict().items()} | {"": state["agent"].calls}


def resume_at_each_step(rank, folder, kinds):
    """Return the kinds and steps from which training ends otherwise than the unbroken run."""
    wrong = []
    for kind in kinds:
        state = build(kind, seed=0)
        with rlstash.Run(f"{folder}/{kind}", ranks=True, keep=rlstash.Keep(last=STEPS)) as run:
            for step in range(STEPS):
                run.save(step, state)
                train(state, kind, step)
        expected = outcome(state)
        for start in 3, 2, 1, 0:
            if (kind, start) == ("static, unused", 1):
                continue
            if start in (3, 1):  # the others go back in time, with a model that has trained
                state = build(kind, seed=start)
            with rlstash.Run(f"{folder}/{kind}", ranks=True) as run:
                run.rewind(start)
                run.resume(state)
            for step in range(start, STEPS):
                train(state, kind, step)
            if outcome(state) != expected:
                wrong.append((kind, start))
    return wrong


ON_THREE = [kind for kind in WRAPS if os.environ.get("RLSTASH_SOAK") or kind != "compiled around"]  # that is slow


@pytest.mark.parametrize(("size", "kinds"), [(3, ON_THREE), (2, ["plain", "views", "PowerSGD"])], ids=["3", "2"])
def test_training_goes_on_bit_for_bit(tmp_path, size, kinds):
    assert torch_job(resume_at_each_step, size, tmp_path, kinds) == [[]] * size


def script(location, steps, wrap, seed):
    """As CleanRL's are, with a variable for the module and one for its wrapper."""
    torch.manual_seed(seed)
    agent = Net()
    model = wrap(agent)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = torch.randn(24, 7, generator=torch.Generator().manual_seed(0))
    sampler = torch.utils.data.DistributedSampler(data, *((None, None) if dist.is_initialized() else (1, 0)))
    for step in rlstash.Run(location, ranks=True).loop(range(steps)):
        model(data[list(sampler)]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        agent.calls += step
        sampler.set_epoch(sampler.epoch + 1)
    assert type(model) is type(wrap(Net()))
    assert len(sampler) == 24 // (dist.get_world_size() if dist.is_initialized() else 1)
    return outcome({"agent": agent}), sampler.epoch, int(optimizer.state[agent.head.bias]["step"])


def unwrapped(agent):
    return agent


def loop_twice(rank, folder):
    script(folder / "broken", 2, DistributedDataParallel, seed=0)
    resumed = script(folder / "broken", 5, DistributedDataParallel, seed=1)
    assert resumed == script(folder / "unbroken", 5, DistributedDataParallel, seed=0)
    with pytest.warns(rlstash.InexactWarning, match=r"saved by 1 rank(?!.*'(agent|model|optimizer|sampler))"):
        assert script(folder / "was plain", 3, DistributedDataParallel, seed=1)[1:] == (3, 3)
    return resumed


def test_a_loop_may_wrap_its_model_at_one_start_and_not_at_the_next(tmp_path):
    script(tmp_path / "was plain", 2, unwrapped, seed=0)
    on_first, *_ = torch_job(loop_twice, 3, tmp_path)
    with pytest.warns(rlstash.InexactWarning, match="saved by 3 ranks"):
        assert script(tmp_path / "broken", 5, unwrapped, seed=2) == on_first


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return " ".join(str(each.message) for each in caught if each.category is rlstash.InexactWarning)


def save_and_resume(location, ranks, kind, steps):
    state = build(kind, seed=0)
    for step in range(steps):
        train(state, kind, step)
    with rlstash.Run(location, ranks=ranks) as run:
        run.save(steps, state)
        resumed, _ = run.resume(build(kind, seed=1))
    train(resumed, kind, steps)


def name_what_is_lost(rank, folder):
    said = warnings_of(lambda: save_and_resume(folder / f"alone{rank}", False, "PowerSGD", 3))
    for lost in "order of its gradients", "hook's state", "rank 0's buffers", "ranks=True":
        assert lost in said
    assert "second backward" in warnings_of(lambda: save_and_resume(folder / "static", True, "static, unused", 1))

    state = build("plain", seed=0)
    state["model"].register_comm_hook(
        {"lock": threading.Lock()}, lambda _, bucket: default_hooks.allreduce_hook(None, bucket)
    )
    with rlstash.Run(folder / "lock", ranks=True) as run:
        assert "hook whose state, a dict, cannot be saved" in warnings_of(lambda: run.save(0, state))

    # One rank alone may take a checkpoint, and the others must not wait for it.
    state = build("plain", seed=0)
    if rank == 0:
        rlstash.open(folder / "alone0").restore(state["model"], part="model")
    train(state, "plain", 0)
    gradients = [torch.empty(3, 24) for _ in range(3)]
    state["model"](torch.randn(4, 7)).sum().backward()
    dist.all_gather(gradients, state["agent"].head.weight.grad)
    assert all(torch.equal(each, gradients[0]) for each in gradients)


def test_what_cannot_come_back_is_named(tmp_path):
    torch_job(name_what_is_lost, 3, tmp_path)


def leave_the_wrapper_out(rank, folder):
    """Return what each kind of model is warned of, if the state has only the module inside."""

    def save(name, wrap):
        agent = Net()
        model = wrap(agent)
        with rlstash.Run(folder / name, ranks=True) as run:
            run.resume({"agent": agent})
            model(torch.ones(2, 7)).sum().backward()
            agent.calls = 1
            run.save(0, {"agent": agent})
        assert rlstash.open(folder / name).restore(Net(), "agent").calls == 1

    wraps = {name: WRAPS[name] for name in ("plain", "unused", "PowerSGD")} | {"replicate": replicate}
    return {name: warnings_of(functools.partial(save, name, wrap)) for name, wrap in wraps.items()}


def test_a_wrapper_outside_the_state_is_named_if_it_has_state(tmp_path):
    said, *_ = torch_job(leave_the_wrapper_out, 3, tmp_path)
    assert "around Net is not in the state, so a resume loses the order" in said["plain"]
    assert not said["unused"]  # which never changes its order
    assert "hook's state" in said["PowerSGD"]
    assert "Use DistributedDataParallel" in said["replicate"]


def test_a_state_dict_needs_no_renaming(tmp_path):
    saved = Net()
    for name, wrap, other in ("wrapped", nn.DataParallel, unwrapped), ("plain", unwrapped, nn.DataParallel):
        with rlstash.Run(tmp_path / name) as run:
            run.save(0, {"model": wrap(saved).state_dict()})
            state, _ = run.resume({"model": other(Net()).state_dict()})
        expected = other(saved).state_dict()
        torch.testing.assert_close(state["model"], expected, rtol=0, atol=0)
        assert state["model"]._metadata == expected._metadata


def go_on_with_power_sgd(rank, folder, stop):
    state = build("PowerSGD", seed=0)
    with rlstash.Run(folder, ranks=True) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was saved by 2 ranks")
        _, start = run.resume(state)
        for step in range(start, stop):
            train(state, "PowerSGD", step)
        run.save(stop - 1, state)
    ((_, hook_state),) = state["model"]._comm_hooks
    return hook_state.iter, state["agent"].head.weight.tolist()


def test_a_new_rank_joins_a_hook_where_the_others_stand(tmp_path):
    torch_job(go_on_with_power_sgd, 2, tmp_path, 4)
    first, *others = torch_job(go_on_with_power_sgd, 3, tmp_path, 6)
    assert first[0] == 6
    assert others == [first, first]
