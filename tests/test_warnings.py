"""Warnings have classes, and point at the user's own line."""

import ast
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import processes
import rlstash
from runs import state_at, write

WARNS = """\
import rlstash
def train(location):
    return list(rlstash.Run(location, config={"lr": 2}).steps({"x": 1}, 2))
"""


@pytest.fixture
def location(tmp_path):
    with rlstash.Run(tmp_path / "run", config={"lr": 1}) as run:
        run.save(0, {"x": 1})
    return tmp_path / "run"


def run_script(tmp_path, script, location):
    """Run a script beside an installed package `trainer`, and return the first line of stderr."""
    installed = tmp_path / "site-packages"
    installed.mkdir()
    (installed / "trainer.py").write_text(WARNS + "if __name__ == '__main__':\n    train('run')\n")
    (tmp_path / "script.py").write_text(
        f"import sys\nsys.path.append({str(installed)!r})\nimport trainer\ntrainer.train({str(location)!r})\n"
    )
    done = subprocess.run([sys.executable, tmp_path / script], cwd=tmp_path, capture_output=True, text=True, check=True)
    return done.stderr.splitlines()[0]


def test_a_warning_points_past_libraries_at_the_script(tmp_path, location):
    line = run_script(tmp_path, "script.py", location)
    assert line.startswith(f"{tmp_path}/script.py:4: StashWarning: The config differs")


def test_a_warning_points_at_the_nearest_caller_if_all_code_is_installed(tmp_path, location):
    line = run_script(tmp_path, "site-packages/trainer.py", location)
    assert line.startswith(f"{tmp_path}/site-packages/trainer.py:3: StashWarning: The config differs")


def test_one_class_can_be_made_an_error_while_another_is_ignored(tmp_path):
    write(tmp_path, [1, 2], global_rng=False)
    max((tmp_path / "control").glob("*.manifest")).write_bytes(b"cut")
    with warnings.catch_warnings(record=True, action="always") as seen, rlstash.Run(tmp_path) as run:
        warnings.simplefilter("error", rlstash.InexactWarning)
        with pytest.raises(rlstash.InexactWarning, match="no global generators"):
            run.resume(state_at(0))
        warnings.simplefilter("ignore", rlstash.InexactWarning)
        assert run.resume(state_at(0))[1] == 2
    assert [(each.category, each.filename) for each in seen] == [(rlstash.DamageWarning, __file__)]


def test_a_warning_that_a_test_does_not_expect_fails_it(location):
    with pytest.raises(rlstash.StashWarning), rlstash.Run(location, config={"lr": 2}) as run:
        run.resume({"x": 1})


def test_a_warning_in_a_tests_process_fails_it_unless_it_is_expected(location):
    resume = "rlstash.Run(sys.argv[1], config={'lr': 2}).resume({'x': 1})"
    for code in resume, f"import threading; threading.Thread(target=lambda: {resume}).start()":
        with pytest.raises(AssertionError, match="StashWarning: The config differs"):
            processes.run(code, location)
    processes.run(resume, location, warns="config differs")
    with pytest.raises(AssertionError, match="No warning matches"):
        processes.run("", warns="config differs")


def test_every_warning_goes_through_one_function():
    package = Path(rlstash.__file__).parent
    direct = [
        path.name
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "warnings.warn"
    ]
    assert direct == ["errors.py"]
