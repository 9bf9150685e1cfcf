"""torch's distributed checkpoints, as torch writes them, whole and broken."""

import dataclasses
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import rlstash
from jobs import torch_job
from rlstash import CorruptCheckpoint, DamageWarning, StashWarning, UnsupportedFormat
from rlstash.storage import locate

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
WEIGHT = torch.arange(20.0).reshape(4, 5)


def save(folder, state=None, **options):
    dcp.save(state or {"w": WEIGHT}, no_dist=True, storage_writer=dcp.FileSystemWriter(folder, **options))
    return folder


def edit(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 1))


def save_sharded(rank, folder):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (3,))
    net = fully_shard(model(), mesh=mesh)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(5)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(net, optimizer)
    state = {"model": weights, "optim": moments, "columns": distribute_tensor(WEIGHT, mesh, [Shard(1)])}
    state[f"rank{rank}"] = {"seen": [rank]}
    dcp.save(state, checkpoint_id=f"{folder}/step-5")
    dcp.async_save(state, checkpoint_id=f"{folder}/step-10").result()
    dcp.save(state, checkpoint_id=f"{folder}/../apart", use_collectives=False)
    weights, moments = get_state_dict(net, optimizer, options=StateDictOptions(full_state_dict=True))
    return {name: each.numpy() for name, each in weights.items()}, moments["state"]["0.weight"]["exp_avg"].numpy()


def test_uneven_and_empty_shards_of_three_ranks(tmp_path):
    root = tmp_path / "outputs" / "checkpoint"
    weights, moment = torch_job(save_sharded, 3, str(root))[0]
    assert [each.step for each in rlstash.checkpoints(root)] == [5, 10]
    for checkpoint in rlstash.checkpoints(root):
        state = checkpoint.load()
        np.testing.assert_equal(state["model"], weights)
        np.testing.assert_equal(state["optim"]["state"]["0.weight"]["exp_avg"], moment)
        np.testing.assert_equal(state["columns"], WEIGHT.numpy())
        assert state["optim"]["param_groups"][0]["betas"] == (0.9, 0.999)
        assert [state[f"rank{rank}"] for rank in range(3)] == [{"seen": [rank]} for rank in range(3)]
    net = model()
    rlstash.load_weights(net, root)
    np.testing.assert_equal({name: each.numpy() for name, each in net.state_dict().items()}, weights)
    with pytest.raises(UnsupportedFormat, match="use_collectives"):
        rlstash.open(root.parent / "apart")

    (root / "step-5" / "__1_0.distcp").unlink()
    with pytest.raises(CorruptCheckpoint, match=r"'__1_0\.distcp' is missing"):
        rlstash.open(root / "step-5")
    edit(root / "step-10", lambda metadata: metadata.state_dict_metadata["columns"].chunks.pop(1))
    with pytest.raises(CorruptCheckpoint, match="no chunk covers a part of 'columns'"):
        rlstash.open(root / "step-10")


def test_every_kind_of_value_wherever_the_folder_lies(tmp_path, s3):
    from torch.distributed.checkpoint._extension import ZStandard

    tensors = {"half": WEIGHT.bfloat16(), "flipped": WEIGHT.T, "none": torch.ones(0, 2), "flag": torch.tensor(True)}
    state = {"a.b": tensors, "list": [WEIGHT, {"x": WEIGHT}, 3], "step": 7, "args": {"lr": 0.5}, "table": np.ones(2)}
    folder = save(tmp_path / "saved", state)
    for file in folder.iterdir():
        locate(s3).create(file.name, [file.read_bytes()])
    squeezed = save(tmp_path / "squeezed", state, _extensions=[ZStandard()])
    scattered = save(tmp_path / "scattered", state, single_file_per_rank=False)
    for source in folder, s3, shutil.make_archive(folder, "gztar", folder), squeezed, scattered:
        checkpoint = rlstash.open(source)
        assert (checkpoint.format, checkpoint.step, checkpoint.config.lr) == ("dcp", 7, 0.5)
        found = checkpoint.load()
        for name, tensor in tensors.items():
            assert f"torch.{found['a.b'][name].dtype}" == str(tensor.dtype)
            np.testing.assert_array_equal(found["a.b"][name].astype("f4"), tensor.float().numpy(), strict=True)
        np.testing.assert_equal(found["list"], [WEIGHT.numpy(), {"x": WEIGHT.numpy()}, 3])
        np.testing.assert_equal(found["table"], np.ones(2))


def test_that_of_torch_2_1():
    found = rlstash.open(Path(__file__).parent / "data" / "dcp-2.1.zip").load()
    assert found["model"].pop("half").dtype.name == "bfloat16"
    optimizer = {"state": {"0": {"step": 1}}, "param_groups": [{"lr": 0.5}]}
    np.testing.assert_equal(found, {"model": {"fc.weight": np.arange(6).reshape(2, 3)}, "step": 3, "optim": optimizer})


def test_a_step_counts_once_it_has_its_metadata(tmp_path):
    save(tmp_path / "step-1")
    (save(tmp_path / "step-2") / ".metadata").unlink()
    assert [each.step for each in rlstash.checkpoints(tmp_path)] == [1]
    with pytest.warns(DamageWarning, match=r"'\.metadata' is missing"):
        assert rlstash.open(tmp_path).step == 1


def test_another_file_of_state_in_the_folder_is_named(tmp_path):
    torch.save({"mean": WEIGHT}, save(tmp_path) / "normalizer.pt")
    with pytest.warns(StashWarning, match=r"without 'normalizer\.pt'"):
        assert list(rlstash.open(tmp_path).arrays()) == ["w"]


def test_cut_and_flipped_files(tmp_path):
    for file in list(save(tmp_path).iterdir()):
        whole = file.read_bytes()
        for length in range(0, len(whole), 37):
            file.write_bytes(whole[:length])
            with pytest.raises(CorruptCheckpoint):
                rlstash.open(tmp_path)
        file.write_bytes(whole)
    file = tmp_path / "__0_0.distcp"
    with pytest.raises(UnsupportedFormat, match="Open its folder"):
        rlstash.open(file)
    file.write_bytes(file.read_bytes().replace(WEIGHT.numpy().tobytes(), (-WEIGHT).numpy().tobytes()))
    checkpoint = rlstash.open(tmp_path)  # which reads no tensor
    with pytest.raises(CorruptCheckpoint, match="CRC"):
        checkpoint.load()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda entry: entry.chunks.append(entry.chunks[0]), CorruptCheckpoint, "overlap"),
        (lambda entry: setattr(entry, "size", (3, 5)), CorruptCheckpoint, "outside its shape"),
        (lambda entry: setattr(entry, "size", (1 << 20, 1 << 20)), UnsupportedFormat, "limit"),
        (lambda entry: setattr(entry.properties, "dtype", torch.int32), CorruptCheckpoint, "is not the int32"),
    ],
)
def test_metadata_that_does_not_fit(tmp_path, change, error, message):
    edit(save(tmp_path), lambda metadata: change(metadata.state_dict_metadata["w"]))
    with pytest.raises(error, match=message):
        rlstash.open(tmp_path).load()


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_its_metadata_runs_nothing_and_names_no_file_outside(tmp_path):
    folder = save(tmp_path / "saved")
    outside = Path(shutil.copy(folder / "__0_0.distcp", tmp_path))
    for path in "../__0_0.distcp", "..\\__0_0.distcp", str(outside), outside.as_uri():

        def point_outside(metadata, path=path):
            for key, place in metadata.storage_data.items():
                metadata.storage_data[key] = dataclasses.replace(place, relative_path=path)

        edit(folder, point_outside)
        with pytest.raises(CorruptCheckpoint, match="not inside its folder"):
            rlstash.open(folder)
    folder = save(tmp_path / "trapped")
    edit(folder, lambda metadata: setattr(metadata, "storage_meta", Trap(tmp_path / "ran")))
    np.testing.assert_equal(rlstash.open(folder).load("w"), WEIGHT.numpy())
    assert not (tmp_path / "ran").exists()
