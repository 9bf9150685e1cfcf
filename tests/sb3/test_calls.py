"""Scripts that call `learn` more than once."""

import pytest
from stable_baselines3.common import callbacks

import rlstash
from rlstash.sb3 import Resume
from sb3_runs import digest, envs, small_ppo


class Crash(Exception):
    pass


class Events(callbacks.BaseCallback):
    """Its plan is in the class, so it is no part of the state."""

    crash_at = stop_at = None

    def _on_training_start(self):
        self.first_rate = self.model.learning_rate

    def _on_step(self):
        if self.num_timesteps == Events.crash_at:
            raise Crash
        if self.num_timesteps == 10:
            self.model.learning_rate = 0.01
            self.model._setup_lr_schedule()
        self.model.ent_coef = self.first_rate
        return self.num_timesteps != Events.stop_at


def script(location, stages):
    """Each stage has a total, whether it resets the count, and the gravity of a new env."""
    model = small_ppo(envs("Pendulum-v1"), n_epochs=1)
    with rlstash.Run(location) as run:
        for total, resets, gravity in stages:
            if gravity:
                model.set_env(envs("Pendulum-v1", env_kwargs={"g": gravity}))
            model.learn(total, [Events(), Resume(run, every=16)], reset_num_timesteps=resets)
    return model.num_timesteps, model.env.envs[0].unwrapped.g, digest(model)


def crash(location, stages, step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Events, "crash_at", step)
        with pytest.raises(Crash):
            script(location, stages)


@pytest.mark.parametrize("crash_at", [24, 40, 56, 88])
@pytest.mark.parametrize(
    "stages",
    [[(32, True, None), (32, False, 2.0), (32, False, None)], [(32, True, None), (64, True, 2.0), (32, False, 5.0)]],
    ids=["going on", "a larger total"],
)
def test_stages_end_alike_wherever_they_crashed_and_a_rerun_is_quiet(tmp_path, stages, crash_at):
    unbroken = script(tmp_path / "unbroken", stages)
    assert unbroken[:2] == (96, stages[2][2] or 2.0)
    crash(tmp_path / "run", stages, crash_at)
    assert script(tmp_path / "run", stages) == unbroken
    assert script(tmp_path / "run", stages) == unbroken


@pytest.mark.parametrize(
    "stages",
    [
        [(32, True, None), (32, True, 2.0)],
        [(32, True, None), (16, True, None)],
        [(32, True, None), (32, False, None), (32, True, None)],
        [(32, True, None), (32, False, None), (64, True, None)],
    ],
    ids=["equal", "smaller", "equal to the first", "equal to the sum"],
)
def test_a_later_call_that_trains_nothing_warns(tmp_path, stages):
    with pytest.warns(rlstash.InexactWarning, match="trains nothing.*reset_num_timesteps=False"):
        script(tmp_path, stages)


def test_a_total_that_the_run_has_passed_warns_unless_it_was_once_the_runs(tmp_path):
    script(tmp_path, [(32, True, None)])
    script(tmp_path, [(64, True, None)])
    script(tmp_path, [(32, True, None)])
    with pytest.warns(rlstash.InexactWarning, match="stops at step 48, and .* is at step 64"):
        script(tmp_path, [(48, True, None)])


def test_two_calls_with_one_total_are_told_apart(tmp_path, monkeypatch):
    stages = [(96, True, None), (72, False, None)]  # the first is stopped at 24
    monkeypatch.setattr(Events, "stop_at", 24)
    unbroken = script(tmp_path / "unbroken", stages)
    crash(tmp_path / "run", stages, 60)
    assert script(tmp_path / "run", stages) == unbroken
