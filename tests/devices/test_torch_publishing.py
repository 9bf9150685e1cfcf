"""A learner that publishes from a GPU, and an actor that updates on one."""

import pytest
import torch
from torch import nn

import rlstash
from publishing import contents_of
from rlstash.tree import memory
from rlstash.weights import updating

LAYERS = 40


def model(dtype=torch.float32, device="cuda"):
    """Its first and last weights are tied, and one is not in C order."""
    layers = [nn.Linear(64, 64, device=device, dtype=dtype) for _ in range(LAYERS)]
    layers[-1].weight = layers[0].weight
    layers[1].weight = nn.Parameter(layers[1].weight.detach().T)
    return nn.Sequential(*layers)


def size_of(module):
    return sum(parameter.nbytes for parameter in module.parameters())


def nudge(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(1 + 4e-5)


def assert_has_weights_of(actor, learner):
    for own, expected in zip(actor.parameters(), learner.parameters(), strict=True):
        assert torch.equal(own.cpu(), expected.to(torch.bfloat16).to(own.dtype).cpu())


def publish(location, learner):
    with rlstash.Run(location) as run:
        run.publish(0, learner, dtype="bfloat16")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_actors_on_any_device_get_the_learners_bits_in_place(gpu, tmp_path, dtype):
    learner, actors = model(), [model(dtype), model(dtype, "cpu")]
    places = [(each.device, each.data_ptr()) for actor in actors for each in actor.parameters()]
    follower = rlstash.follow(tmp_path)
    with rlstash.Run(tmp_path) as run:
        for step in range(3):
            nudge(learner)
            run.publish(step, learner, dtype="bfloat16")
            run.flush()
            for actor in actors:
                assert follower.update(actor).step == step
                assert_has_weights_of(actor, learner)
    assert places == [(each.device, each.data_ptr()) for actor in actors for each in actor.parameters()]
    assert contents_of(tmp_path).chains


def test_each_weight_crosses_once_and_in_bfloat16(stand_in, tmp_path):
    learner, actor = model(), model(torch.bfloat16)
    stand_in.forget_counts()
    publish(tmp_path, learner)
    assert stand_in.downloads == [size_of(learner) // 2]
    stand_in.forget_counts()
    rlstash.follow(tmp_path).update(actor)
    assert sum(stand_in.uploads) == size_of(actor)
    assert stand_in.downloads == []


def added_by(gpu, work):
    """Return the most device memory that was in use at once, beyond that at the start."""
    if gpu:
        gpu.forget_counts()
        work()
        return gpu.most_added
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_neither_side_makes_a_second_copy_on_its_device(gpu, tmp_path, monkeypatch, dtype):
    learner, actor = model(), model(dtype)
    monkeypatch.setattr(memory, "WINDOW", size_of(learner) // 20)
    monkeypatch.setattr(updating, "_BATCH_ELEMENTS", 20_000)
    assert 0 < added_by(gpu, lambda: publish(tmp_path, learner)) <= 3 * memory.WINDOW
    assert added_by(gpu, lambda: rlstash.follow(tmp_path).update(actor)) <= memory.WINDOW
    assert_has_weights_of(actor, learner)


def test_both_work_on_a_full_device(stand_in, tmp_path):
    learner, actor = model(), model(torch.bfloat16, "cuda:1")
    stand_in.is_full = True
    publish(tmp_path, learner)
    rlstash.follow(tmp_path).update(actor)
    stand_in.is_full = False
    assert_has_weights_of(actor, learner)


def test_a_cast_that_overflows_on_the_device_is_refused(gpu, tmp_path):
    weights = {"mask": torch.full((9,), -torch.inf, device="cuda"), "large": torch.full((9,), 1e5, device="cuda")}
    with rlstash.Run(tmp_path) as run, pytest.raises(rlstash.UnsupportedState, match=r"'large'.*too large for float16"):
        run.publish(0, weights, dtype="float16")
