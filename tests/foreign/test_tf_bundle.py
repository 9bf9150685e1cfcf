import shutil
from pathlib import Path

import numpy as np
import pytest

import rlstash
from rlstash.foreign.limits import Budget
from rlstash.foreign.tf_table import _unsnap, masked_crc32c


@pytest.fixture
def bundle(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("data") / "tf1", tmp_path / "tf1"))


@pytest.mark.parametrize("name", ["", "checkpoint", "model", "model.index", "model.data-00000-of-00001"])
def test_any_of_its_names_opens_it(bundle, name):
    (bundle / "checkpoint").write_bytes(b'model_checkpoint_path: "C:\\\\old\\\\model"\rall_model_checkpoint_paths: "a"')
    checkpoint = rlstash.open(bundle / name)
    assert (checkpoint.format, checkpoint.step) == ("tensorflow", 77)
    assert len(checkpoint.load("types")) == 10
    for dtype, array in checkpoint.load("types").items():
        assert (array.dtype.name, array.tolist()) == (dtype, [[0, 1], [1, 0]])
    assert checkpoint.load("text").tolist() == [b"ab", b"", b"x" * 200]
    for partitioned in ("parts0", "parts1"):
        assert np.array_equal(checkpoint.load(partitioned), np.arange(280).reshape(140, 2))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.index", lambda data: data[:-20], "cut off"),
        ("model.index", lambda data: data[:30] + b"?" + data[31:], "checksum"),
        ("model.index", None, "'model.index' is missing"),
        ("model.data-00000-of-00001", lambda data: data[:-1], "cut off"),
        ("model.data-00000-of-00001", lambda data: data[:-1] + b"?", "'types/uint8' fails its checksum"),
        ("model.data-00000-of-00001", lambda data: data.replace(b"xxx", b"xyx"), "checksum"),
        ("model.data-00000-of-00001", None, "shard 'model.data-00000-of-00001' is missing"),
    ],
)
def test_damage_is_named(bundle, name, change, cause):
    (bundle / name).write_bytes(change((bundle / name).read_bytes())) if change else (bundle / name).unlink()
    with pytest.raises(rlstash.CorruptCheckpoint, match=cause):
        rlstash.open(bundle).load()


def test_the_format_before_bundles_is_not_called_damaged():
    with pytest.raises(rlstash.UnsupportedFormat, match=r"single-file TensorFlow checkpoint \(V1\)"):
        rlstash.open(Path(__file__).with_name("data") / "tf-v1")


@pytest.mark.parametrize("size", [0, 1, 4, 9, 1027, (1 << 18) + 6])
def test_the_checksum_against_its_definition(size):
    data, crc = np.random.default_rng(size).bytes(size), 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    assert masked_crc32c(data) == masked
    assert masked_crc32c(np.frombuffer(data, np.uint8).copy()) == masked


def test_snappy_literals_and_copies():
    assert _unsnap(b"\x0b\x04ab\x09\x02\x0a\x08\x00", Budget(0)) == b"abababababa"
