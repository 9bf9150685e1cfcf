"""Every command on real files of other tools, and on a bucket."""

import numpy as np
import pytest

import rlstash
from rlstash.storage import locate
from runs import assert_is, state_at, write


@pytest.mark.parametrize(
    "name",
    [
        "baselines/deepq-2018/cartpole_model.pkl",
        "brax/myosuite-2024/mjx_brax_policy",
        "cleanrl/gen-jax/td3_continuous_action_jax.cleanrl_model",
        "deepdish/gen-all-types/types.h5",
        "dopamine/gen-dqn-complete",
        "npz/gen-hide-and-seek/policy.npz",
        "rllib/moon-rover-sac-2025",
        "safetensors/jaxmarl-ippo/IPPO.safetensors",
        "sb2/zoo-ppo2-cartpole-pkl/CartPole-v1.pkl",
        "sb3/zoo-ppo-cartpole/CartPole-v1.zip",
        "torch-legacy/a2c-ppo-module-2019/Reacher-v2.pt",
    ],
)
@pytest.mark.filterwarnings("always:The safetensors format cannot hold:rlstash.StashWarning")
def test_a_sample(cli, samples, name):
    source, original = samples / name, rlstash.open(samples / name)
    assert cli.json("ls", source)[-1]["format"] == cli.json("show", source)["format"] == original.format
    assert cli.json("verify", source)["sound"][-1] == original.step
    cli("cp", source, "copy")
    cli("diff", source, "copy")
    assert rlstash.open("copy").config.keys() == original.config.keys()
    cli("export", source, "w.safetensors")
    exported, arrays = rlstash.open("w.safetensors").arrays(), original.arrays()
    assert exported.keys() == {key for key, array in arrays.items() if array.dtype.kind in "biufc"}
    for key, array in exported.items():
        np.testing.assert_array_equal(array, arrays[key])


def test_a_real_payoff_table(cli, samples):
    table = samples / "nxdo-json/gen-payoff-table/payoff_table_checkpoint_0.json"
    assert "5 members and 600 games" in cli("pool", "import", table, "league", "--policies", samples / "deepdish").out
    assert cli.json("pool", "nash", "league")[0]["player_0_policy_0"] == pytest.approx(0.788 / 1.958)


def test_a_run_in_a_bucket(cli, s3):
    write("run", [1, 2, 3], [9, 1, 2], keep=rlstash.Keep(last=1, best=1, by="return"))
    run, file = f"{s3}/run", f"{s3}/w.safetensors"
    cli("cp", "run", run)
    assert [row["kept"] for row in cli.json("ls", run)] == [["best"], ["newest"]]
    assert cli.json("show", f"{run}@best")["step"] == 1
    cli("diff", "run", run)
    cli("cp", run, "back")
    assert_is(rlstash.open("back").load(), 3)

    cli("export", run, file)
    assert "it exists" in cli.error("export", f"{run}@best", file)
    cli("cp", file, f"{s3}/imported")
    np.testing.assert_array_equal(rlstash.open(f"{s3}/imported").load("weights"), state_at(3)["weights"])
    cli("report", run, "-o", f"{s3}/report.html")
    assert f"{run}: 2 checkpoints".encode() in locate(s3).read("report.html")

    rlstash.open(run).record({"return": 10})
    assert cli.json("gc", run)["steps"] == [1]
    assert cli.json("verify", run)["sound"] == [3]
    locate(run).delete(f"packs/{locate(run).list('packs')[0]}")
    assert "missing" in cli("verify", run, exit=1).out


def test_a_pool_in_a_bucket(cli, league, s3):
    league(s3)
    assert ["paper", "1", "0", "-1"] in cli("pool", s3).rows
    assert cli.json("verify", s3)["sound"] == ["rock", "paper", "scissors"]
    assert cli.json("gc", s3)["files"] == []
    cli("export", f"{s3}@paper", "w.npz")
    assert np.load("w.npz")["w"][0] == 1.5
    assert "scissors" in cli("report", s3, "-o", "-").out


def test_a_missing_bucket_is_not_an_empty_run(cli, s3):
    assert "the bucket does not exist" in cli.error("ls", "s3://absent/run")
    assert s3 in cli.error("ls", s3)
    assert locate(s3).list() == []
