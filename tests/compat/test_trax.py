import pickle
import sys
import types

import numpy as np
import pytest

import rlstash
from rlstash.compat import trax

OPT_STATE = ([(np.arange(3.0), ())], [], {"learning_rate": 0.1})


def test_names_content_and_retention(tmp_path):
    assert trax.maybe_restore_opt_state(tmp_path / "absent", "a", "b") == ("a", "b", 0, 0)
    assert trax.maybe_restore_opt_state(tmp_path, history="h") == (None, None, 0, 0, "h")
    for epoch in range(999_993, 1_000_001):
        trax.save_opt_state(str(tmp_path), OPT_STATE, "state", epoch, 2 * epoch)
    files = trax.get_policy_model_files(str(tmp_path))
    assert list(map(trax.get_epoch_from_policy_model_file, files)) == list(range(1_000_000, 999_994, -1))
    assert trax.get_policy_model_file_from_epoch("out", 7) == "out/model-000007.pkl"
    np.testing.assert_equal(pickle.loads((tmp_path / "model-999999.pkl").read_bytes()), (OPT_STATE, "state", 1_999_998))
    np.testing.assert_equal(trax.maybe_restore_opt_state(tmp_path), (OPT_STATE, "state", 1_000_000, 2_000_000))
    assert (rlstash.open(tmp_path).format, rlstash.open(tmp_path).step) == ("trax", 1_000_000)
    with pytest.raises(AttributeError, match="not named like a policy file"):
        trax.get_epoch_from_policy_model_file("model.pkl")


def test_with_trax_imported_the_history_is_real(tmp_path, monkeypatch):
    module = types.ModuleType("trax.history")
    module.History = type("History", (), {"__module__": "trax.history"})
    monkeypatch.setitem(sys.modules, "trax", types.ModuleType("trax"))
    monkeypatch.setitem(sys.modules, "trax.history", module)
    *_, history = trax.maybe_restore_opt_state(tmp_path)
    history.rewards = [1.5]
    trax.save_opt_state(tmp_path, 1, 2, 3, 4, history)
    *_, history = trax.maybe_restore_opt_state(tmp_path)
    assert (type(history), history.rewards) == (module.History, [1.5])


def test_a_half_written_file_is_passed_over(tmp_path):
    trax.save_opt_state(tmp_path, 1, 2, 3, 4, {"history": 5})
    (tmp_path / "model-000009.pkl").write_bytes(pickle.dumps((OPT_STATE, 1, 2))[:50])
    with pytest.warns(rlstash.DamageWarning, match="model-000009.pkl.*cut off"):
        assert trax.maybe_restore_opt_state(tmp_path) == (1, 2, 3, 4, {"history": 5})


def test_placeholders_are_announced(samples):
    with pytest.warns(rlstash.InexactWarning, match="trax.history.History, which came back as placeholders"):
        *_, epoch, steps, history = trax.maybe_restore_opt_state(samples / "trax/gen-ppo-trax-1.2.4")
    assert (epoch, steps, history._values["train"]["reward"][0]) == (800, 2400, (100, 1.5))


def test_waiting_for_a_newer_file(tmp_path, monkeypatch):
    sleeps = []

    def sleep(seconds):
        sleeps.append(seconds)
        if len(sleeps) == 7:
            trax.save_opt_state(tmp_path, 0, 0, 6, 0)

    monkeypatch.setattr(trax.time, "sleep", sleep)
    trax.save_opt_state(tmp_path, 0, 0, 5, 0)
    assert trax.get_newer_policy_model_file(tmp_path) == (str(tmp_path / "model-000005.pkl"), 5)
    assert trax.get_newer_policy_model_file(tmp_path, min_epoch=5, max_tries=5) is None
    assert sleeps == [0.1, 0.2, 0.4, 0.8, 1.0]
    assert trax.get_newer_policy_model_file(tmp_path, min_epoch=5, wait_forever=True)[1] == 6
