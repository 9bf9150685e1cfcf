"""Torch's and JAX's models, as learner and as actor."""

import copy

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import rlstash
from publishing import contents_of


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(300, 32)
        self.norm = nn.BatchNorm1d(32)
        self.head = nn.Linear(32, 300)
        self.head.weight = self.embedding.weight
        self.convolution = nn.Conv2d(8, 32, 3).to(memory_format=torch.channels_last)
        self.register_buffer("frequencies", torch.rand(8), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embedding(tokens)))


def train(model):
    model(torch.arange(300)).square().mean().backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()


def assert_has_weights_of(actor, learner):
    expected = copy.deepcopy(learner).bfloat16().state_dict()
    for name, tensor in actor.state_dict().items():
        assert torch.equal(tensor, expected[name].to(tensor.dtype)), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
@pytest.mark.parametrize("given", [lambda model: model, nn.Module.state_dict], ids=["module", "state_dict"])
def test_a_torch_actor_is_filled_in_place(tmp_path, given, dtype):
    torch.manual_seed(0)
    learner, actor = Language(), Language().to(dtype).eval()
    addresses = [parameter.data_ptr() for parameter in actor.parameters()]
    frequencies = actor.frequencies.clone()
    follower = rlstash.follow(tmp_path)
    with rlstash.Run(tmp_path) as run:
        for step in range(3):
            train(learner)
            run.publish(step, given(learner), dtype=torch.bfloat16)
            run.flush()
            assert follower.update(actor).step == step
            assert_has_weights_of(actor, learner)
    assert addresses == [parameter.data_ptr() for parameter in actor.parameters()]
    assert not actor.training
    assert torch.equal(actor.frequencies, frequencies)
    paths = [blob.path for blob in contents_of(tmp_path).blobs]
    assert "head.weight" not in paths
    assert not any("grad" in path for path in paths)
    assert contents_of(tmp_path).chains


def test_what_a_module_keeps_beside_its_weights_is_not_cast(tmp_path):
    learner, actor = Language(), Language().bfloat16()
    with rlstash.Run(tmp_path) as run:
        run.publish(0, learner, dtype="bfloat16")
    actor.frequencies = torch.zeros(8)
    rlstash.open(tmp_path).restore(actor)
    assert torch.equal(actor.frequencies, learner.frequencies)


def test_an_actor_with_hooks_or_lazy_layers_or_made_for_inference(tmp_path):
    learner = nn.Sequential(nn.Linear(3, 2))
    with rlstash.Run(tmp_path) as run:
        run.publish(0, learner, dtype="bfloat16")
    hooked, loads = nn.Sequential(nn.Linear(3, 2)), []
    hooked.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    with torch.inference_mode():
        for_inference = nn.Sequential(nn.Linear(3, 2))
    follower = rlstash.follow(tmp_path)
    for actor in hooked, nn.Sequential(nn.LazyLinear(2)), for_inference:
        follower.update(actor)
        assert_has_weights_of(actor, learner)
    assert loads == [1]


@pytest.mark.parametrize("width", [4, 2000], ids=["hashed", "counted"])
def test_an_edit_is_undone_even_with_nothing_new(tmp_path, width):
    learner, actor = nn.Linear(1000, width), nn.Linear(1000, width)
    with rlstash.Run(tmp_path) as run:
        run.publish(0, learner, dtype="bfloat16")
    follower = rlstash.follow(tmp_path)
    edits = [
        lambda: actor.load_state_dict(nn.Linear(1000, width).state_dict()),
        lambda: setattr(actor, "bias", nn.Parameter(torch.zeros(width))),
        lambda: (actor.weight.data if width == 4 else actor.weight.detach()).add_(1),
    ]
    for edit in edits:
        edit()
        assert follower.update(actor).step == 0
        assert_has_weights_of(actor, learner)
        actor(torch.ones(1000)).sum().backward()
        assert follower.update(actor) is None


def test_weights_that_only_the_actor_ties_are_refused(tmp_path):
    learner = Language()
    learner.head.weight = nn.Parameter(torch.zeros(300, 32))
    with rlstash.Run(tmp_path) as run:
        run.publish(0, learner)
    with pytest.raises(rlstash.StateMismatch, match="one tied weight"):
        rlstash.follow(tmp_path).update(Language())


def params_at(step):
    kernel = jax.random.normal(jax.random.key(0), (100, 50)) + 1e-5 * step
    return {"params": {"dense": {"kernel": kernel, "bias": jnp.full(50, float(step))}}}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_dict_of_jax_arrays_gets_new_ones_and_the_old_stay_as_they_were(tmp_path, dtype):
    actor = jax.tree.map(lambda array: jnp.zeros(array.shape, dtype), params_at(0))
    follower, seen = rlstash.follow(tmp_path), []
    with rlstash.Run(tmp_path) as run:
        for step in range(3):
            run.publish(step, params_at(step), dtype=jnp.bfloat16)
            run.flush()
            assert follower.update(actor).step == step
            assert follower.update(actor) is None
            seen.append(actor["params"])
    for step, params in enumerate(seen):
        for array, expected in zip(jax.tree.leaves(params), jax.tree.leaves(params_at(step)), strict=True):
            assert isinstance(array, jax.Array)
            assert array.dtype == dtype
            np.testing.assert_array_equal(array, expected.astype(jnp.bfloat16).astype(dtype))
    assert contents_of(tmp_path).chains


def test_an_immutable_model_is_updated_inside_a_dict(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.publish(0, params_at(1))
    follower, actor = rlstash.follow(tmp_path), flax.core.freeze(params_at(0))
    with pytest.raises(TypeError, match="Keep it in a dict"):
        follower.update(actor)
    follower.update(holder := {"policy": actor})
    assert isinstance(holder["policy"], flax.core.FrozenDict)
    assert holder["policy"]["params"]["dense"]["bias"][0] == 1


@pytest.mark.parametrize(
    "build",
    [lambda seed: nnx.Linear(3, 2, rngs=nnx.Rngs(seed)), lambda seed: eqx.nn.MLP(3, 2, 8, 1, key=jax.random.key(seed))],
    ids=["nnx", "equinox"],
)
def test_a_jax_module(tmp_path, build):
    learner, actor = build(0), {"policy": build(1)}
    with rlstash.Run(tmp_path) as run:
        run.publish(0, learner)
    rlstash.follow(tmp_path).update(actor)
    np.testing.assert_array_equal(actor["policy"](jnp.ones(3)), learner(jnp.ones(3)))
