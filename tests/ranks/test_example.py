"""examples/ppo_torchrun.py under the real torchrun, and examples/slurm_torchrun.sh with stand-ins for Slurm."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rlstash
import torchrun
from logged_runs import shown

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = [*torchrun.COMMAND, "--nproc-per-node", 2]
BUDGET = ["--iterations", 20, "--save-every", 4, "--num-steps", 64, "--minibatches", 2, "--learning-rate", 0.003]

# Rank 0 waits for a signal after it has printed a certain iteration, so that none can come too late.
PAUSING_EXAMPLE = f"""
import os, runpy, signal
import torch.distributed as dist

# After a restart, gloo may find the dead ranks' addresses in torchrun's store, and fail.
life, join = os.environ["TORCHELASTIC_RESTART_COUNT"], dist.init_process_group
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
place = dict(rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
dist.init_process_group = lambda *args, **options: join(*args, store=dist.PrefixStore(life, store), **place, **options)
dist.distributed_c10d._get_default_store = lambda: store  # rlstash still meets the keys of the earlier life

def print_and_pause(line, **options):
    pauses = line.startswith(f"iteration {{os.environ['PAUSE']}} ") and life == "0"
    if not pauses:
        return print(line, **options)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    print(line, **options)
    os.read(reading, 1)

runpy.run_path({str(EXAMPLES / "ppo_torchrun.py")!r}, {{"print": print_and_pause}}, "__main__")
"""

# `srun` starts a task for each node, and notes their process ids, which `scancel` signals. `scontrol` shows the job as
# the file "job" has it, and notes any other request.
SLURM = {
    "srun": """
        shift; : > tasks; status=0
        for node in $(seq "$SLURM_JOB_NUM_NODES"); do "$@" & echo $! >> tasks; done
        echo started
        for task in $(cat tasks); do wait "$task" || status=$?; done
        exit "$status"
    """,
    "scancel": '[ "$2" = "${ONLY_THIS_JOB:-7}" ] && kill -s "${1#--signal=}" $(cat tasks)',
    "scontrol": 'if [ "$1" = show ]; then cat job; else echo "$@" >> requests; fi',
}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").mkdir()
    Path("examples/ppo_torchrun.py").write_text(PAUSING_EXAMPLE)


def sbatch(launcher, *args, nodes=1, shown="JobState=RUNNING", **variables):
    """Start the script as Slurm would. `launcher` is the shell code behind `torchrun`."""
    for name, text in (SLURM | {"torchrun": launcher}).items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    Path("job").write_text(shown)
    Path("requests").touch()
    with socket.create_server((torchrun.LOOPBACK, 0)) as unused:
        variables["PORT"] = str(unused.getsockname()[1])
    variables |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": str(nodes), "SLURMD_NODENAME": torchrun.LOOPBACK}
    variables["PATH"] = f"{Path.cwd()}:{os.environ['PATH']}"
    return torchrun.started(["bash", EXAMPLES / "slurm_torchrun.sh", *args], env=variables)


def wait_for(job, *beginnings):
    """Read until a line has come for each, in any order."""
    missing = set(beginnings)
    while missing:
        line = job.stdout.readline()
        assert line, job.stderr.read()
        missing = {each for each in missing if not line.startswith(each)}


def announcements(errors):
    assert "InexactWarning" not in errors
    assert "StashWarning" not in errors
    return [line for line in errors.splitlines() if line.startswith("rlstash: ")]


def test_a_job_that_is_signalled_killed_and_restarted_ends_as_an_unbroken_one():
    script = ["examples/ppo_torchrun.py", *BUDGET]
    elsewhere = ["--location", "unbroken", "--tensorboard", "unbroken-logs"]
    with torchrun.started([*TORCHRUN, *script, *elsewhere], env={"PAUSE": "never"}) as job:
        unbroken, errors = job.communicate()
    assert job.returncode == 0, errors
    assert float(unbroken.splitlines()[-2].split()[-1]) > 50  # random play scores about 22

    # Two nodes of one rank each run out of time.
    with sbatch(f'exec {shlex.join(torchrun.COMMAND)} "$@"', *BUDGET, nodes=2, PAUSE="2") as job:
        wait_for(job, "started", "iteration 2 ")
        assert set(torchrun.listening_addresses(job)) == {torchrun.LOOPBACK}
        job.send_signal(signal.SIGUSR1)
        _, errors = job.communicate()
        assert job.returncode == 0, errors
        assert torchrun.processes_of(job) == []
    assert Path("requests").read_text() == "requeue 7\n"
    saved = rlstash.open("runs/ppo-7").step
    assert saved in (2, 3)  # rank 1 may have begun the next

    # The machine is lost.
    script += ["--location", "runs/ppo-7"]
    with torchrun.started([*TORCHRUN, *script], env={"PAUSE": "10"}) as job:
        wait_for(job, "iteration 10 ")
        torchrun.kill(job)
        (line,) = announcements(job.stderr.read())
    assert line.endswith(f"from step {saved}, on 2 ranks.")

    # One rank dies, and torchrun starts both again.
    with torchrun.started([*TORCHRUN, "--max-restarts", 1, *script], env={"PAUSE": "14"}) as job:
        wait_for(job, "iteration 14 ")
        torchrun.worker(job, 1).kill()
        printed, errors = job.communicate()
    assert job.returncode == 0, errors
    assert len(announcements(errors)) == 2
    assert "iteration 4 " not in printed

    assert printed.splitlines()[-7:] == unbroken.splitlines()[-7:]
    assert shown("runs/logs") == shown("unbroken-logs")
    for rank in 0, 1:
        np.testing.assert_equal(*(rlstash.open(run, rank=rank).arrays() for run in ("runs/ppo-7", "unbroken")))


def test_the_check_finds_the_example_exact():
    command = [sys.executable, "-m", "rlstash", "check", "--steps", 4, "--", *TORCHRUN, EXAMPLES / "ppo_torchrun.py"]
    with torchrun.started([*command, *BUDGET], stderr=subprocess.STDOUT) as job:
        out, _ = job.communicate()
        assert torchrun.processes_of(job) == []
    assert "Verdict: exact." in out
    assert "on each of its 2 ranks" in out
    assert not list(Path("runs").rglob("*tfevents*"))


@pytest.mark.parametrize(
    ("event", "shown", "exits_with", "code", "requests"),
    [
        pytest.param("warning", "RUNNING PreemptTime=None", 1, 0, "requeue 7\n", id="out of time"),
        pytest.param("warning", "RUNNING PreemptTime=None", 0, 0, "", id="done just in time"),
        pytest.param("warning", "CANCELLED PreemptTime=None", 1, 1, "", id="cancelled while it saves"),
        pytest.param("steps", "RUNNING PreemptTime=2030-01-01T12:00:00", 1, 0, "requeue 7\n", id="grace"),
        pytest.param("steps", "RUNNING PreemptTime=None", 1, 1, "", id="failed"),
        pytest.param("all", "PENDING PreemptTime=None", 1, 1, "", id="preempted at once"),
    ],
)
def test_the_script_waits_for_a_slow_save_and_requeues_only_what_slurm_would_not(
    event, shown, exits_with, code, requests
):
    launcher = f"trap 'sleep 0.1; touch saved; exit {exits_with}' TERM; echo ready; while true; do sleep 0.05; done"
    with sbatch(launcher, shown=f"JobState={shown}") as job:
        wait_for(job, "started", "ready")
        if event != "steps":
            job.send_signal(signal.SIGUSR1 if event == "warning" else signal.SIGTERM)
        if event != "warning":
            os.kill(int(Path("tasks").read_text()), signal.SIGTERM)
        assert job.wait() == code
        assert Path("saved").exists()
    assert Path("requests").read_text() == requests


def test_the_script_signals_and_requeues_only_its_own_task_of_an_array():
    launcher = "trap 'exit 1' TERM; echo ready; while true; do sleep 0.05; done"
    with sbatch(launcher, SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="3", ONLY_THIS_JOB="7_3") as job:
        wait_for(job, "started", "ready")
        job.send_signal(signal.SIGUSR1)
        assert job.wait() == 0
    assert Path("requests").read_text() == "requeue 7_3\n"
