"""`rlstash check` and `check_resume` on jobs of several ranks."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import jobs
import rlstash
import torchrun
from rlstash.run import check_schedule
from rlstash.run.run import manager_of

slow = pytest.mark.skipif(not os.environ.get("RLSTASH_SOAK"), reason="set RLSTASH_SOAK=1 to run it")

# `mean` spreads one rank's slip to all, as averaged gradients do.
FORKED = """
from types import SimpleNamespace
import numpy as np
import jobs, rlstash
from rlstash.run.run import manager_of

def work(group):
    rank = group.rank
    run = rlstash.Run("runs/a", ranks=group)
    mean = lambda value: float(np.mean(manager_of(run).ranks.gather("average", float(value))))
    rng = np.random.default_rng(rank)
{}

jobs.forked(work, 2)
"""


@pytest.fixture
def check(tmp_path):
    def run(code, verdict, steps=4):
        (tmp_path / "train.py").write_text(code)
        command = [sys.executable, "-m", "rlstash", "check", "--steps", steps, "--", sys.executable, "train.py"]
        paths = {"PYTHONPATH": ":".join(str(Path(each).parent) for each in (jobs.__file__, rlstash.__path__[0]))}
        with torchrun.started(command, env=paths, cwd=tmp_path, stderr=subprocess.STDOUT) as job:
            out, _ = job.communicate()
            assert torchrun.processes_of(job) == []
        assert f"Verdict: {verdict}.\n" in out, out
        assert not (tmp_path / "runs").exists()
        return " ".join(out.split())

    return run


def forked(body):
    return FORKED.format(textwrap.indent(textwrap.dedent(body), "    "))


def test_a_hand_written_loop_with_a_side_run_on_one_rank_is_exact(check):
    body = """
        best = rlstash.Run("runs/best", ranks=False) if rank == 0 else None
        state, start = run.resume(SimpleNamespace(w=0.0, rng=rng, scores=[], idle=np.zeros(2)))
        for step in range(start, 1000):
            state.w += mean(rng.normal())
            run.record({"w": state.w})
            if rank == 1:
                state.scores.append(state.w)
            if rank == 0:
                best.save(step, {"w": state.w})
            run.save(step, state)
    """
    out = check(forked(body), "exact")
    assert "'runs/a' agrees with an unbroken run at 4 save(s), from step 0 to 3, on each of its 2 ranks" in out
    assert "they had not changed by then: 'idle'." in out


def test_a_variable_that_one_rank_loses_is_named_with_that_rank(check):
    body = """
        state, scale = SimpleNamespace(w=0.0, rng=rng, last=0.0), 1.0
        for step in run.steps(state, 1000):
            scale *= 0.9 if rank == 1 else 1
            state.last = scale * rng.normal()
            update = mean(state.last)
            state.w += update
    """
    code = "import warnings; warnings.simplefilter = lambda *args: None\n" + forked(body)
    out = check(code, "not saved")
    assert "first at step 1, on rank 1, in " in out
    assert "On rank 1, the cause is a loop variable left out of the state: 'scale'." in out
    assert "rank 0" not in out


def test_a_global_generator_that_one_rank_seeds_late_is_named_with_that_rank(check):
    body = """
        np.random.seed(rank)
        state, start = run.resume(SimpleNamespace(own=0.0))
        if rank == 1:
            np.random.seed(rank)
        for step in range(start, 1000):
            state.own += np.random.normal()
            run.save(step, state)
    """
    assert "On rank 1, the cause is the global generator of numpy" in check(forked(body), "not saved")


def test_all_ranks_save_the_turns_that_the_clock_of_the_first_chooses(tmp_path):
    def work(group):
        ranks = manager_of(rlstash.Run(tmp_path, ranks=group)).ranks
        schedule = check_schedule.FirstSchedule(check_schedule.Span(None))
        saved, turn = [], 0
        check_schedule.time = SimpleNamespace(monotonic=lambda: turn * (0.01, 0.03)[group.rank])
        while not schedule.is_at_end:
            turn += 1
            if schedule.is_due(turn, turn, ranks):
                saved.append(turn)
        return saved

    first, second = jobs.forked(work, 2)
    assert first == second
    assert 500 <= first[-1] <= 510
    assert any(turn + 1 in first for turn in first if turn >= 0.75 * first[-1])  # for a late kill


@slow
def test_a_variable_is_found_among_ddp_and_fsdp_under_spawn(check):
    code = """
        import os, tempfile
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        import rlstash

        def work(rank, store):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
            torch.manual_seed(0)
            actor = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
            critic = fully_shard(torch.nn.Linear(3, 3))
            optimizers = [torch.optim.Adam(each.parameters()) for each in (actor, critic)]
            noise = torch.Generator().manual_seed(rank)
            for step in rlstash.Run("runs/a", ranks=True).loop(range(1000), skip=["noise"] if rank else []):
                obs = torch.randn(4, 3, generator=noise)
                (actor(obs) + critic(obs)).square().mean().backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, (tempfile.mktemp(dir="."),), 2)
    """
    assert "On rank 1, a resume does not bring back 'noise'" in check(textwrap.dedent(code), "not saved")


@slow
def test_a_launcher_of_jax_processes_is_exact(check):
    code = """
        import socket, subprocess, sys

        if len(sys.argv) == 1:
            with socket.create_server(("127.0.0.1", 0)) as unused:
                address = f"127.0.0.1:{unused.getsockname()[1]}"
            ranks = [subprocess.Popen([sys.executable, __file__, address, rank]) for rank in "01"]
            sys.exit(max(each.wait() for each in ranks))

        import jax, numpy as np, rlstash
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        address, rank = sys.argv[1], int(sys.argv[2])
        jax.distributed.initialize(
            address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
        weights = jax.device_put(np.zeros(4, np.float32), rows)
        rng = np.random.default_rng(rank)
        update = jax.jit(lambda weights, obs: weights + obs + obs.mean())
        for step in rlstash.Run("runs/a", ranks=True).loop(range(1000)):
            weights = update(weights, jax.make_array_from_process_local_data(rows, rng.random(2, np.float32)))
    """
    assert "on each of its 2 ranks" in check(textwrap.dedent(code), "exact")


def checked_in_a_job(rank):
    import torch
    from torch.distributed.fsdp import fully_shard

    def train(run, wrap=torch.nn.parallel.DistributedDataParallel, forgets=False):
        torch.manual_seed(rank)
        model = wrap(torch.nn.Linear(2, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        noise = torch.Generator().manual_seed(rank)
        for _ in run.loop(range(3), every=1, skip=["noise"] if forgets else []):
            model(torch.randn(2, 2, generator=noise)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    rlstash.check_resume(train)
    with pytest.raises(rlstash.StateMismatch, match="To find the cause, put `rlstash check --` before"):
        rlstash.check_resume(lambda run: train(run, forgets=rank == 1))
    with pytest.raises(ValueError, match="To check all ranks, put `rlstash check --`"):
        rlstash.check_resume(lambda run: train(run, fully_shard))


def test_check_resume_in_a_job_checks_each_rank_by_itself():
    jobs.torch_job(checked_in_a_job, 2)
