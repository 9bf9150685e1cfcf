"""The folders of Sample Factory, rl_games, ML-Agents, skrl and LeRobot, with the names and keys that those write."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import rlstash
from foreign_files import torch_bytes, write


def net(value):
    return {"weight": torch.full((2, 3), float(value)), "bias": torch.zeros(2)}


def loaded(source):
    """Return the value in the weights that a model of the policy's shape gets."""
    model = nn.Linear(3, 2)
    rlstash.load_weights(model, source)
    return model.weight[0, 0].item()


def as_json(value):
    return json.dumps(value).encode()


def sample_factory():
    def saved(step):
        return torch_bytes({"train_step": step // 10, "env_steps": step, "model": net(step), "curr_lr": 0.1})

    return {
        "config.json": as_json({"gamma": 0.9}),
        "checkpoint_p0/milestones/checkpoint_000000002_20.pth": saved(20),
        "checkpoint_p0/best_000000009_90_true_objective_-1.500.pth": saved(90),
        "checkpoint_p0/checkpoint_000000010_100.pth": saved(100),
        "checkpoint_p0/checkpoint_temp": b"PK",
        "git.diff": b"",
    }


def rl_games():
    def saved(epoch):
        return torch_bytes({"model": net(epoch), "assymetric_vf_nets": net(-1), "epoch": epoch, "frame": epoch * 64})

    return {
        "params/agent.yaml": b"gamma: 0.9\nunits: !!python/tuple [8, 8]\nact: !!python/name:torch.relu ''\n",
        "nn/last_Ant_v2_ep_20_rew_-1.5.pth": saved(20),
        "nn/Ant_v2.pth": saved(50),
        "nn/last_Ant_v2_ep_90_rew_-1.5.pth": saved(90),
        "nn/last_Ant_v2_frame_6400_rew__3.25_.pth": saved(100),
        "summaries/events.out.tfevents.1": b"",
    }


def ml_agents():
    def saved(step):
        counter = {"_GlobalSteps__global_step": torch.tensor([step])}
        return torch_bytes({"Policy": net(step), "global_step": counter, "Optimizer:critic": net(-1)})

    return {
        "configuration.yaml": b"gamma: 0.9\n",
        "run_logs/training_status.json": as_json({"3DBall": {"checkpoints": [{"steps": 90, "reward": -1.5}]}}),
        "3DBall.onnx": b"\x08\x04",
        "3DBall/checkpoint.pt": saved(100),
        **{f"3DBall/3DBall-{step}.pt": saved(step) for step in (20, 90, 100)},
        **{f"3DBall/3DBall-{step}.onnx": b"\x08\x04" for step in (20, 90, 100)},
    }


def skrl():
    def saved(step):
        return torch_bytes({"policy": net(step), "target_policy": net(-1)})

    files = {f"checkpoints/agent_{step}.pt": saved(step) for step in (20, 90, 100)}
    return {**files, "checkpoints/best_agent.pt": saved(50), "params/agent.yaml": b"gamma: 0.9\n"}


def skrl_separately():
    files = {"checkpoints/best_policy.pt": torch_bytes(net(50)), "checkpoints/best_critic_1.pt": torch_bytes(net(-1))}
    for step in (20, 90, 100):
        files[f"checkpoints/policy_{step}.pt"] = torch_bytes(net(step))
        files[f"checkpoints/critic_1_{step}.pt"] = torch_bytes(net(-1))
    return {**files, "params/agent.yaml": b"gamma: 0.9\n"}


NORMALIZER = "policy_preprocessor_step_3_normalizer_processor"


def lerobot():
    files = {}
    for folder, step in [("000020", 20), ("000090", 90), ("000100", 100), ("last", 100)]:
        contents = {
            "pretrained_model/model.safetensors": safetensors.torch.save(net(step)),
            "pretrained_model/config.json": as_json({"type": "act"}),
            "pretrained_model/train_config.json": as_json({"gamma": 0.9}),
            f"pretrained_model/{NORMALIZER}.safetensors": safetensors.torch.save({"action.mean": torch.ones(2)}),
            "pretrained_model_ema/model.safetensors": safetensors.torch.save(net(-1)),
            "training_state/training_step.json": as_json({"step": step}),
            "training_state/optimizer_state.safetensors": safetensors.torch.save({"state/0/step": torch.ones(())}),
        }
        files |= {f"checkpoints/{folder}/{name}": content for name, content in contents.items()}
    return files


# The files; the folder of checkpoints; the path and the metrics of step 90; the value in the best's weights.
TOOLS = {
    "Sample Factory": (sample_factory, "checkpoint_p0", "best_*", {"true_objective": -1.5}, 90),
    "rl_games": (rl_games, "nn", "*_ep_90_*", {"reward": -1.5}, 50),
    "ML-Agents": (ml_agents, "3DBall", "*-90.pt", {"reward": -1.5}, None),
    "skrl": (skrl, "checkpoints", "agent_90.pt", {}, 50),
    "skrl, separately": (skrl_separately, "checkpoints", None, {}, 50),
    "LeRobot": (lerobot, "checkpoints", "000090/pretrained_model", {}, None),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_an_experiment_and_its_folder_of_checkpoints(tmp_path, tool):
    files, inner, pattern, metrics, best = TOOLS[tool]
    write(tmp_path / "run", files())
    for folder in (tmp_path / "run", tmp_path / "run" / inner):
        assert [each.step for each in rlstash.checkpoints(folder)] == [20, 90, 100]
        assert [loaded(f"{folder}{at}") for at in ("", "@20", "@90")] == [100, 20, 90]
        assert [rlstash.open(folder, step).config.gamma for step in (None, 20)] == [0.9, 0.9]
        assert rlstash.open(folder, 90).metrics == metrics
        with pytest.raises(rlstash.CheckpointNotFound, match="Its steps are 20, 90, 100"):
            rlstash.open(folder, 30)
        if best:
            assert loaded(pickle.loads(pickle.dumps(rlstash.open(f"{folder}@best")))) == best
        else:
            with pytest.raises(rlstash.CheckpointNotFound, match="nothing there is marked best"):
                rlstash.open(folder, "best")
    if pattern:
        (path,) = folder.glob(pattern)
        alone = rlstash.open(path)
        assert (alone.step, alone.config.gamma, alone.metrics, loaded(path)) == (90, 0.9, metrics, 90)
    with rlstash.follow(tmp_path / "run") as follower:
        assert follower.poll().step in (20, 100)
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "run")
    assert (loaded(f"{archive}@90"), rlstash.open(archive).config.gamma) == (90, 0.9)


def test_an_experiment_in_a_bucket(s3):
    storage = rlstash.storage.locate(s3)
    for name, content in sample_factory().items():
        storage.create(name, [content])
    assert [each.step for each in rlstash.checkpoints(s3)] == [20, 90, 100]
    assert loaded(f"{s3}@best") == 90
    assert rlstash.open(f"{s3}/checkpoint_p0/milestones/checkpoint_000000002_20.pth").config.gamma == 0.9


@pytest.mark.parametrize(("files", "old", "new"), [(sample_factory, "_p0", "_p1"), (ml_agents, "3DBall", "Goalie")])
def test_several_policies_are_never_chosen_between(tmp_path, files, old, new):
    write(tmp_path, files() | {name.replace(old, new): content for name, content in files().items()})
    with pytest.raises(rlstash.CheckpointNotFound, match=f"several policies.*{new}"):
        rlstash.open(tmp_path)


def test_all_of_a_lerobot_step_is_read(tmp_path):
    write(tmp_path, lerobot())
    checkpoint = rlstash.open(tmp_path / "checkpoints/last")
    assert (checkpoint.step, checkpoint.config.type) == (100, "act")
    assert checkpoint.arrays().keys() > {
        f"pretrained_model/{NORMALIZER}/action.mean",
        "pretrained_model_ema/model/weight",
        "training_state/optimizer_state/state/0/step",
    }


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_sharded_lerobot_step(tmp_path):
    from torch.distributed import checkpoint as dcp

    write(tmp_path, lerobot())
    step = tmp_path / "checkpoints/000100"
    (step / "pretrained_model/model.safetensors").unlink()
    dcp.save({"model": net(7)}, checkpoint_id=step / "pretrained_model/pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": net(8)}, checkpoint_id=step / "training_state/optimizer_0", no_dist=True)
    assert (loaded(tmp_path), rlstash.open(tmp_path).config.type) == (7, "act")
    assert rlstash.open(tmp_path).load("training_state/optimizer_0/optimizer/weight")[0, 0] == 8


def test_a_step_whose_modules_are_not_all_written_is_passed_over(tmp_path):
    write(tmp_path, skrl_separately() | {"checkpoints/policy_110.pt": torch_bytes(net(110))})
    assert rlstash.checkpoints(tmp_path)[-1].step == 100
    with pytest.warns(rlstash.DamageWarning, match="Using step 100.*critic_1_110"):
        assert loaded(tmp_path) == 100
    assert rlstash.open(tmp_path / "checkpoints/policy_110.pt").step == 110


def test_a_value_network_that_fits_exactly_wins_over_the_policy(tmp_path):
    agent = {"policy": {**net(1), "log_std": torch.zeros(2)}, "value": net(2)}
    assert loaded(write(tmp_path, {"agent_50.pt": torch_bytes(agent)})) == 2


def test_the_number_of_an_agent_is_no_step(tmp_path):
    write(tmp_path, {"agent_1.pt": torch_bytes({"policy": net(1)}), "agent_7.pt": torch_bytes(net(1))})
    assert [rlstash.open(tmp_path / name).step for name in ("agent_1.pt", "agent_7.pt")] == [None, None]


def test_any_one_file_that_is_named_best(tmp_path):
    write(tmp_path, {"best_model.pt": torch_bytes(net(1)), "bestiary.pt": b"", "model_9.pt": torch_bytes(net(9))})
    assert loaded(f"{tmp_path}@best") == 1
    write(tmp_path, {"model_best.pt": b""})
    with pytest.raises(rlstash.CheckpointNotFound, match="several checkpoints there are marked best"):
        rlstash.open(tmp_path, "best")


def test_settings_that_cannot_be_read_are_named(tmp_path, monkeypatch):
    write(tmp_path, ml_agents())
    for text, cause in [(b"a: [1", "YAML cannot be read"), (b"a: &a [*a]", "limit")]:
        write(tmp_path, {"configuration.yaml": text})
        with pytest.warns(rlstash.StashWarning, match=f"configuration.yaml are left out.*{cause}"):
            assert loaded(tmp_path) == 100
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.warns(rlstash.StashWarning, match="'yaml' extra"):
        assert rlstash.open(tmp_path).config == {}


def test_numbered_checkpoints_beside_a_folders_only_file_are_named(tmp_path):
    for name in ("first.npz", "saves/step_10.npz", "saves/step_20.npz"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(tmp_path / name, w=np.ones(2))
    (tmp_path / "videos").mkdir()
    (tmp_path / "videos" / "episode-1.mp4").touch()
    with pytest.warns(rlstash.StashWarning, match=r"only 'first.npz' is read, and not 'saves/'\."):
        assert list(rlstash.open(tmp_path).arrays()) == ["w"]
