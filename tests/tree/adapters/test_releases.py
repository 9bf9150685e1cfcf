"""A release that lacks what an adapter needs is named. Real old releases are run by `make test-stacks`."""

import functools

import jax
import pytest
import torch

import processes
import rlstash
from resuming import saved


@pytest.mark.parametrize(("version", "advice"), [("0.4.9", r"Upgrade it to 0\.4\.30"), ("9.0", "Upgrade rlstash")])
def test_a_save_names_the_release_and_what_it_lacks(tmp_path, monkeypatch, version, advice):
    state = {"key": jax.random.key(0)}
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.delattr(jax.random, "key_data")
    with pytest.raises(rlstash.UnsupportedState, match=f"jax {version} lacks .*key_data.* {advice}"):
        saved(tmp_path, state)


def test_a_restore_does_too_and_the_run_is_left_as_it_is(tmp_path, monkeypatch):
    saved(tmp_path, {"rng": torch.Generator()})
    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", "1.13.1+cu117")
        patch.delattr(torch, "from_numpy")
        with pytest.raises(rlstash.Error, match=r"torch 1\.13\.1\+cu117 lacks .*from_numpy.* Upgrade it to 2\.1"):
            rlstash.Run(tmp_path).resume({"rng": torch.Generator()})
    assert rlstash.open(tmp_path).step == 0


def test_a_slip_in_the_users_own_code_is_not_blamed_on_a_release(monkeypatch):
    class Net(torch.nn.Linear):
        def load_state_dict(self, state):
            return self.misspelt

    monkeypatch.setattr(torch, "__version__", "1.13.1")
    with pytest.raises(AttributeError, match="misspelt"):
        rlstash.load_weights(Net(1, 1), torch.nn.Linear(1, 1).state_dict())


def test_generators_are_not_skipped_in_silence_if_the_adapter_cannot_load(tmp_path):
    code = """
        import torch
        torch.__version__ = "0.4.1"
        del torch.int16
        with rlstash.Run("run") as run:
            run.save(0, {"step": 1})
    """
    warns = r"torch 0\.4\.1 lacks .*int16.* generators are not saved"
    processes.finish(processes.start(code, cwd=tmp_path, warns=warns), warns=warns)


def test_an_object_that_an_older_rlstash_took_for_code_is_named(tmp_path):
    saved(tmp_path, {"model": type("Model", (functools.partial,), {})(print)})
    with pytest.raises(rlstash.StateMismatch, match="'model': an older rlstash took this Model for code"):
        rlstash.open(tmp_path).restore({"model": type("Model", (), {})()})
