"""rsl_rl's runners, with observation normalisation."""

import pytest

from logged_runs import points_in, runs_in

IMPORTS = ["torch._dynamo", "rsl_rl.runners", "torch.utils.tensorboard"]
PROGRAM = "rsl_rl_training.py"


def curves(root):
    """Each call of `learn` has a file of its own, and those of one second are read in any order."""
    (folder,) = runs_in(root)
    return {tag: sorted(points) for tag, points in points_in(folder).items() if tag.startswith(("Loss", "Episode"))}


@pytest.mark.parametrize(("kind", "form"), [("recurrent", "loop"), ("sac", "steps")])
def test_a_loop_around_learn_resumes_exactly_and_logs_each_point_once(launcher, tmp_path, kind, form):
    launcher.assert_exact(tmp_path, PROGRAM, kind, form, kills=[5])
    unbroken = curves(tmp_path / "unbroken-logs")
    assert len(unbroken["Episode/distance"]) == 8
    assert curves(tmp_path / "killed-logs") == unbroken


def test_saves_from_an_iteration_callback_resume_exactly(launcher, tmp_path):
    launcher.assert_exact(tmp_path, PROGRAM, "curious", "callback", kills=[4])
