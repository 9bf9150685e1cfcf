import importlib.util
from pathlib import Path

import numpy as np

import processes
import rlstash

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_psro_solves_kuhn_poker_across_kills(tmp_path):
    import pyspiel

    psro = load("psro_kuhn")
    for line in ("iteration=1 ", "iteration=3 "):
        processes.kill_at(line, EXAMPLES / "psro_kuhn.py", "--pool", tmp_path)
    pool = rlstash.Pool(tmp_path)
    early = pool.members()
    psro.main(psro.Args(pool=str(tmp_path)))

    assert pool.members()[: len(early)] == early != pool.members()
    assert (pool.payoffs().games == 1).all()
    mixture = psro.mix(pool).to_tabular()
    table = {state: list(enumerate(mixture.policy_for_key(state))) for state in mixture.state_lookup}
    assert pyspiel.exploitability(psro.GAME, table) < 0.01
    rows, columns = (np.array(list(each.values())) for each in pool.nash())
    assert abs(rows @ pool.payoffs().mean[0] @ columns + 1 / 18) < 0.01  # the game's known value


def test_self_play_improves_across_a_kill(tmp_path):
    from torch import nn

    flags = ["--out", tmp_path, "--updates=60", "--freeze-every=20", "--episodes=12"]
    processes.kill_at("update=40 ", EXAMPLES / "selfplay_pfsp.py", *flags, settled=True)
    pool = rlstash.Pool(tmp_path / "pool")
    early = pool.members()
    selfplay = load("selfplay_pfsp")
    selfplay.main(selfplay.Args(out=str(tmp_path), updates=60, freeze_every=20, episodes=12))

    assert [member.name for member in pool.members()] == [f"update-{update}" for update in (0, 20, 40, 60)]
    assert pool.members()[:3] == early
    assert pool["update-40"].parent == "update-20"
    table = pool.payoffs()
    assert (table.games[:4, :4] == 20).all()
    assert table.games[table.names[0].index("learner")].sum() == (40 + 39) * 12  # updates 21 to 39 were played twice

    last, first = (
        pool.slot(nn.Sequential(nn.Linear(18, 128), nn.ReLU(), nn.Linear(128, 9))).load(name)
        for name in ("update-60", "update-0")
    )
    env = selfplay.raw_env()
    payoff = np.mean([selfplay.episode(env, last, first, seat=game % 2)[1] for game in range(300)])
    assert payoff > 0.2  # an untrained learner gets 0, give or take 0.06
