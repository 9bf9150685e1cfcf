"""SBX under `Resume`, and its policies through `load_policy` and `load_weights`.

JAX takes long to compile, so only some of its algorithms are run. `RLSTASH_LARGE=1` runs all.
"""

import os

import jax
import pytest
import sbx
from flax import linen

import rlstash
from killed_programs import Launcher, fingerprint
from rlstash.sb3 import Resume, load_policy
from rlstash.tree import registry
from rlstash.tree.adapters import sbx as adapter
from sb3_family_models import MODELS, act, assert_loads_from_everywhere, observations, weights_of

IMPORTS = ["sbx", "rlstash.sb3", "sb3_family_models"]


def names(*always):
    every = [name for name in MODELS if name.startswith("sbx_")]
    return every if os.environ.get("RLSTASH_LARGE") else always


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    """Its programs share what they compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        launcher = Launcher(IMPORTS)
    with launcher:
        yield launcher


@pytest.mark.parametrize("name", names("sbx_sac"))
def test_a_killed_run_goes_on_as_the_unbroken_one(launcher, tmp_path, name):
    launcher.assert_exact(tmp_path, "sb3_family.py", name, kills=[4])


@pytest.mark.parametrize("name", names("sbx_dqn"))
def test_its_policy_loads_from_a_run_a_zip_and_a_pool(name, tmp_path):
    assert_loads_from_everywhere(name, tmp_path)


def saved_dqn(activation, folder):
    model = sbx.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, policy_kwargs={"activation_fn": activation})
    model.learn(0, Resume(folder / "run"))
    model.save(folder / "model.zip")
    return model, [folder / "run", folder / "model.zip"]


@pytest.mark.parametrize("function", [linen.relu, linen.tanh, linen.gelu])  # each is pickled in another way
def test_an_activation_of_jax_needs_no_word(function, tmp_path):
    _, sources = saved_dqn(function, tmp_path)
    for source in sources:
        assert load_policy(source).policy.activation_fn is function


def test_an_activation_of_the_users_own_must_be_passed_whatever_its_name(tmp_path):
    @jax.jit
    def relu(x):
        return -x

    model, sources = saved_dqn(relu, tmp_path)
    raw = observations(model)
    for source in sources:
        with pytest.raises(rlstash.UnsupportedState, match=r"activation_fn=\.\.\."):
            load_policy(source)
        assert act(load_policy(source, activation_fn=relu), raw) == act(model, raw)


def test_a_slot_swaps_members_into_its_policy(tmp_path):
    first, second, opponent = (sbx.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, seed=seed) for seed in range(3))
    with rlstash.Pool(tmp_path) as pool:
        slot = pool.slot(opponent.policy)
        for model in first, second, first:
            slot.load(pool.add(model.policy, name=str(model.seed)))
            assert fingerprint(*weights_of(opponent)) == fingerprint(*weights_of(model))


def test_a_checkpoint_that_took_the_policy_for_a_plain_torch_module_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "adapter_for", lambda cls: None)
    registry._clear_caches()
    model, _ = MODELS["sbx_dqn"]()
    model.learn(32, Resume(tmp_path))
    monkeypatch.undo()
    registry._clear_caches()
    assert rlstash.open(tmp_path).load("policy") == {}

    other, _ = MODELS["sbx_dqn"]()
    other.learn(32, Resume(tmp_path))
    assert fingerprint(*weights_of(other)) == fingerprint(*weights_of(model))
    with pytest.raises(rlstash.StateMismatch, match="missing"):
        load_policy(tmp_path)
