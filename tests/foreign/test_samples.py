"""Files that other people's tools wrote."""

import gzip
import hashlib
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import rlstash

WITHOUT_FRAMEWORKS = """
import hashlib, json, pathlib, sys

class Refuse:
    def find_spec(self, name, path=None, target=None):
        banned = "torch tensorflow jax jaxlib flax tables deepdish joblib cloudpickle dill gym gymnasium ray trax brax"
        if name.partition(".")[0] in banned.split() or name.startswith(("stable_baselines", "baselines")):
            raise SystemExit(f"tried to import {name}")

sys.meta_path.insert(0, Refuse())
import rlstash

found = {}
for listing in pathlib.Path(sys.argv[1]).rglob("*.expected.json"):
    checkpoint = rlstash.open(str(listing).removesuffix(".expected.json"))
    if all(entry["sha256"] for entry in json.loads(listing.read_text())["arrays"]):
        arrays = checkpoint.arrays().items()
        found[str(listing)] = [
            [path, a.dtype.name, a.shape, hashlib.sha256(a.tobytes()).hexdigest()]
            for path, a in arrays if a.flags.writeable
        ]
print(json.dumps(found))
"""


def digests(source):
    return {path: hashlib.sha256(array.tobytes()).digest() for path, array in rlstash.open(source).arrays().items()}


def test_every_sample_gives_its_arrays_without_frameworks(samples):
    output = subprocess.run([sys.executable, "-c", WITHOUT_FRAMEWORKS, samples], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    found = json.loads(output.stdout)
    assert len(found) == len(list(samples.rglob("*.expected.json"))) - 1  # one was published without its data

    def loosely(path):
        return path.replace("_dot_", "/").replace(".", "/")

    for listing, arrays in found.items():
        have = [[loosely(path), *rest] for path, *rest in arrays]
        for entry in json.loads((samples / listing).read_text())["arrays"]:
            assert [loosely(entry["path"]), np.dtype(entry["dtype"]).name, entry["shape"], entry["sha256"]] in have


@pytest.mark.parametrize(
    ("name", "format", "step", "weights", "setting"),
    [
        ("sb3/zoo-ppo-cartpole", "sb3", 100096, "policy", ("gamma", 0.98)),
        ("sb2/zoo-ppo2-cartpole-pkl", "sb2", None, "1", ("n_steps", 2048)),
        ("sb2/zoo-acktr-pendulum-zip", "sb2", None, "parameters", ("gamma", 0.99)),
        ("baselines/deepq-2018", "baselines", None, None, ("num_actions", 2)),
        ("npz/gen-hide-and-seek", "npz", None, "", ("scope", "policy")),
        ("rllib/moon-rover-sac-2025", "rllib", 3001, "policies/default_policy/weights", ("gamma", 0.995)),
        ("deepdish/gen-nxdo-blosc", "deepdish", 40000, "weights", None),
        ("dopamine/gen-dqn-complete", "dopamine", 5, "weights/Online", None),
        ("trax/gen-ppo-trax-1.2.4", "trax", 800, "0/0", None),
        ("trax/transformerlm-copy", "trax", 5100, "flat_weights", None),
        ("brax/myosuite-2024", "brax", None, "1", None),
        ("torch-legacy/a2c-ppo-module-2019", "torch", None, "0", None),
    ],
)
def test_what_a_sample_says_of_itself(samples, tmp_path, name, format, step, weights, setting):
    checkpoint = rlstash.open(samples / name)
    assert (checkpoint.format, checkpoint.step, checkpoint._reader.weights_part()) == (format, step, weights)
    assert checkpoint.arrays(weights)
    if setting:
        assert checkpoint.config[setting[0]] == setting[1]
    with rlstash.Run(tmp_path, config=checkpoint.config) as run:
        run.save(0, {"data": checkpoint.load()})
    assert digests(tmp_path) == {f"data/{path}": digest for path, digest in digests(checkpoint).items()}


def test_spaces_are_readable(samples):
    config = rlstash.open(samples / "sb3/zoo-ppo-cartpole").config
    assert (config.observation_space.shape, config.action_space.n) == ((4,), 2)
    assert config.observation_space.high[0] == np.float32(4.8)
    assert config.policy_class["__type__"] == "stable_baselines3.common.policies.ActorCriticPolicy"
    assert rlstash.open(samples / "rllib/moon-rover-sac-2025").config.action_space.high[0] == np.float32(np.pi)


def test_a_dopamine_folder_is_one_checkpoint(samples):
    folder = samples / "dopamine/gen-dqn-complete"
    assert [each.step for each in rlstash.checkpoints(folder)] == [2, 3, 4, 5]
    data = rlstash.open(folder, 3).load()
    assert list(data) == ["bundle", "weights", "optimizer", "replay"]
    assert data["bundle"]["current_iteration"] == 3
    assert np.array_equal(data["replay"]["action"], rlstash.open(folder / "$store$_action_ckpt.3.gz").load())
    assert "fully_connected/biases" in rlstash.open(folder).load("weights/Online")
    assert not any("RMSProp" in name for name in data["weights"])


def test_a_missing_shard_spoils_only_its_arrays(samples):
    checkpoint = rlstash.open(samples / "dopamine/hanabi-adhoc-2020")
    assert checkpoint.load("bundle/current_iteration") == 40000
    assert all(entry.shape for entry in checkpoint._reader.outline("weights"))
    with pytest.raises(rlstash.CorruptCheckpoint, match=r"tf_ckpt-40000.data-00000-of-00001' is missing"):
        checkpoint.load()


def test_an_sb3_zip_unpacked_or_zipped_again(samples, tmp_path):
    original = samples / "sb3/zoo-a2c-2020/CartPole-v1.zip"
    shutil.unpack_archive(original, tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "MODEL.ZIP", "w", zipfile.ZIP_DEFLATED) as again:
        for path in (tmp_path / "model").iterdir():
            again.write(path, f"model/{path.name}")
            again.writestr(f"__MACOSX/model/._{path.name}", b"\0\5\26\7")
    assert digests(tmp_path / "model") == digests(tmp_path / "MODEL.ZIP") == digests(original)
    shutil.unpack_archive(tmp_path / "MODEL.ZIP", tmp_path / "again", "zip")
    assert digests(tmp_path / "again") == digests(original)


def test_gzip_around_any_sample_under_any_name_and_any_of_them_cut_off(samples, tmp_path):
    listings = {each.parent: each for each in sorted(samples.rglob("*.expected.json")) if ".index" not in each.name}
    for listing in listings.values():
        original = listing.with_name(listing.name.removesuffix(".expected.json"))
        data, path = original.read_bytes(), tmp_path / "é @[1].txt"
        path.write_bytes(gzip.compress(data, 1))
        assert digests(path) == digests(original), original
        path.write_bytes(data[: len(data) // 2])
        with pytest.raises(rlstash.CorruptCheckpoint, match="cut off"):
            rlstash.open(path)
