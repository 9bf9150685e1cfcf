"""skrl's agents, with their memories, preprocessors, schedulers and wrapped envs."""

import pytest

from logged_runs import points_in, runs_in

IMPORTS = ["torch._dynamo", "skrl.agents.torch.ppo", "skrl.trainers.torch", "flax.linen", "optax"]
PROGRAM = "skrl_training.py"


def curves(root):
    (folder,) = runs_in(root)
    return {tag: points for tag, points in points_in(folder).items() if "(ms)" not in tag}


@pytest.mark.parametrize(("agent", "form"), [("ppo", "by hand"), ("dqn", "by hand"), ("sac", "StepTrainer")])
def test_an_agent_resumes_exactly_and_logs_each_point_once(launcher, tmp_path, agent, form):
    launcher.assert_exact(tmp_path, PROGRAM, agent, form, kills=[23])
    unbroken = curves(tmp_path / "unbroken-logs")
    assert len(unbroken["Reward / Instantaneous reward (mean)"]) == 13
    assert curves(tmp_path / "killed-logs") == unbroken


def test_a_step_trainer_is_restored_into_one_that_has_not_stepped(launcher, tmp_path):
    outcome = launcher.run(PROGRAM, tmp_path / "run", "dqn", "restore")
    assert outcome.code == 0, outcome.stderr
    assert outcome.lines["step 1"] == outcome.lines["step 0"]


def test_a_loop_of_whole_trainings_resumes_exactly(launcher, tmp_path):
    launcher.assert_exact(tmp_path, PROGRAM, "dqn", "SequentialTrainer", kills=[3])


def test_a_save_from_inside_train_says_that_it_cannot_go_on(launcher, tmp_path):
    outcome = launcher.run(PROGRAM, tmp_path / "run", "dqn", "hook", warns="from inside")
    assert outcome.code == 0, outcome.stderr
    assert outcome.stderr.count("InexactWarning") == 1
    assert "inside SequentialTrainer.train()" in outcome.stderr
    assert "Use a StepTrainer" in outcome.stderr


def test_a_stochastic_policy_for_jax_gets_its_values_back_and_is_named(launcher, tmp_path):
    killed = launcher.run("skrl_jax_training.py", tmp_path / "run", kill_at=12, warns="skips a random key")
    resumed = launcher.run("skrl_jax_training.py", tmp_path / "run", warns="skips a random key")
    assert resumed.code == 0, resumed.stderr
    assert "models/policy' skips a random key" in killed.stderr
    assert "step 10" not in resumed.lines
    assert resumed.lines["step 11"] == killed.lines["step 11"]  # it ends with an update, which is compiled
    assert resumed.lines["step 12"] != killed.lines["step 12"]
