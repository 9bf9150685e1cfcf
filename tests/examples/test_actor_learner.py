import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "actor_learner.py"


def test_every_checkpoint_is_scored_and_the_best_is_found(tmp_path):
    command = [sys.executable, EXAMPLE, "--location", tmp_path, "--generations", "5", "--eval-episodes", "2"]
    *evaluated, best = (line.split() for line in subprocess.check_output(command, text=True).splitlines())
    assert [line[1] for line in evaluated] == ["0", "1", "2", "3", "4"]
    assert int(best[3]) == max(int(line[3]) for line in evaluated) > 100
