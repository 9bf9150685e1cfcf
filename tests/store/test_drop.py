"""`Keep(drop=)`: which checkpoints lose their parts, that the bytes go, and what each way of reading one says."""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rlstash
from large_runs import kept_up_by
from old_release import process_of
from proof.disk import Disk, mounted
from rlstash import Keep, sources
from rlstash.cli import main
from rlstash.commands.copying import copy
from rlstash.commands.diff import diff
from rlstash.commands.exporting import export
from rlstash.commands.listing import list_checkpoints
from rlstash.commands.upkeep import gc, verify
from rlstash.store import pack_copier, pins, thin_manifest, thinning
from rlstash.store.history import DELETE_MARKER, History, control_file
from rlstash.store.packing import Packer
from runs import disk, files, flip, manifest_of, place_of, steps_of
from store.test_large_runs import WAYS, counting

KEEP = Keep(last=2, every=10, drop=["replay"])
LOST = r"has lost 'replay' to the run's Keep\(drop=...\) rule"


def state_at(step):
    """Nothing compresses, and nothing is left of one step at the next."""
    random = np.random.default_rng(step)
    return {"agent": {"w": random.random(2000), "updates": step}, "replay": random.random(50_000)}


def write(location, steps, keep=KEEP, state=state_at):
    with rlstash.Run(location, keep=keep, global_rng=False) as run:
        for step in steps:
            run.save(step, state(step))


def dropped(location):
    return {row.step: row.dropped for row in list_checkpoints(str(location)).rows}


def is_on_disk(location, array):
    sample = np.asarray(array).tobytes()[64:128]
    return any(sample in Path(location, name).read_bytes() for name in files(location))


def assert_agent_is_there(location, step):
    np.testing.assert_equal(rlstash.open(location, step).load("agent"), state_at(step)["agent"])


@pytest.fixture
def run_of_21(tmp_path):
    write(tmp_path / "run", [10, 19, 20, 21])
    return tmp_path / "run"


@pytest.fixture
def mixed_packs(monkeypatch):
    """As in saves from before the rule had a `drop`."""
    monkeypatch.setattr(Packer, "may_be_dropped", lambda self, path: False)


def test_milestones_lose_the_part_and_its_bytes(tmp_path):
    write(tmp_path, [9, 10, 11, 20, 29, 30, 31])
    assert dropped(tmp_path) == {10: ["replay"], 20: ["replay"], 30: [], 31: []}
    assert [step for step in (10, 20, 30, 31) if is_on_disk(tmp_path, state_at(step)["replay"])] == [30, 31]
    assert disk(tmp_path) < 1.02 * (2 * 400_000 + 4 * 16_000)
    for step in steps_of(tmp_path):
        assert_agent_is_there(tmp_path, step)
    np.testing.assert_equal(rlstash.open(tmp_path, 30).load(), state_at(30))
    assert verify(str(tmp_path)).findings == []
    assert gc(str(tmp_path)).files == []


def test_a_bucket_does_the_same(s3):
    write(s3, [10, 11, 12])
    assert dropped(s3) == {10: ["replay"], 11: [], 12: []}
    assert_agent_is_there(s3, 10)
    assert verify(s3).findings == []


def test_best_and_unscored_ones_lose_it_too_and_are_deleted_in_their_turn(tmp_path):
    with rlstash.Run(tmp_path, keep=Keep(best=1, by="return", unscored=2, drop="replay")) as run:
        for step, metrics in enumerate([{"return": 5}, {"return": 1}, {}, {}]):
            run.save(step, state_at(step), metrics=metrics)
        run.flush()
        assert dropped(tmp_path) == {0: ["replay"], 2: ["replay"], 3: []}
        rlstash.open(tmp_path, 2).record({"return": 6})
        run.save(4, state_at(4))
    assert dropped(tmp_path) == {2: ["replay"], 3: ["replay"], 4: []}
    assert rlstash.open(tmp_path, "best").step == 2
    assert not is_on_disk(tmp_path, state_at(0)["agent"]["w"])


@pytest.mark.parametrize("drop", [[3], [""], ["/"], 3, [np.zeros(3)], b"replay"])
def test_bad_names(drop):
    with pytest.raises((TypeError, ValueError), match="Keep's drop"):
        Keep(drop=drop)


def test_every_way_to_spell_the_names_is_one_rule():
    assert {Keep(drop=each) for each in ("replay", ["replay"], {"replay"}, ("replay/", "replay"))} == {
        Keep(drop="replay")
    }
    assert Keep(drop=None) == Keep(drop=[]) == Keep()


# Pins


def test_a_tagged_one_stays_whole_until_the_tag_moves(tmp_path):
    write(tmp_path, [10])
    rlstash.open(tmp_path).tag("good")
    write(tmp_path, [11, 12])
    np.testing.assert_equal(rlstash.open(tmp_path, "good").load(), state_at(10))
    rlstash.open(tmp_path).tag("good")
    write(tmp_path, [13])
    assert dropped(tmp_path) == {10: ["replay"], 12: [], 13: []}


@pytest.mark.parametrize("name", [None, "eval"])
def test_a_followers_stay_whole_until_it_moves_on(tmp_path, name):
    write(tmp_path, [10])
    with rlstash.follow(tmp_path, name=name) as follower:
        held = follower.poll()
        write(tmp_path, [20, 21, 22])
        assert dropped(tmp_path)[20] == ([] if name else ["replay"])
        np.testing.assert_equal(held.load(), state_at(10))
        while follower.poll():
            pass
        write(tmp_path, [23])
    assert dropped(tmp_path) == {10: ["replay"], 20: ["replay"], 22: [], 23: []}


def test_gc_drops_them_once_the_pin_is_gone_and_a_dry_run_says_so(tmp_path, capsys):
    write(tmp_path, [10])
    with rlstash.follow(tmp_path) as follower:
        follower.poll()
        write(tmp_path, [11, 12])
    before = files(tmp_path)
    foreseen = gc(str(tmp_path), dry_run=True)
    assert main(["gc", str(tmp_path), "--dry-run"]) == 0
    assert "with the dropped parts of steps 10" in capsys.readouterr().out
    assert files(tmp_path) == before
    assert gc(str(tmp_path)) == foreseen
    assert (foreseen.steps, foreseen.thinned, foreseen.size) == ([], [10], sum(before.values()) - disk(tmp_path))
    assert dropped(tmp_path)[10] == ["replay"]


def test_a_tag_that_comes_too_late_says_so_and_a_score_still_counts(tmp_path):
    write(tmp_path, [10])
    scored, tagged = rlstash.open(tmp_path), rlstash.open(tmp_path)
    write(tmp_path, [11, 12])
    scored.record({"return": 3})
    with pytest.warns(rlstash.StashWarning, match="tagged 'late', but it had already lost 'replay'"):
        tagged.tag("late")
    assert rlstash.open(tmp_path, "late") == scored == tagged
    assert rlstash.open(tmp_path, "late").metrics == {"return": 3}


# Reading


@pytest.mark.parametrize("part", [None, "replay", "replay/0"])
def test_what_needs_the_part_says_why_it_cannot(run_of_21, part):
    checkpoint = rlstash.open(run_of_21, 10)
    target = state_at(0)
    for read in (checkpoint.load, checkpoint.arrays, lambda part: checkpoint.restore(target, part)):
        with pytest.raises(rlstash.CheckpointNotFound, match=f"run@10: it {LOST}") as raised:
            read(part)
        assert ("part='agent'" if part is None else "other parts can still be read") in str(raised.value)
    if part is not None:
        with pytest.raises(rlstash.CheckpointNotFound, match=LOST):
            rlstash.load_weights(target["replay"], checkpoint, part=part)
    np.testing.assert_equal(target, state_at(0))


@pytest.mark.parametrize("has_read", [False, True])
def test_a_reader_from_before_the_drop_gets_the_rest_and_the_same_error(tmp_path, has_read):
    write(tmp_path, [10])
    readers = [rlstash.open(tmp_path) for _ in range(3)]
    for reader in readers if has_read else ():
        reader.load("agent/updates")
    write(tmp_path, [11, 12])
    np.testing.assert_equal(readers[0].load("agent"), state_at(10)["agent"])
    for reader, part in zip(readers, ["replay", "replay", None], strict=True):
        with pytest.raises(rlstash.CheckpointNotFound, match=LOST):
            reader.load(part)


def test_the_other_parts_serve_as_ever(run_of_21, tmp_path):
    source, agent = f"{run_of_21}@10", state_at(10)["agent"]
    np.testing.assert_equal(rlstash.open(source).restore(state_at(0)["agent"], "agent"), agent)
    weights = {"w": np.zeros(2000), "updates": 0}
    rlstash.load_weights(weights, source)
    np.testing.assert_equal(weights["w"], agent["w"])
    assert main(["export", source, str(tmp_path / "agent.npz"), "--part", "agent"]) == 0
    np.testing.assert_equal(np.load(tmp_path / "agent.npz")["w"], agent["w"])
    with rlstash.Pool(tmp_path / "pool") as pool:
        np.testing.assert_equal(rlstash.open(pool.add(source, part="agent")).load(), agent)


def test_diff_and_export_take_what_is_left_and_say_so(run_of_21, tmp_path):
    source = f"{run_of_21}@10"
    write(tmp_path / "whole", [10])
    with pytest.warns(rlstash.StashWarning, match=f"run@10 {LOST}.* Only the rest is compared"):
        assert diff(source, str(tmp_path / "whole")) == diff(str(tmp_path / "whole"), source) == ([], 2, (1, 1))
    with pytest.warns(rlstash.StashWarning, match=LOST):
        assert {change.path for change in diff(source, str(run_of_21)).changes} == {"agent/w", "agent/updates"}
    with pytest.warns(rlstash.StashWarning, match=f"run@10 {LOST}.* The rest is exported"):
        export(sources.reader(source), None, str(tmp_path / "all.npz"), "npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "all.npz")), {"agent/w": state_at(10)["agent"]["w"]})


def test_a_killed_collectors_marker_is_not_called_a_deletion(run_of_21, monkeypatch):
    monkeypatch.setattr(pins, "protect", partial(pins.protect, patience=0))
    checkpoint = rlstash.open(run_of_21, 10)
    stored = checkpoint._reader.stored
    stored.storage.create(control_file(stored.manifest.id, DELETE_MARKER, pins.token()).name, [])
    with pytest.raises(rlstash.CheckpointNotFound, match=r"has begun to delete .* try again"):
        checkpoint.record({"score": 1})


def test_the_commands_show_it(run_of_21, tmp_path, capsys):
    def said(*words, exit=0):
        assert main(list(map(str, words))) == exit
        return "".join(capsys.readouterr())

    assert "every; dropped replay" in said("ls", run_of_21)
    assert [row["dropped"] for row in json.loads(said("ls", run_of_21, "--json"))] == [["replay"], [], []]
    lines = [line.split()[:2] for line in said("show", f"{run_of_21}@10").splitlines()]
    assert ["dropped", "replay"] in lines
    assert ["replay", "dropped"] in lines
    assert json.loads(said("show", f"{run_of_21}@10", "--json"))["dropped"] == ["replay"]
    assert "No damage in 3 checkpoints" in said("verify", run_of_21)
    assert "updates" in said("diff", f"{run_of_21}@10", run_of_21, "--part", "agent", exit=1)
    assert "has lost 'replay'" in said("export", f"{run_of_21}@10", tmp_path / "no.npz", "--part", "replay", exit=1)
    assert "run@10: it has lost 'replay'" in said("diff", f"{run_of_21}@10", run_of_21, "--part", "replay", exit=1)
    said("report", run_of_21, "-o", tmp_path / "report.html")
    assert "dropped replay" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("mixed_packs")
def test_damage_to_what_is_left_is_still_damage(run_of_21):
    file, offset = place_of(run_of_21, 10, "agent/w")
    assert file == manifest_of(run_of_21, 10)
    flip(file, offset)
    assert [(each.step, each.arrays) for each in verify(str(run_of_21)).findings] == [(10, ("agent/w",))]
    with pytest.raises(rlstash.CorruptCheckpoint, match="agent/w"):
        rlstash.open(run_of_21, 10).load("agent")


@pytest.mark.usefixtures("mixed_packs")
def test_a_drop_does_not_hide_damage(tmp_path):
    write(tmp_path, [10])
    flip(*place_of(tmp_path, 10, "agent/w"))
    write(tmp_path, [11, 12])
    assert dropped(tmp_path)[10] == ["replay"]
    assert [(each.step, each.arrays) for each in verify(str(tmp_path)).findings] == [(10, ("agent/w",))]


# Going on from one


def test_a_rewind_to_one_is_refused_and_sets_nothing_aside(run_of_21):
    with rlstash.Run(run_of_21, keep=KEEP, global_rng=False) as run:
        with pytest.raises(rlstash.CheckpointNotFound, match=f"{LOST}.*cannot be rewound.*whole: 21, 20"):
            run.rewind(10)
        assert run.resume(state_at(0))[1] == 22


def test_a_warm_start_from_one_is_refused(run_of_21, tmp_path):
    state = state_at(0)
    with rlstash.Run(tmp_path / "fork") as run, pytest.raises(rlstash.CheckpointNotFound, match=f"{LOST}.*warm start"):
        run.resume(state, warm_start=f"{run_of_21}@10")
    np.testing.assert_equal(state, state_at(0))


def test_a_fallback_stops_at_one_and_names_the_way_on(tmp_path):
    write(tmp_path, [5])
    rlstash.open(tmp_path).tag("early")
    write(tmp_path, [10, 11, 12])
    for manifest in [manifest_of(tmp_path, step) for step in (11, 12)]:
        flip(manifest, -1)
    state = state_at(0)
    with rlstash.Run(tmp_path, keep=KEEP, global_rng=False) as run:
        with pytest.raises(rlstash.CorruptCheckpoint, match=rf"2 later .*{LOST}.*run.rewind\(step\).*whole: 5\."):
            run.resume(state)
        np.testing.assert_equal(state, state_at(0))
        assert steps_of(tmp_path) == [5, 10, 11, 12]
        run.rewind(5)
        np.testing.assert_equal(run.resume(state), (state_at(5), 6))


# Copies


def test_a_copy_lacks_the_same_parts(run_of_21, tmp_path):
    assert copy(run_of_21, tmp_path / "all") == [10, 20, 21]
    write(run_of_21, [22])
    assert copy(run_of_21, tmp_path / "all") == [22]
    assert dropped(tmp_path / "all") == dropped(run_of_21) == {10: ["replay"], 20: ["replay"], 21: [], 22: []}
    assert disk(tmp_path / "all") < 1.02 * disk(run_of_21)
    copy(f"{run_of_21}@10", tmp_path / "one")
    assert_agent_is_there(tmp_path / "one", 10)
    with rlstash.Run(tmp_path / "one") as run, pytest.raises(rlstash.CheckpointNotFound, match="cannot resume"):
        run.resume(state_at(0))


def test_one_that_loses_its_parts_while_it_is_copied_is_not_left_out(tmp_path, monkeypatch):
    write(tmp_path / "run", [10, 11])
    read = pack_copier.read_stored

    def drop_first(*arguments):
        monkeypatch.undo()
        write(tmp_path / "run", [12])
        return read(*arguments)

    monkeypatch.setattr(pack_copier, "read_stored", drop_first)
    copy(tmp_path / "run", tmp_path / "copy")
    assert dropped(tmp_path / "copy") == {10: ["replay"], 11: []}
    assert_agent_is_there(tmp_path / "copy", 10)


# Rules that change


def test_a_new_rule_applies_to_the_old_checkpoints_and_gives_nothing_back(tmp_path):
    write(tmp_path, [10, 20, 21], keep=Keep(every=10))
    write(tmp_path, [22])
    assert dropped(tmp_path) == {10: ["replay"], 20: ["replay"], 21: [], 22: []}
    opened_before = rlstash.open(tmp_path, 10)
    write(tmp_path, [30, 31], keep=Keep(every=10, drop="agent/updates"))
    both = ["replay", "agent/updates"]
    assert dropped(tmp_path) == {10: both, 20: both, 30: ["agent/updates"], 31: []}
    write(tmp_path, [40, 41], keep=Keep(every=10))
    assert dropped(tmp_path) == {10: both, 20: both, 30: ["agent/updates"], 40: [], 41: []}
    np.testing.assert_equal(opened_before.load("agent/w"), state_at(10)["agent"]["w"])
    np.testing.assert_equal(rlstash.open(tmp_path, 30).load("replay"), state_at(30)["replay"])
    assert verify(str(tmp_path)).findings == []


def test_a_misspelt_name_is_told_at_the_first_save_and_can_be_mended(tmp_path):
    with pytest.warns(rlstash.StashWarning, match="'repaly' matches nothing.*Did you mean 'replay'") as said:
        write(tmp_path, [10, 11], keep=Keep(every=10, drop="repaly"))
    assert len(said) == 1
    np.testing.assert_equal(rlstash.open(tmp_path, 10).load(), state_at(10))
    assert dropped(tmp_path) == {10: [], 11: []}
    write(tmp_path, [12])
    assert dropped(tmp_path)[10] == ["replay"]


def test_a_save_takes_only_a_share_of_a_backlog_and_never_looks_at_it_again(tmp_path, monkeypatch):
    write(tmp_path, [10, 20, 30, 40, 50, 51], keep=Keep(every=10))
    monkeypatch.setattr(thinning, "PER_SAVE", 2)
    made, make = [], thin_manifest.make
    monkeypatch.setattr(thin_manifest, "make", lambda *args: made.append(args[1].number) or make(*args))
    with rlstash.Run(tmp_path, keep=KEEP) as run:
        for step, expected in [(52, 2), (53, 4), (54, 5), (55, 5)]:
            run.save(step, state_at(step))
            run.flush()
            assert len(made) == expected
    assert sorted(made) == [10, 20, 30, 40, 50]


# What is shared


def test_chunks_that_a_kept_part_shares_by_digest_stay(tmp_path):
    def state(step):
        replay = state_at(step)["replay"]
        return {"replay": replay, "first_rows": replay[:4096].copy()}

    write(tmp_path, [10, 11, 12], state=state)
    np.testing.assert_equal(rlstash.open(tmp_path, 10).load("first_rows"), state(10)["first_rows"])
    assert not is_on_disk(tmp_path, state(10)["replay"][10_000:])


@pytest.mark.usefixtures("mixed_packs")
def test_a_pack_that_kept_parts_fill_stays_shared(tmp_path):
    frozen = np.random.default_rng(0).random(500_000)
    write(tmp_path, range(0, 60, 10), state=lambda step: {"frozen": frozen, "replay": state_at(step)["replay"]})
    assert disk(tmp_path) < frozen.nbytes + 4 * 400_000
    np.testing.assert_equal(rlstash.open(tmp_path, 20).load("frozen"), frozen)


@pytest.mark.usefixtures("mixed_packs")
def test_frozen_weights_that_share_a_pack_with_the_part_are_not_copied_for_every_milestone(tmp_path):
    state = {"frozen": np.random.default_rng(0).random(100_000), "replay": state_at(1)["replay"]}
    write(tmp_path, range(0, 100, 10), state=lambda step: state)
    assert disk(tmp_path) < 2 * (800_000 + 400_000)
    np.testing.assert_equal(rlstash.open(tmp_path, 50).load("frozen"), state["frozen"])


@pytest.mark.parametrize("arrays", [1, 100])
def test_frozen_weights_are_on_disk_once(tmp_path, arrays):
    frozen = np.random.default_rng(0).random(100_000)

    def state(step):
        return {"frozen": frozen, "replay": [each.copy() for each in np.split(state_at(step)["replay"], arrays)]}

    write(tmp_path, range(1, 32), state=state)
    assert disk(tmp_path) < 1.1 * (800_000 + 2 * 400_000)


@pytest.mark.parametrize("make", [list, lambda values: [{str(value): [value]} for value in values]])
def test_bulk_that_lies_in_the_structure_goes_too(tmp_path, make):
    def state(step):
        return state_at(step) | {"replay": make(state_at(step)["replay"][:5000].tolist())}

    write(tmp_path, [10, 11, 12], state=state)
    assert manifest_of(tmp_path, 10).stat().st_size < 18_000
    assert_agent_is_there(tmp_path, 10)


@pytest.mark.parametrize("way", WAYS)
def test_a_save_does_no_work_for_the_milestones_that_are_thin_already(tmp_path, way):
    work = []
    for milestones in (10, 40):
        keep = Keep(every=2, drop="replay")
        with mounted(Disk()), kept_up_by(way, few=0), rlstash.Run(tmp_path / str(milestones), keep=keep) as run:
            for step in range(0, 2 * milestones, 2):
                run.save(step, {"replay": step})
            heads = mock.patch.object(History, "head", autospec=True, side_effect=History.head)
            with counting() as calls, heads as head:
                for step in range(1000, 1004):
                    run.save(step, {"replay": step})
        work.append((calls, head.call_count))
    assert work[0] == work[1]


# Release 0.1

RELEASED = """
    from rlstash.storage import Folder
    from rlstash.store.collection import gc

    def resume():
        with rlstash.Run(path, keep=rlstash.Keep(), global_rng=False) as run:
            run.resume({"agent": {}, "replay": None})
    def read(step):
        return rlstash.open(path, step).load("agent/updates")
"""


def test_release_0_1s_checkpoints_lose_parts_too_and_it_then_refuses_the_run(tmp_path, released_source):
    def attempt(code):
        before = files(tmp_path)
        result = old.run(code, path=tmp_path)
        assert before.items() <= files(tmp_path).items()
        return result

    with process_of(released_source) as old:
        assert old.run(RELEASED) is None
        saves = """
            with rlstash.Run(path, global_rng=False) as run:
                for step in (10, 11):
                    random = np.random.default_rng(step)
                    agent = {"w": random.random(2000), "updates": step}
                    run.save(step, {"agent": agent, "replay": random.random(50_000)})
        """
        assert attempt(saves) is None
        write(tmp_path, [12])
        assert dropped(tmp_path) == {10: ["replay"], 11: [], 12: []}
        assert not is_on_disk(tmp_path, state_at(10)["replay"])
        assert_agent_is_there(tmp_path, 10)
        for code in ("read(10)", "read(12)", "resume()", "gc(Folder(path), set_aside=True)"):
            assert attempt(code).startswith("UnsupportedFormat")
        write(tmp_path, [13], keep=Keep(every=10))  # only the thin manifest tells of the rule now
        for code in ("read(10)", "gc(Folder(path), set_aside=True)"):
            assert attempt(code).startswith("UnsupportedFormat")
