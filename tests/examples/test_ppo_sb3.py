import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rlstash

ROOT = Path(__file__).parents[2]
TOTAL = 8192  # enough timesteps that a signal from here comes seconds before the end
BUDGET = ["--total-timesteps", str(TOTAL), "--every", "256", "--num-steps", "64"]


@pytest.fixture
def sbatch(tmp_path):
    """Start the script as Slurm would, with an `scontrol` that notes its arguments."""
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/requests"\n')
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "requests").touch()
    jobs = []

    def start(id, python=sys.executable):
        env = os.environ | {"SLURM_JOB_ID": id, "PYTHON": python, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = ["bash", "examples/slurm.sh", *BUDGET]
        jobs.append(subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, start_new_session=True))
        return jobs[-1]

    yield start
    for job in jobs:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
        job.stdout.close()
        job.wait()


def wait_for_a_save(job, folder, after):
    while not (saved := [each.step for each in rlstash.checkpoints(folder) if each.step > after]):
        assert job.poll() is None
        time.sleep(0.02)
    return saved[-1]


def test_a_job_that_runs_out_of_time_and_is_then_killed_ends_as_an_unbroken_one(sbatch, tmp_path):
    unbroken, folder = sbatch("1"), tmp_path / "runs" / "ppo-2"

    job = sbatch("2")
    seen = wait_for_a_save(job, folder, 0)
    job.send_signal(signal.SIGUSR1)
    assert job.wait() == 0
    assert (tmp_path / "requests").read_text() == "requeue 2\n"
    step = rlstash.open(folder).step
    assert seen <= step < TOTAL

    job = sbatch("2")
    wait_for_a_save(job, folder, step)
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    assert rlstash.open(folder).step < TOTAL

    lines = sbatch("2").communicate()[0].decode().splitlines()
    assert lines[0].startswith(f"step {TOTAL}, digest ")
    assert lines == unbroken.communicate()[0].decode().splitlines()
    assert float(lines[1].rpartition(" ")[2]) > 50  # random play scores about 22
    assert (tmp_path / "requests").read_text() == "requeue 2\n"


@pytest.fixture
def slow_to_save(tmp_path):
    """A stand-in for the training that answers a signal with a slow save and a failure."""
    program = tmp_path / "program"
    program.write_text(
        "#!/bin/sh\n"
        "trap 'sleep 0.2; touch saved; exit 7' TERM USR1\n"
        "touch started; echo ready\n"
        "while true; do sleep 0.05; done\n"
    )
    program.chmod(0o755)
    return str(program)


def test_the_script_waits_out_a_sigterm_and_requeues_neither_that_nor_a_failure(sbatch, slow_to_save, tmp_path):
    for number in signal.SIGTERM, signal.SIGUSR1:
        job = sbatch("3", slow_to_save)
        assert job.stdout.readline() == b"ready\n"
        job.send_signal(number)
        assert job.wait() == 7
        (tmp_path / "saved").unlink()
    assert (tmp_path / "requests").read_text() == ""


@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_a_signal_that_comes_just_as_the_training_starts_reaches_it(sbatch, slow_to_save, tmp_path, monkeypatch, name):
    # Bash runs this trap before each command, so the signal lands before the first one that follows the start.
    (tmp_path / "hook").write_text(
        f"signal_once() {{ until [ -e started ]; do sleep 0.01; done; sent=true; kill -{name} $$; }}\n"
        """trap '[ -z "${!:-}" ] || ${sent:-false} || signal_once' DEBUG\n"""
    )
    monkeypatch.setenv("BASH_ENV", str(tmp_path / "hook"))
    assert sbatch("4", slow_to_save).wait(60) == 7
    assert (tmp_path / "saved").exists()


def test_a_signal_that_the_training_missed_is_repeated_and_a_late_warning_requeues_no_cancelled_job(sbatch, tmp_path):
    program = tmp_path / "program"
    program.write_text("#!/bin/sh\ntrap 'trap - TERM; echo missed' TERM\necho ready\nwhile true; do sleep 0.05; done\n")
    program.chmod(0o755)
    job = sbatch("5", str(program))
    assert job.stdout.readline() == b"ready\n"
    job.send_signal(signal.SIGTERM)
    assert job.stdout.readline() == b"missed\n"
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) == 128 + signal.SIGTERM
    assert (tmp_path / "requests").read_text() == ""
