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


# `srun` notes its task's process id. `scontrol` shows the job as the file "job" has it, and notes any other request.
COMMANDS = {
    "srun": 'shift; echo $$ > "task-$SLURM_JOB_ID"; exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then cat job; else echo "$@" >> requests; fi',
}


@pytest.fixture
def sbatch(tmp_path):
    """Start the script as Slurm would."""
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "requests").touch()
    (tmp_path / "job").write_text("JobState=RUNNING")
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


def signal_the_step(folder, id, number):
    os.kill(int((folder / f"task-{id}").read_text()), number)


def wait_for_a_save(job, folder, after):
    while not (saved := [each.step for each in rlstash.checkpoints(folder) if each.step > after]):
        assert job.poll() is None
        time.sleep(0.02)
    return saved[-1]


def test_a_job_that_runs_out_of_time_and_is_then_killed_ends_as_an_unbroken_one(sbatch, tmp_path):
    unbroken, folder = sbatch("1"), tmp_path / "runs" / "ppo-2"

    job = sbatch("2")
    seen = wait_for_a_save(job, folder, 0)
    signal_the_step(tmp_path, "2", signal.SIGUSR1)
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


@pytest.mark.parametrize(
    ("name", "script_too", "shown", "dies_of", "code", "requests"),
    [
        pytest.param("TERM", False, "RUNNING PreemptTime=2030-01-01T12:00:00", "TERM", 0, "requeue 3\n", id="grace"),
        pytest.param("TERM", True, "PENDING PreemptTime=None", "TERM", 143, "", id="preempted at once"),
        pytest.param("TERM", True, "CANCELLED PreemptTime=2030-01-01T12:00:00", "TERM", 143, "", id="cancelled"),
        pytest.param("TERM", False, "RUNNING PreemptTime=None", "TERM", 143, "", id="killed by hand"),
        pytest.param("USR1", True, "RUNNING PreemptTime=None", "USR1", 0, "requeue 3\n", id="out of time"),
        pytest.param("USR1", True, "CANCELLED PreemptTime=None", "USR1", 138, "", id="cancelled while it saves"),
        pytest.param("USR1", False, "RUNNING PreemptTime=None", "KILL", 137, "", id="failed"),
    ],
)
def test_the_script_waits_for_a_slow_save_and_requeues_only_what_slurm_would_not(
    sbatch, tmp_path, name, script_too, shown, dies_of, code, requests
):
    program = tmp_path / "program"
    program.write_text(
        "#!/bin/sh\n"
        f"trap 'sleep 0.1; touch saved; trap - TERM USR1; kill -{dies_of} $$' TERM USR1\n"
        "echo ready\n"
        "while true; do sleep 0.05; done\n"
    )
    program.chmod(0o755)
    (tmp_path / "job").write_text("JobId=3\n   JobState=" + shown.replace(" ", "\n   "))
    job = sbatch("3", str(program))
    assert job.stdout.readline() == b"ready\n"
    number = getattr(signal, f"SIG{name}")
    if script_too:
        job.send_signal(number)
    signal_the_step(tmp_path, "3", number)
    assert job.wait() == code
    assert (tmp_path / "saved").exists()
    assert (tmp_path / "requests").read_text() == requests


def test_the_script_requeues_only_its_own_task_of_an_array(sbatch, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "3")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "5")
    program = tmp_path / "program"
    program.write_text("#!/bin/sh\nkill -USR1 $$\n")
    program.chmod(0o755)
    assert sbatch("3", str(program)).wait() == 0
    assert (tmp_path / "requests").read_text() == "requeue 3_5\n"
