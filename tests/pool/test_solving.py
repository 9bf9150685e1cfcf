"""Sampling, Nash mixtures, ratings and `fill`."""

import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.optimize import minimize

from rlstash import Pool, store
from rlstash.members import roster
from rlstash.pool.result_files import ResultFile
from rlstash.pool.results import Batch, Result

# Rock beats scissors by 2, so the equilibrium is (1/4, 1/2, 1/4).
GAME = {("rock", "paper"): -1, ("paper", "scissors"): -1, ("rock", "scissors"): 2}
MIXTURE = {"rock": 0.25, "paper": 0.5, "scissors": 0.25}


def play(members, games):
    one, other = (member.name for member in members)
    payoff = GAME.get((one, other), -GAME.get((other, one), 0))
    return payoff, -payoff


@pytest.fixture
def trio(pool):
    for name in MIXTURE:
        pool.add({}, name=name)
    return pool


def shares(pool, *rule, **options):
    rng = np.random.default_rng(0)
    counts = Counter(pool.sample(*rule, rng=rng, **options).name for _ in range(3000))
    return pytest.approx({name: count / 3000 for name, count in counts.items()}, abs=0.03)


def test_simple_rules(trio):
    other = trio.add({}, name="other", player=1)
    assert shares(trio) == dict.fromkeys(MIXTURE, 1 / 3)
    assert shares(trio, {"paper": 0, "rock": 3, trio["scissors"]: 1}) == {"rock": 0.75, "scissors": 0.25}
    assert (trio.sample("latest").name, trio.sample(player=1)) == ("scissors", other)


def test_pfsp_weighs_recent_games_in_either_seat(trio):
    assert shares(trio, "pfsp", against="me") == dict.fromkeys(MIXTURE, 1 / 3)
    trio.record(("me", "rock"), (1, -1), games=100)
    trio.record(("paper", "me"), (5, -5), symmetric=True)  # beyond the range: a plain loss
    assert shares(trio, "pfsp", against="me") == {"paper": 0.8, "scissors": 0.2}
    trio.record(("me", "rock"), (-1, 1), games=2)
    assert shares(trio, "pfsp", against="me", window=2) == {"rock": 4 / 9, "paper": 4 / 9, "scissors": 1 / 9}
    assert shares(trio, "pfsp", against="me", window=4) == {"rock": 1 / 6, "paper": 4 / 6, "scissors": 1 / 6}


def test_pfsp_is_uniform_once_all_are_beaten_and_then_turns_to_a_newcomer(trio):
    for name in [*MIXTURE, "beaten before it joined"]:
        for payoff in (0.1, 0.7, 1, 1):
            trio.record(("me", name), (payoff, -payoff))
            trio.sample("pfsp", against="me", window=2)
    assert shares(trio, "pfsp", against="me", window=2) == dict.fromkeys(MIXTURE, 1 / 3)
    trio.add({}, name="beaten before it joined")
    trio.add({}, name="new")
    assert shares(trio, "pfsp", against="me", window=2) == {"new": 1}


@pytest.mark.parametrize("make", [np.random.seed, np.random.default_rng, np.random.RandomState, random.Random])
def test_the_generator_decides(trio, make):
    def draws(seed):
        rng = make(seed)
        return [trio.sample(rng=rng) for _ in range(20)]

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ("best", {}, "rule must be"),
        (["rock"], {}, "rule must be"),
        ("pfsp", {}, "needs against"),
        ("pfsp", {"against": "me", "window": 0}, "window"),
        ("uniform", {"player": 1}, "empty for player 1"),
        ("nash", {}, "9 are unplayed"),
        ({"stone": 1}, {}, "no member named 'stone'"),
        ({"rock": -1, "paper": 2}, {}, "Weights"),
        ({"rock": math.nan}, {}, "Weights"),
        ({"rock": 0}, {}, "Weights"),
        ({}, {}, "Weights"),
    ],
)
def test_bad_rules(trio, rule, options, message):
    with pytest.raises(ValueError, match=message):
        trio.sample(rule, **options)


def test_an_empty_pool(pool):
    for call in (pool.sample, pool.nash):
        with pytest.raises(ValueError, match="empty"):
            call()
    pool.fill(play, games=1)
    assert pool.ratings() == {}


def test_nash_is_over_members_and_is_solved_only_when_their_table_changes(trio, monkeypatch):
    trio.fill(play, games=1, symmetric=True)
    assert trio.nash() == [pytest.approx(MIXTURE)] * 2
    with monkeypatch.context() as patch:
        patch.setattr("scipy.optimize.linprog", None)
        trio.record(("learner", "rock"), (1, 1))
        assert shares(trio, "nash") == MIXTURE
    trio.record(("rock", "paper"), (9, -9), symmetric=True)
    assert trio.sample("nash").name == "rock"


def test_nash_of_two_populations_leaves_no_profitable_deviation(pool):
    matrix = np.random.default_rng(0).normal(size=(4, 6))
    for player, count in enumerate(matrix.shape):
        for index in range(count):
            pool.add({}, player=player, meta={"index": index})

    def constant_sum(members, games):
        payoff = matrix[*(member.meta["index"] for member in members)]
        return payoff, 10 - payoff

    pool.fill(constant_sum, games=1)
    rows, columns = (np.array(list(mixture.values())) for mixture in pool.nash())
    assert (rows @ matrix).min() == pytest.approx((matrix @ columns).max())


def test_nash_says_what_stands_in_its_way(trio, tmp_path):
    trio.fill(play, games=1)
    trio.record(("rock", "paper"), (1, 1))
    with pytest.raises(ValueError, match=r"constant-sum.* 1 for 'rock' against 'paper'"):
        trio.nash()
    trio.add({}, name="well")
    with pytest.raises(ValueError, match="7 are unplayed: 'rock' against 'well'"):
        trio.nash()
    three = Pool(tmp_path / "three")
    for player in range(3):
        three.add({}, player=player)
    with pytest.raises(ValueError, match="two players"):
        three.nash()


def test_ratings_are_on_the_elo_scale_and_finite(trio):
    trio.record(("paper", "rock"), (0.5, -0.5), games=10_000, symmetric=True)
    trio.record(("unbeaten", "paper"), (1, -1), games=10)
    trio.record(("rock", "rock"), (1, -1))
    ratings = trio.ratings()
    assert list(ratings) == [*MIXTURE, "unbeaten"]
    assert ratings["paper"] - ratings["rock"] == pytest.approx(400 * math.log10(3), abs=0.1)
    assert 300 < ratings["unbeaten"] - ratings["paper"] < 800
    assert ratings["scissors"] == 1000 == pytest.approx(np.mean(list(ratings.values())))


def test_ratings_maximise_the_likelihood_in_any_order(tmp_path):
    rng = np.random.default_rng(0)
    games = [(*rng.choice(6, 2, replace=False), rng.uniform(0.1, 0.9)) for _ in range(40)]
    found = []
    for order in (games, games[::-1]):
        with Pool(tmp_path / str(len(found))) as pool:
            for one, other, share in order:
                pool.record((str(one), str(other)), (2 * share - 1, 1 - 2 * share), games=10_000)
            found.append(pool.ratings())

    def loss(elo):
        chances = [1 / (1 + 10 ** (elo[other] - elo[one])) for one, other, _ in games]
        return -sum(s * np.log(p) + (1 - s) * np.log(1 - p) for p, (_, _, s) in zip(chances, games, strict=True))

    best = 400 * minimize(loss, np.zeros(6)).x
    assert found[0] == found[1]
    assert list(found[0].values()) == pytest.approx(1000 + best - best.mean(), abs=0.1)


def test_ratings_of_three_players_and_of_strangers(pool):
    pool.record(("a", "b", "c"), (1, 0, -1), games=100)
    pool.record(("x", "y", "z"), (0, 0, 0))
    ratings = pool.ratings()
    assert ratings["a"] > ratings["b"] > ratings["c"]
    assert [ratings[name] for name in "bxyz"] == pytest.approx([1000] * 4, abs=0.01)


def test_a_league_of_ten_thousand(pool, folder):
    """Each member beats its predecessors by 5 Elo a generation. A dense table would take gigabytes."""
    size, storage = 79 * roster.PAGE, pool._core.storage
    entries = [roster.Added(b"m%d" % i, 0, None, (None, []), f"{i:024x}", "", 0) for i in range(size)]
    for page in range(79):
        storage.create(roster.page_file(page), [store.encode(entries[page * roster.PAGE :][: roster.PAGE])])
    leads = {back: 2 / (1 + 10 ** (-5 * back / 400)) - 1 for back in (1, 2, 5, 20)}
    results = [
        Result((f"m{i}", f"m{i - back}"), (lead, -lead), 1000, True, None, i)
        for back, lead in leads.items()
        for i in range(back, size)
    ]
    storage.create(ResultFile(1, 0, len(results)).name, [store.encode(Batch.of(1, 0, results))])

    league = Pool(folder)
    assert np.diff(list(league.ratings().values())) == pytest.approx(5, abs=0.02)
    assert league._core.pfsp("m20", 0, 1000)[0] == pytest.approx(((1 - leads[20]) / 2) ** 2)
    with pytest.raises(ValueError, match="unplayed"):
        league.nash()


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize(("symmetric", "calls"), [(False, 8), (True, 6)])
def test_fill_plays_only_what_lacks(trio, threads, symmetric, calls):
    trio.record(("rock", "paper"), (-1, 1), games=4, symmetric=True)
    trio.record(("paper", "scissors"), (-1, 1), games=10)
    asked = []

    def counted(members, games):
        asked.append((*(member.name for member in members), games))
        return play(members, games)

    with ThreadPoolExecutor(3) as executor:
        for _ in range(2):
            trio.fill(counted, games=10, symmetric=symmetric, executor=executor if threads else None)
    assert len(asked) == len(set(asked)) == calls
    assert ("rock", "paper", 6) in asked
    assert trio.payoffs().games.tolist() == [[10, 10, 10], [10, 10, 20 if symmetric else 10], [10, 10, 10]]
    assert trio.payoffs().mean[0].tolist() == [[0, -1, 2], [1, 0, -1], [-2, 1, 0]]


def test_fill_for_three_seats_of_one_population(trio):
    asked = []
    trio.fill(lambda members, games: asked.append(members) or (0, 0, 0), games=2, symmetric=True, players=3)
    assert len(asked) == 10
    assert trio.payoffs().games.tolist() == np.full((3, 3, 3), 2).tolist()
    with pytest.raises(TypeError, match="executor"):
        trio.fill(play, games=2, executor=4)
    with pytest.raises(ValueError, match="3 players, not 2"):
        trio.fill(play, games=2, players=2)


@pytest.mark.parametrize("threads", [0, 1])
@pytest.mark.parametrize("bad", [lambda: 1 / 0, lambda: (math.nan, 0), lambda: (1, 2, 3), lambda: None])
def test_fill_keeps_what_was_played_before_a_failure(trio, folder, threads, bad):
    def failing(members, games):
        return bad() if members[0].name != "rock" else play(members, games)

    with (
        ThreadPoolExecutor(1) as executor,
        pytest.raises((ZeroDivisionError, ValueError, TypeError), match=r"zero|play\(.*'paper'.*returned"),
    ):
        trio.fill(failing, games=1, executor=executor if threads else None)
    assert Pool(folder).payoffs().games.tolist() == [[1, 1, 1], [0, 0, 0], [0, 0, 0]]


def test_fill_makes_up_for_a_rival_that_wanted_fewer_games(trio, folder):
    def slow(members, games):
        Pool(folder).fill(play, games=3)
        return play(members, games)

    trio.fill(slow, games=10)
    assert (trio.payoffs().games == 10).all()


def test_latest_sees_another_writers_member_at_once(trio, folder):
    assert trio.sample("latest").name == "scissors"
    newcomer = Pool(folder).add({})
    assert trio.sample("latest") == newcomer
