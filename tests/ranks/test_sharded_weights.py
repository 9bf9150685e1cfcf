"""`load_weights` and pools, with models that lie on several ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rlstash
from jobs import torch_job
from rlstash.storage.folder import Folder

fsdp = pytest.importorskip("torch.distributed.fsdp._fully_shard")


def plain(seed, actions=2):
    """Its rows do not go evenly into three, and the last rank has none of the head's."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 5), nn.LayerNorm(5), nn.Linear(5, actions))
    model[2].register_buffer("count", torch.tensor(seed))
    model[0].weight.data = model[0].weight.data.t().contiguous().t() if seed == 1 else model[0].weight.data
    return model


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))


def fully_sharded(model):
    return fsdp.fully_shard(model, mesh=mesh())


def after_a_rollout(model):
    with torch.no_grad():
        fully_sharded(model)(torch.ones(1, 6))
    return model


def tensor_parallel(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "1": RowwiseParallel()})


def whole(model):
    state = model.state_dict()
    return {name: (each.full_tensor() if hasattr(each, "full_tensor") else each) for name, each in state.items()}


def assert_same(model, expected):
    x = torch.ones(1, 6)
    with torch.no_grad():  # first, since `state_dict` would free any stale copies
        torch.testing.assert_close(model(x), expected(x))
    torch.testing.assert_close(whole(model), dict(expected.state_dict()), rtol=0, atol=0)


def save_sharded(rank, folder):
    with rlstash.Run(folder / "by two", ranks=True) as run:
        run.save(0, {"model": fully_sharded(plain(2))})


def load_from_everywhere(rank, folder):
    pool = rlstash.Pool(folder / "pool")
    sources = [
        (1, plain(1).state_dict()),
        (1, folder / "file.pt"),
        (1, folder / "by one"),
        (1, pool["one"]),
        (2, folder / "by two"),
    ]
    for shard in fully_sharded, after_a_rollout, tensor_parallel:
        for seed, source in sources:
            model = shard(plain(0))
            assert len(rlstash.load_weights(model, source).loaded) == 9
            assert_same(model, plain(seed))
        model = shard(plain(0))
        rlstash.load_weights(model, shard(plain(3)).state_dict())
        assert_same(model, plain(3))

        slot = pool.slot(shard(plain(0)))
        for name, seed in ("one", 1), ("two", 2), ("one", 1):
            assert_same(slot.load(name), plain(seed))
        with pytest.raises(rlstash.StateMismatch, match="gather it on every rank first"):
            pool.add(model, name="a part")
    assert "a part" not in pool
    check_options()
    check_reads_a_third(rank, folder)


def check_options():
    narrow = plain(1).double().state_dict()
    model = fully_sharded(plain(0, actions=4))
    with pytest.raises(rlstash.StateMismatch, match=r"'3\.weight' is sharded.*overlap"):
        rlstash.load_weights(model, narrow, mismatch=lambda name, stored, current: current)
    expected = plain(0, actions=4)
    assert_same(model, expected)
    for target in model, expected:
        rlstash.load_weights(target, narrow, mismatch="overlap", skip=["1.*"])
    assert_same(model, expected)

    def fail_once(module, keys):
        handle.remove()
        raise RuntimeError("It does not like these.")

    handle = model.register_load_state_dict_post_hook(fail_once)
    with pytest.raises(RuntimeError, match="does not like"):
        rlstash.load_weights(model, plain(5, actions=4).state_dict())
    assert_same(model, expected)


def check_reads_a_third(rank, folder):
    model = fully_sharded(nn.Linear(1000, 900))
    with mock.patch.object(Folder, "read_into", autospec=True, side_effect=Folder.read_into) as read_into:
        rlstash.load_weights(model, folder / "large")
    sizes = [target.nbytes for call in read_into.call_args_list for target in call.args[3]]
    assert 1_000_000 < sum(sizes) < 1_500_000  # of 3.6 MB


def test_a_sharded_model_takes_weights_from_any_source(tmp_path):
    torch.save(plain(1).state_dict(), tmp_path / "file.pt")
    for name, model in ("by one", plain(1)), ("large", nn.Linear(1000, 900)):
        with rlstash.Run(tmp_path / name) as run:
            run.save(0, {"model": model})
    torch_job(save_sharded, 2, tmp_path)
    pool = rlstash.Pool(tmp_path / "pool")
    pool.add(plain(1), name="one")
    pool.add(tmp_path / "by two", name="two")
    torch_job(load_from_everywhere, 3, tmp_path)
