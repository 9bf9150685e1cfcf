"""What another release saved is restored, or refused in clear words. Stand-ins play the releases that are not here."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest

import rlstash
from gym_releases import BEFORE_1
from rlstash.tree.adapters.mujoco import Model

BALL = '<mujoco><worldbody><body><freejoint/><geom size=".1"/></body></worldbody></mujoco>'


def save(folder, value):
    with rlstash.Run(folder) as run:
        run.save(0, {"value": value})


def restore(folder, value):
    rlstash.open(folder).restore({"value": value})


def save_model(folder, monkeypatch, **fields):
    get = Model.get
    with monkeypatch.context() as patch:
        patch.setattr(Model, "get", lambda self, model: get(self, model) | {"retired": np.zeros(2)} | fields)
        save(folder, mujoco.MjModel.from_xml_string(BALL))


def test_a_mujoco_field_that_is_gone_does_no_harm(tmp_path, monkeypatch):
    save_model(tmp_path, monkeypatch, body_mass=np.array([0.0, 7.0]))
    model = mujoco.MjModel.from_xml_string(BALL)
    restore(tmp_path, model)
    assert model.body_mass[1] == 7


@pytest.mark.parametrize(("name", "stored"), [("geom_type", np.array([5], np.int32)), ("geom_size", np.ones((1, 4)))])
def test_a_mujoco_field_that_was_renumbered_or_reshaped_is_refused(name, stored, tmp_path, monkeypatch):
    save_model(tmp_path, monkeypatch, **{name: stored})
    with pytest.raises(rlstash.StateMismatch, match=f"another release.*its {name} does not fit"):
        restore(tmp_path, mujoco.MjModel.from_xml_string(BALL))


def test_a_vector_env_from_the_other_side_of_gymnasium_1_is_refused(tmp_path):
    saved, target = (gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")]) for _ in range(2))
    if BEFORE_1:
        saved._autoreset_envs = np.zeros(1, bool)
    else:
        del saved._autoreset_envs
    save(tmp_path, saved)
    with pytest.raises(rlstash.StateMismatch, match="the step at which vector environments reset"):
        restore(tmp_path, target)


def test_the_vector_envs_of_gym(tmp_path):
    sync, workers = (type(name, (), {"__module__": "gym.vector"}) for name in ("SyncVectorEnv", "AsyncVectorEnv"))
    envs, other = sync(), sync()
    vars(envs).update(_actions=iter([]), observations=[1])
    save(tmp_path / "sync", envs)
    restore(tmp_path / "sync", other)
    assert other.observations == [1]
    with pytest.raises(rlstash.UnsupportedState, match=r"Use gym\.vector\.SyncVectorEnv, or Gymnasium"):
        save(tmp_path / "async", workers())
