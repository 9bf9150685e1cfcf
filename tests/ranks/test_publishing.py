"""Several ranks publish as one learner, and update as one actor."""

import copy
import os
import signal
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rlstash
from jax_jobs import Call, JaxJobs
from jobs import forked, torch_job
from joint_runs import rows_of
from publishing import Learner, assert_same_bits, pack_reads
from rlstash.commands.copying import copy as copy_run
from rlstash.commands.upkeep import gc, verify
from rlstash.storage import Folder
from rlstash.store.linking import MERGE_EVERY
from runs import disk, files, flip, steps_of

STEPS = range(MERGE_EVERY + 3)
SHAPES = {"first": (301, 200), "second": (200, 100)}
MODEL_BYTES = 2 * 256 * (301 + 200)


def plain(seed):
    """The rows of its first layer do not go evenly into two."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 301), nn.Linear(200, 256))


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def by_rows(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh())


def by_columns(model):
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh(), {"0": RowwiseParallel(), "1": RowwiseParallel()})


def replicated(model):
    return nn.parallel.DistributedDataParallel(model)


def nudge(model):
    """The same on all ranks, however the weights are cut."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 4e-5)


def assert_has_weights_of(actor, learner):
    whole = {name: getattr(each, "full_tensor", each.detach)() for name, each in actor.state_dict().items()}
    torch.testing.assert_close(whole, dict(copy.deepcopy(learner).bfloat16().state_dict()), rtol=0, atol=0)


def publish_and_update(location, layout, actors_layout):
    learner, reference = layout(plain(0)), plain(0)
    actors = [plain(1).bfloat16(), actors_layout(plain(2).bfloat16())]
    followers = [rlstash.follow(location) for _ in actors]
    with rlstash.Run(location, ranks=True) as run:
        for step in STEPS:
            nudge(learner)
            nudge(reference)
            run.publish(step, learner, dtype="bfloat16")
            run.flush()
            for follower, actor in zip(followers, actors, strict=True):
                with pack_reads() as sizes:
                    assert follower.update(actor).step == step
                assert 0 < sum(sizes) < (MODEL_BYTES / 40 if step else 1.1 * MODEL_BYTES)
                assert_has_weights_of(actor, reference)
    for actor in plain(3).bfloat16(), actors_layout(plain(3).bfloat16()):
        rlstash.follow(location).update(actor)
        assert_has_weights_of(actor, reference)


def publish_each_layout(rank, folder):
    publish_and_update(folder / "fsdp", by_rows, by_columns)
    publish_and_update(folder / "tensor parallel", by_columns, by_rows)
    publish_and_update(folder / "ddp", replicated, by_rows)
    with pytest.warns(rlstash.InexactWarning, match="one of 2 ranks"):
        apart = rlstash.Run(folder / f"apart {rank}")
    for layout in by_rows, by_columns:
        with pytest.raises(rlstash.UnsupportedState, match=r"cannot publish '0\.weight'.*ranks=True"):
            apart.publish(0, layout(plain(0)), dtype="bfloat16")


def test_torch_learners_and_actors_of_any_layout(tmp_path):
    pytest.importorskip("torch.distributed.fsdp._fully_shard")
    torch_job(publish_each_layout, 2, tmp_path)
    model = plain(0)
    with rlstash.Run(tmp_path / "alone") as run:
        for step in STEPS:
            nudge(model)
            run.publish(step, model, dtype="bfloat16")
    assert disk(tmp_path / "ddp" / "packs") == disk(tmp_path / "alone" / "packs")
    for name in "fsdp", "tensor parallel", "ddp":
        assert disk(tmp_path / name / "packs") < 1.2 * MODEL_BYTES
        assert verify(str(tmp_path / name)).findings == []
        rlstash.follow(tmp_path / name).update(actor := plain(1).bfloat16())
        assert_has_weights_of(actor, model)
    assert steps_of(tmp_path / "apart 0") == []


def test_a_jax_learner_and_actors_of_any_layout(tmp_path):
    call = Call(Path(__file__).parent / "programs" / "jax_publishing.py", "publish_and_update", tmp_path, STEPS)
    devices = 1 if version("jax").startswith("0.4.") else 2  # there, gloo hangs with several in a process
    with JaxJobs(["pytest"]) as jobs:
        expected, _ = jobs.run(call, 2, devices)
    assert_same_bits(rlstash.open(tmp_path / "run").load(), expected)
    assert disk(tmp_path / "run" / "packs") < 1.3 * sum(each.nbytes for each in expected.values())
    assert verify(str(tmp_path / "run")).findings == []


def weights_at(step, seed=0):
    learner = Learner(SHAPES, seed)
    for _ in range(step + 1):
        learner.step()
    return learner


def held(step, rank):
    """One array is cut in two, and both ranks have the other."""
    weights = weights_at(step).weights
    return weights | {"first": rows_of(weights["first"], rank, 2)}


def publish(run, step, weights, dtype="bfloat16"):
    run.publish(step, weights, dtype=dtype)
    run.flush()


def assert_ranks_read(location, step):
    for rank in range(2):
        assert_same_bits(rlstash.open(location, step, rank=rank).load(), weights_at(step).cast())


def assert_no_file_is_spare(location):
    gc(str(location))
    needed = {pack for each in rlstash.checkpoints(location) for pack in each._reader.stored.head.packs}
    assert {name for name in files(location) if name.startswith("packs/")} == needed


def test_ranks_may_be_equal_then_differ_then_be_equal_again(tmp_path):
    """While they differ, it is first rank 1 that leaves the common path, and then rank 0."""
    apart = dict.fromkeys(range(3, 10), 1) | dict.fromkeys(range(13, 16), 0)

    def learner_of(step, rank):
        return weights_at(step + 3 * (apart.get(step) == rank))

    def work(group):
        follower, target = rlstash.follow(tmp_path), weights_at(0).blank()
        with rlstash.Run(tmp_path, ranks=group, keep=rlstash.Keep(last=1)) as run:
            for step in range(20):
                publish(run, step, learner_of(step, group.rank).weights)
                checkpoint = rlstash.open(tmp_path, rank=group.rank)
                assert_same_bits(checkpoint.load(), learner_of(step, group.rank).cast())
                with pack_reads() as sizes:
                    follower.update(target)
                assert_same_bits(target, learner_of(step, 0).cast())
                assert step == 0 or sum(sizes) < weights_at(0).nbytes / 30, (step, sizes)

    forked(work, 2)
    assert_no_file_is_spare(tmp_path)
    assert not list(tmp_path.glob("packs/*rank1*"))


def link_on(location, rank, path):
    contents = rlstash.open(location, rank=rank)._reader.stored.body.contents
    chunk = next(blob.chunks[0] for blob in contents.blobs if blob.path.startswith(path))
    patch = contents.chain_of(chunk).links[-1].patch
    return Path(location, contents.pack_names()[patch.pack]), patch.offset


@pytest.mark.parametrize(("owner", "path"), [(1, "first"), (0, "second")], ids=["its own", "lent"])
def test_damage_to_a_link_of_one_rank_is_named_and_healed(tmp_path, owner, path):
    def work(group):
        follower, target = rlstash.follow(tmp_path), weights_at(0).blank()
        with rlstash.Run(tmp_path, ranks=group) as run:
            for step in range(3):
                publish(run, step, held(step, group.rank))
            if group.rank != owner:
                return publish(run, 3, held(3, group.rank))
            pack, offset = link_on(tmp_path, 1, path)
            flip(pack, offset + 9)
            with pytest.raises(rlstash.CorruptCheckpoint, match=f"{path}.* is damaged: packs/{pack.name}"):
                follower.update(target)
            assert not any(value.any() for value in target.values())
            with pytest.warns(rlstash.DamageWarning, match=pack.name):
                publish(run, 3, held(3, group.rank))
            assert follower.update(target).step == 3
            assert_same_bits(target, weights_at(3).cast())

    forked(work, 2)
    assert_ranks_read(tmp_path, 3)
    assert not list(tmp_path.glob("rlstash-damaged/*"))
    assert {each.step for each in verify(str(tmp_path)).findings} == {2}


@pytest.mark.parametrize("victim", [0, 1])
def test_a_publish_that_fails_on_one_rank_is_absent_and_the_next_is_right(tmp_path, victim):
    full_disk = rlstash.StorageError("The disk is full")
    failing = {2: "write", 4: "cast", MERGE_EVERY + 2: "write"}  # the last would have been a merge

    def fail(run, step, rank):
        weights, create = held(step, rank), Folder.create

        def create_no_pack(self, name, *args, **options):
            if rank == victim and name.startswith("packs/"):
                raise full_disk
            return create(self, name, *args, **options)

        if failing[step] == "cast":
            weights["second"][-1, -1] = 1e9 if rank == victim else 0
            publish(run, step, weights, dtype="float16")
        else:
            with mock.patch.object(Folder, "create", create_no_pack):
                publish(run, step, weights)

    def work(group):
        follower, target = rlstash.follow(tmp_path), weights_at(0).blank()
        with rlstash.Run(tmp_path, ranks=group) as run:
            for step in range(MERGE_EVERY + 5):
                if step in failing:
                    with pytest.raises(rlstash.Error, match=r"The disk is full|too large for float16"):
                        fail(run, step, group.rank)
                    continue
                publish(run, step, held(step, group.rank))
                assert follower.update(target).step == step
                assert_same_bits(target, weights_at(step).cast())

    forked(work, 2)
    assert steps_of(tmp_path) == [step for step in range(MERGE_EVERY + 5) if step not in failing]
    for step in steps_of(tmp_path):
        assert_ranks_read(tmp_path, step)
    assert_no_file_is_spare(tmp_path)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_that_dies_in_a_publish_and_then_cp_verify_and_gc(tmp_path):
    location = tmp_path / "run"

    def work(group, steps, dies_at=None):
        with rlstash.Run(location, ranks=group, keep=rlstash.Keep(last=2, every=5)) as run:
            for step in steps:
                if step == dies_at and group.rank == 1:
                    mock.patch("rlstash.store.outgoing.Outgoing.make_durable", die).start()
                publish(run, step, held(step, group.rank))

    assert forked(work, 2, range(4), 3, may_die=True) == [1, -signal.SIGKILL]
    assert steps_of(location) == [0, 1, 2]
    forked(work, 2, range(2, 13))
    copy_run(location, tmp_path / "copy")
    copy_run(f"{location}@12", tmp_path / "one")
    assert steps_of(tmp_path / "copy") == [0, 5, 10, 11, 12]
    for place in location, tmp_path / "copy", tmp_path / "one":
        assert_no_file_is_spare(place)
        assert verify(str(place)).findings == []
        for step in steps_of(place):
            assert_ranks_read(place, step)
    assert disk(tmp_path / "copy") < 1.1 * disk(location)
