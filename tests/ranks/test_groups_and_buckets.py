"""What `ranks=` takes from a real torch job, and a job's run in a bucket."""

import datetime
import os
import signal
import socket

import numpy as np
import pytest
import torch.distributed as dist

import rlstash
from jobs import Died, torch_job
from rlstash.ranks import job


def train(run, rank, stop, kill_at=None):
    shared, own = (np.random.default_rng(seed).random(200_000) for seed in (99, rank))
    state = {"shared": shared, "own": own, "rng": np.random.default_rng(rank)}
    steps = []
    for step in run.steps(state, stop, every=1):
        shared += 1
        own[step] = state["rng"].random()
        steps.append(step)
        if step == kill_at:
            run.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    return steps[0], shared.sum(), own.sum()


def learners_without_the_actor(rank, folder):
    learners = dist.new_group([1, 2], timeout=datetime.timedelta(seconds=77))
    if rank == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in the group"):
            rlstash.Run(folder / "learners", ranks=learners)
        return train(rlstash.Run(folder / "actor", ranks=False), rank, 3)
    assert job.group_for(learners).patience == 77
    train(rlstash.Run(folder / "learners", ranks=learners), rank, 3)
    _, *unbroken = train(rlstash.Run(folder / "unbroken", ranks=learners), rank, 5)
    assert train(rlstash.Run(folder / "learners", ranks=learners), rank, 5) == (3, *unbroken)
    return unbroken


def test_a_process_group_picks_some_of_the_ranks(tmp_path):
    _, *ends = torch_job(learners_without_the_actor, 3, tmp_path)
    for place, (_, own_sum) in enumerate(ends):
        assert rlstash.open(tmp_path / "learners", rank=place).load("own").sum() == own_sum
    first_save = sum(pack.stat().st_size for pack in (tmp_path / "unbroken/packs").glob("*-00000001-*"))
    assert 2 * 1.4e6 < first_save < 3.1 * 1.6e6  # `shared` once


def with_the_store_on_rank_0(rank, location):
    """As `env://` has it without torchrun."""
    listener = socket.create_server(("127.0.0.1", 0))
    ports = [listener.getsockname()[1]]
    dist.broadcast_object_list(ports)
    dist.destroy_process_group()
    server = {} if rank else {"is_master": True, "master_listen_fd": listener.detach()}
    store = dist.TCPStore("127.0.0.1", ports[0], **server)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    del store

    run = rlstash.Run(location, ranks=True)
    if rank == 0:
        run.save(7, {})
    dist.barrier()
    dist.destroy_process_group()
    if rank == 1:
        run.save(7, {})
    run.flush()


def test_a_save_in_flight_outlives_the_process_group(tmp_path):
    torch_job(with_the_store_on_rank_0, 2, tmp_path)
    assert rlstash.open(tmp_path, rank=1).step == 7


def in_a_bucket(rank, environment, location, stop, victim=None):
    os.environ.update(environment)
    run = rlstash.Run(location, ranks=True, keep=rlstash.Keep(last=1))
    return train(run, rank, stop, kill_at=2 if rank == victim else None)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_job_goes_on_from_a_bucket(tmp_path, s3, minio, victim):
    environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    unbroken = torch_job(in_a_bucket, 2, environment, tmp_path, 5)
    ends = torch_job(in_a_bucket, 2, environment, s3, 5, victim, may_die=True)
    assert ends[victim] == -signal.SIGKILL
    assert isinstance(ends[1 - victim], Died)
    assert torch_job(in_a_bucket, 2, environment, s3, 5) == [(2, *end) for _, *end in unbroken]

    assert [each.step for each in rlstash.checkpoints(s3)] == [4]
    assert rlstash.open(s3, rank=1).load("own").sum() == unbroken[1][2]
    listing = minio.list_objects_v2(Bucket="test", Prefix=s3.removeprefix("s3://test/"))
    assert sum(each["Size"] for each in listing["Contents"]) < 2 * 3 * 1.6e6
