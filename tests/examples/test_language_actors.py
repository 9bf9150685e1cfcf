import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from statistics import median

import rlstash

EXAMPLE = Path(__file__).parents[2] / "examples" / "language_actors.py"
NAMES = ["actor 0", "actor 1", "learner"]


def test_each_process_is_killed_and_the_actors_end_with_the_learners_bits(tmp_path):
    command = [sys.executable, EXAMPLE, "--location", tmp_path, "--steps", "14", "--save-every", "2"]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}  # so that each line is written in one piece
    printed = subprocess.check_output(command, text=True, env=environment)
    assert sorted(re.findall(r"^(.*) was killed", printed, re.MULTILINE)) == NAMES

    example = runpy.run_path(str(EXAMPLE))
    model = rlstash.open(tmp_path / "learner").restore(example["LanguageModel"](), "model").bfloat16()
    ends = re.findall(r"^(.*) ends with weights (\w+)", printed, re.MULTILINE)
    assert sorted(ends) == [(name, example["digest"](model)) for name in NAMES]

    steps, shares = zip(*re.findall(r"^step (\d+) wrote .* ([\d.]+)% of", printed, re.MULTILINE), strict=True)
    assert set(map(int, steps)) == set(range(15))
    assert steps.count("0") == 1, "the learner began anew"
    assert 0 < median(map(float, shares)) < 5
