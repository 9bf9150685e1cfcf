import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import rlstash
from joint_runs import write_jointly
from runs import cut, manifest_of, write

NAMES = (
    "<script>document.title='ran'</script>",
    '"><img src=x onerror="document.title=1"> &amp;',
    r"</svg></style><!-- $\frac{$ [b]é",
)
STAR, DIAMOND, DOT = "rgb(217, 119, 6)", "rgb(5, 150, 105)", "rgb(37, 99, 235)"


@pytest.fixture
def visit(cli, browser):
    """Open a location's report, check what holds for every page, and return a function that queries it."""

    def every(selector, value="e.textContent"):
        return browser.execute_script(
            f"return [...document.querySelectorAll(arguments[0])].map(e => {value})", selector
        )

    def visit(location):
        assert cli("report", location) == ("Wrote report.html.\n", "")
        browser.get("about:blank")
        browser.get_log("performance")
        browser.get(url := Path("report.html").resolve().as_uri())
        events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
        asked = {each["params"]["request"]["url"] for each in events if each["method"] == "Network.requestWillBeSent"}
        assert {each for each in asked if not each.startswith("data:")} == {url}
        assert browser.get_log("browser") == []
        assert browser.title == f"{location} - rlstash"
        assert every("script, img, [onerror]") == []
        for width in 500, 1200:
            browser.set_window_size(width, 900)
            assert every("html", "e.scrollWidth <= e.clientWidth") == [True]
        assert all(every("svg", "e.clientWidth > 300 && e.clientHeight > 100"))
        return every

    return visit


def test_a_run(visit):
    location, best = "<i>run &lt;", NAMES[0]
    with rlstash.Run(location, keep=rlstash.Keep(last=3, best=1, by=best), config={NAMES[1]: NAMES[0]}) as run:
        for step, score in enumerate([1, 9, 2, 5, 4, 3]):
            state = {NAMES[1]: np.zeros(1000), location: {"a": np.ones(1), "b": np.ones(2)}}
            run.save(step, state, metrics={best: score, NAMES[1]: math.nan, NAMES[2]: 1e308 if step == 5 else step})
    rlstash.open(location, 3).tag(NAMES[1])
    every = visit(location)
    assert (every("h1"), every("h3")) == ([location], list(NAMES))
    assert every("h2") == ["Metrics", "Bytes per part", "Checkpoints", "Config"]
    assert every(".charts p") == ["No finite value."]
    marks = every(
        ".charts > :first-child use[style*=fill]", "[+e.getAttribute('x'), +e.getAttribute('y'), e.style.fill]"
    )
    marks = sorted(mark for mark in marks if mark[2] in (STAR, DIAMOND, DOT))
    assert [colour for _, _, colour in marks] == [STAR, DIAMOND, DOT, DOT]
    heights = [y for _, y, _ in marks]  # downwards, for the scores 9, 5, 4 and 3
    assert np.diff(heights) / (heights[3] - heights[2]) == pytest.approx([4, 1, 1], rel=1e-3)
    rows = every("tbody tr", "[...e.cells].map(cell => cell.textContent)")
    assert rows[:2] == [[NAMES[1], "1", "8.0 kB", "0 B", ""], [location, "2", "24 B", "24 B", ""]]
    kept = [(row[0], row[-1]) for row in rows[2:6]]
    assert kept == [("5", "newest"), ("4", "last"), ("3", f"last, tagged {NAMES[1]}"), ("1", "best")]
    assert rows[6] == [NAMES[1], repr(NAMES[0])]


def test_a_run_of_several_ranks(visit):
    write_jointly("run", [1, 2])
    every = visit("run")
    assert "2 checkpoints, 3 ranks" in every("body")[0]
    rows = every("tr", "[...e.cells].map(cell => cell.textContent)")
    # Three ranks hold the model's 7 rows of 32 kB: one that they share, one that is frozen, and five in pieces.
    assert rows[1:4] == [
        ["replay", "2", "1.2 MB", "1.2 MB", ""],
        ["model", "3", "352.0 kB", "224.0 kB", ""],
        ["envs", "1", "96.0 kB", "96.0 kB", ""],
    ]
    assert [row[3] for row in rows[4:]] == ["ranks", "3", "3"]


def test_a_pool(visit, league):
    with rlstash.Pool(league(names=NAMES)) as pool:
        pool.record(["learner", NAMES[0]], [-0.001, 0.001])
    every = visit("league")
    assert every("h2") == ["Payoffs", "Ratings over time", "Ratings", "Family tree"]
    assert every(".heat th[title]", "e.title") == every(".heat th div") == [*NAMES, *NAMES, "learner"]
    cells = every(".heat td", "[e.textContent, e.style.backgroundColor, e.title]")
    assert cells[1] == ["-1.00", "rgb(220, 38, 38)", f"{NAMES[0]} against {NAMES[1]}: -1 over 10 games"]
    assert cells[2][:2] == ["1.00", DOT]
    assert (cells[9][0], cells[10][2]) == ("0.00", f"learner against {NAMES[1]}: unplayed")
    assert sorted(every("section:nth-of-type(2) .key")) == sorted(f"●{name}" for name in (*NAMES, "learner"))
    assert every("section:nth-of-type(2) svg text").count("games played") == 1
    assert every("section:nth-of-type(3) td:nth-child(4)").count("33.3%") == 3
    assert sorted(every(".line", "e.childNodes[1].data")) == sorted(NAMES)
    assert [note.partition(", from ")[2] for note in every(".line small")] == ["", NAMES[0], NAMES[0]]


def test_a_large_pool_of_three_players(visit):
    with rlstash.Pool("league") as pool:
        for index in range(250):
            pool.record([f"a{index}", f"b{index % 7}", "c"], [index % 3, 1, -index])
    every = visit("league")
    assert every("h3") == [f"Mean payoff of player {player}" for player in range(3)]
    assert len(every("section:first-of-type svg:has(image)")) == 3
    assert Path("report.html").stat().st_size < 500_000


def test_what_is_empty_damaged_or_foreign_still_gets_a_page(cli):
    rlstash.Run("new")
    rlstash.Pool("pool").add({"w": np.ones(1)})
    write("run", [1, 2])
    cut(manifest_of("run", 2))
    np.savez("w.npz", w=np.ones(5))
    for location, says in ("new", "0 checkpoints"), ("pool", "No games yet"), ("run", "at step 1."), ("w.npz", "40 B"):
        assert says in cli("report", location, "-o", "-").out


def test_without_the_extra(cli, monkeypatch):
    write("run", [1], [1])
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "rlstash[report]" in cli.error("report", "run")
    assert not Path("report.html").exists()


def test_a_sweep(visit):
    for env in "Pong", NAMES[2]:
        for algo, gain in (NAMES[0], 10), ("ppo", 1):
            for seed in 1, 2, 3:
                name = f"sweep/{len(env)}/{gain}/{seed}"
                config = {"env_id": env, "algo": algo, "seed": seed, "log_dir": name, NAMES[1]: NAMES[1]}
                with rlstash.Run(name, config=config, keep=rlstash.Keep(last=1)) as run:
                    for step in range(1, 3 if seed == 3 else 4):
                        run.save(step, {}, metrics={"return": gain * (step + seed), NAMES[1]: math.inf})
    write("sweep/<b>cut", [1])
    cut(manifest_of("sweep/<b>cut", 1))
    every = visit("sweep")
    assert every("h2") == ["Problems", "return", NAMES[1], "Settings", "Runs", "Config"]
    assert every("h3") == [NAMES[2], "Pong"] * 2
    assert every("section:nth-of-type(2) .key") == [f"●algo={NAMES[0]}", "●algo=ppo"]
    assert every(".charts p") == ["No finite value."] * 2
    assert len(every("svg path[style*=dasharray]")) == 4
    rows = every("section:nth-of-type(4) tbody tr", "[...e.cells].map(cell => cell.textContent)")
    assert rows[2] == ["Pong", f"● algo={NAMES[0]}", "3", "0", "2 to 3", "46.67 ± 5.77", "46.67 ± 5.77"]
    assert "whatever their seed, log_dir." in every("section:nth-of-type(4) p")[0]
    assert every("section:first-of-type td")[:2] == ["<b>cut", "damaged"]
    assert len(every("section:nth-of-type(5) tbody tr")) == 13


def test_a_random_search_has_its_best_settings_in_colour(visit):
    for index in range(40):
        with rlstash.Run(f"search/{index}", config={"lr": index / 100, "width": index % 7, "seed": index}) as run:
            for step in range(1 + index % 2):
                run.save(step, {}, metrics={"loss": index - step / 2})
    every = visit("search")
    keys = every(".key")
    assert keys[:8] == [f"●lr={index / 100}, width={index % 7}" for index in range(8)]
    assert keys[8:] == ["●32 other settings, which rank lower by lowest loss"]
    assert len(every("svg:has(image)")) == 1
