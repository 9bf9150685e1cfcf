"""Each frame has the lowest version that it needs, and a checkpoint without the records resumes unchecked."""

import struct

import numpy as np
import pytest

import rlstash
from resuming import Thing, resume, saved, train
from rlstash.run import fresh_states


class Agent(Thing):
    def get_state(self):
        return self.weights

    def set_state(self, weights):
        self.weights = weights


def versions(location):
    (manifest,) = location.glob("control/*.manifest")
    data = manifest.read_bytes()
    head_version, head_size = struct.unpack_from("<IQ", data, 24)
    return head_version, *struct.unpack_from("<I", data, 36 + head_size + 24)


@pytest.mark.parametrize(("cls", "version"), [(Thing, 1), (Agent, 2)])
def test_only_a_manifest_with_new_nodes_has_version_2(tmp_path, cls, version):
    """Its head has it too, since that is all that an older collector reads."""
    train(tmp_path, lambda: ({"agent": cls(weights=np.ones(2))}, int, int), 1)
    assert versions(tmp_path) == (version, version)


def test_a_checkpoint_without_the_records_resumes_as_before(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fresh_states, "capture_against", lambda state, fresh: rlstash.tree.capture(state))
        saved(tmp_path, {"agent": Agent(weights=1, epsilon=0.5), "row": Thing(view=np.ones(2)), "stats": {}})
    assert versions(tmp_path) == (1, 1)
    rows = np.full((2, 2), 7.0)
    state = resume(tmp_path, {"agent": Agent(weights=0, epsilon=1.0), "row": Thing(view=rows[1]), "stats": {"a": 1}})
    assert (vars(state["agent"]), rows[1, 0], state["stats"]) == ({"weights": 1, "epsilon": 1.0}, 1, {})
