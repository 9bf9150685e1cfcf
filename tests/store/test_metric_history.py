import numpy as np
import pytest

import rlstash
from rlstash.cli import main
from rlstash.store import metric_history


def train(location, stop):
    with rlstash.Run(location, keep=rlstash.Keep(last=1)) as run:
        for step in run.steps({}, stop, every=1):
            run.record({"return": step})


def test_metrics_outlive_collection_restarts_and_a_copy(tmp_path):
    train(tmp_path / "run", 3)
    rlstash.open(tmp_path / "run").record({"eval": 7})
    train(tmp_path / "run", 6)
    expected = {step: {"return": step} for step in range(6)} | {2: {"return": 2, "eval": 7}}
    assert main(["cp", str(tmp_path / "run"), str(tmp_path / "copy")]) == 0
    for name in ("run", "copy"):
        (only,) = rlstash.checkpoints(tmp_path / name)
        assert only._reader.stored.metric_history() == expected
    assert main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "page.html")]) == 0
    assert "<h3>eval</h3>" in (tmp_path / "page.html").read_text()


def test_a_rewind_forgets_what_it_sets_aside(tmp_path):
    with rlstash.Run(tmp_path) as run:
        for step in range(4):
            run.save(step, {}, metrics={"return": step})
        run.rewind(1)
        run.save(9, {}, metrics={"return": 9})
    assert list(rlstash.open(tmp_path)._reader.stored.metric_history()) == [0, 1, 9]


def test_a_save_without_a_resume_carries_the_metric_history_on(tmp_path):
    train(tmp_path, 3)
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=1)) as run:
        run.save(5, {}, metrics={"return": 5})
    assert list(rlstash.open(tmp_path)._reader.stored.metric_history()) == [0, 1, 2, 5]


def test_an_unreadable_metric_history_is_logged_and_costs_no_save(tmp_path, monkeypatch, caplog):
    def unreadable(*_):
        raise rlstash.StorageError("bad sector")

    train(tmp_path, 3)
    monkeypatch.setattr("rlstash.store.epochs.read_body", unreadable)
    with rlstash.Run(tmp_path) as run:
        run.save(5, {"x": 1})
    assert rlstash.open(tmp_path).load() == {"x": 1}
    assert "bad sector" in caplog.text


@pytest.mark.parametrize(("earlier", "steps"), [([], [0, 1, 2, 3]), ([1], [1, 3])])
def test_a_copied_checkpoint_brings_its_metric_history_to_no_other_run(tmp_path, earlier, steps):
    train(tmp_path / "source", 4)
    for step in earlier:
        with rlstash.Run(tmp_path / "target") as run:
            run.save(step, {}, metrics={"return": -1})
    assert main(["cp", f"{tmp_path / 'source'}@3", str(tmp_path / "target")]) == 0
    assert list(rlstash.open(tmp_path / "target")._reader.stored.metric_history()) == steps


def test_collected_metrics_leave_the_charts_to_the_current_ones(tmp_path):
    with rlstash.Run(tmp_path / "run", keep=rlstash.Keep(last=1)) as run:
        run.save(0, {}, metrics=dict.fromkeys(map(str, range(45)), 0.0))
        run.save(1, {}, metrics={"return": 1})
    assert main(["report", str(tmp_path / "run"), "-o", str(tmp_path / "page.html")]) == 0
    assert "<h3>return</h3>" in (tmp_path / "page.html").read_text()


def test_a_flood_of_collected_checkpoints_is_thinned_evenly():
    steps = [*range(0, 100_000, 500), *range(100_000, 200_000)]
    points = metric_history.before({step: {"return": step} for step in steps}, 200_000)
    assert (len(points), min(points), max(points)) == (200, 0, 199_999)
    assert np.diff(list(points)).max() <= 2 * 200_000 / 200


def test_a_flood_of_close_steps_keeps_as_many_points():
    steps = [0, *range(1_000_000, 1_000_450)]
    assert len(metric_history.before({step: {"return": step} for step in steps}, 2_000_000)) == 200


def test_a_rare_metric_outlasts_frequent_ones_and_a_wide_save():
    points = {}
    for step in range(1000):
        metrics = dict.fromkeys(map(str, range(2000 if step == 900 else 8)), 0.0)
        points = metric_history.before(points, step) | {step: metrics | ({"eval": 1.0} if step % 50 == 7 else {})}
    points = metric_history.before(points, 1000)
    assert [step for step in points if "eval" in points[step]] == list(range(7, 1000, 50))
    assert sum(map(len, points.values())) <= 1000
    assert sum("0" in metrics for metrics in points.values()) > 100


def test_a_long_metric_history_is_bounded_and_evenly_spread():
    points = {}
    for step in range(3000):
        points = metric_history.before(points, step) | {step: {"return": step}}
    assert (len(points), min(points), max(points)) == (201, 0, 2999)
    assert np.diff(list(points)).max() <= 2 * 3000 / 200
    wide = dict.fromkeys(range(50), dict.fromkeys(map(str, range(100)), 0.0))
    assert len(metric_history.before(wide, 50)) == 10
