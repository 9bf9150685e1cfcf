"""Follow docs/tour.md as a reader would: write its script, apply each diff, and run each command and block."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import processes

TOUR = Path(__file__).parents[2] / "docs" / "tour.md"
FEWER_EPISODES = {"range(300)": "range(50)", "range(400)": "range(90)"}
PROGRAMS = {"python": [sys.executable], "rlstash": [sys.executable, "-m", "rlstash"]}


def apply(diff, script):
    lines = diff.splitlines(keepends=True)
    before = "".join(line[1:] for line in lines if line[0] in " -")
    after = "".join(line[1:] for line in lines if line[0] in " +")
    assert script.read_text().count(before) == 1, diff
    script.write_text(script.read_text().replace(before, after))


def run(command, shown):
    """Return what a command prints. It is killed if the page shows that, at the last line shown."""
    program, *words = shlex.split(command)
    if shown[-1] == "Killed":
        return processes.kill_at(shown[-2].partition(":")[0], *words, settled=True)
    done = subprocess.run([*PROGRAMS[program], *words], capture_output=True, text=True)
    said = done.stderr + done.stdout
    assert done.returncode == 0, said
    assert "Warning" not in said
    for line in set(shown) - {"..."}:
        assert line.split()[0] in said or line.split()[0].isdigit(), (line, said)
    return said


def test_the_tour_goes_as_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # as in an active environment
    text = TOUR.read_text()
    for many, few in FEWER_EPISODES.items():
        assert many in text
        text = text.replace(many, few)
    (_, plain), *blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    script, variables, outputs = Path("train.py"), {}, []
    script.write_text(plain)

    for language, block in blocks:
        if language == "diff":
            apply(block, script)
        elif language == "py":
            exec(block, variables)
        else:
            for session in block.split("$ ")[1:]:
                command, *shown = session.splitlines()
                outputs.append(run(command, shown))

    unbroken, _, resumed, checked, longer, listed, shown, _ = outputs
    assert "from step 20." in resumed
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert "Verdict: exact." in checked
    assert "from step 49" in longer
    assert "best" in listed
    assert "0.weight" in shown
    assert "exported" in variables
