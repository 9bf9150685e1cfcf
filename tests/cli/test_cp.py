import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

import processes
import rlstash
from rlstash.commands.copying import copy
from runs import assert_is, blank, disk, files, flip, place_of, state_at, steps_of, write

KEEP = rlstash.Keep(last=2, best=1, by="return")


def essentials(cli, location):
    return [[row[key] for key in ("step", "time", "metrics", "kept", "tags")] for row in cli.json("ls", location)]


def test_a_copy_is_the_same_run(cli):
    np.random.seed(1)
    write("run", [1, 2, 3, 4], [9, 1, 2, 3], keep=KEEP, config={"lr": 0.1})
    expected = np.random.random()
    rlstash.open("run@3").tag("paper")
    rlstash.open("run@3").record({"eval": 5})
    before = files("run")
    assert cli("cp", "run", "copy").out == "Copied 3 checkpoints to copy, up to step 4.\n"
    assert files("run") == before
    assert essentials(cli, "copy") == essentials(cli, "run")
    assert disk("copy") < 1.1 * disk("run")  # what checkpoints shared, they still share
    assert (rlstash.open("copy@best").step, rlstash.open("copy").config) == (1, {"lr": 0.1})
    with rlstash.Run("copy") as run:
        state, start = run.resume(blank())
    assert_is(state, 4)
    assert (start, np.random.random()) == (5, expected)


def test_copying_again_brings_it_up_to_date(cli):
    write("run", [1, 2], [9, 1], keep=KEEP)
    cli("cp", "run", "copy")
    before = files("copy")
    assert (cli("cp", "run", "copy").out, files("copy")) == ("copy is up to date.\n", before)
    rlstash.open("run@1").tag("paper")
    write("run", [3, 4, 5], [1, 2, 3], keep=KEEP)  # collects the copy's newest, which the next restart then forgets
    with rlstash.Run("run", keep=KEEP) as run:
        run.finish()
    assert "Copied 2 checkpoints" in cli("cp", "run", "copy").out
    assert essentials(cli, "copy") == essentials(cli, "run")
    assert "The run is finished." in cli("ls", "copy").out


def test_one_checkpoint_and_a_member(cli, league):
    write("run", [1, 2, 3], [1, 9, 2], keep=KEEP)
    cli("cp", "run@best", "copy")
    assert "up to date" in cli("cp", "run@best", "copy").out
    cli("cp", "run@2", "copy", "--step", 70)
    assert_is(rlstash.open("copy@70").load(), 2)
    cli("cp", f"{league()}@paper", "member")
    assert (steps_of("member"), rlstash.open("member").load("w")[0]) == ([0], 1.5)


def test_another_tools_files(cli):
    Path("trax").mkdir()
    for epoch in 1, 2, 3:
        Path(f"trax/model-{epoch:06}.pkl").write_bytes(pickle.dumps(([np.full(3, epoch)], (), 0)))
        assert "Copied 1 checkpoint" in cli("cp", "trax", "copy").out
        cli("diff", "trax", f"copy@{epoch}")
    np.savez("w.npz", w=np.ones(2))
    assert "give a later --step" in cli.error("cp", "w.npz", "copy")
    cli("cp", "w.npz", "copy", "--step", 9)
    assert steps_of("copy") == [1, 2, 3, 9]
    assert cli.json("show", "copy")["parent"].endswith("w.npz")


def test_nothing_at_the_destination_is_harmed(cli, league):
    write("run", [5, 6])
    write("other", [1], keep=rlstash.Keep(last=1))
    write("rewound", [1, 2])
    cli("cp", "rewound", "ahead")
    with rlstash.Run("rewound") as run:
        run.rewind(1)
        run.save(3, state_at(3))
    league()
    Path("file").touch()
    before = files(".")
    for words, says in [
        ("run other", "not from this run's history"),
        ("rewound ahead", "not from this run's history"),
        ("run@6 other", "would delete its own checkpoints"),
        ("other@1 run", "at step 6 already"),
        ("run ./run/", "the source itself"),
        ("run league", "holds a pool"),
        ("league new", "is a pool"),
        ("run file", "A file is where a folder is wanted"),
        ("run new --step 3", "holds 2"),
        ("absent new", "no file or folder"),
    ]:
        assert says in cli.error("cp", *words.split())
    assert files(".") == before
    assert not Path("new").exists()


def test_damage_is_not_copied(cli):
    write("run", [1, 2, 3])
    flip(*place_of("run", 2, "weights"))
    assert "weights" in cli.error("cp", "run", "copy")
    assert cli.json("verify", "copy")["sound"] == [1, 3]


def test_large_arrays_and_progress(tmp_path):
    with rlstash.Run(tmp_path / "run") as run:
        run.save(1, state_at(1, 500_000))
        run.save(2, state_at(2, 500_000))
    heard = []
    assert copy(tmp_path / "run", tmp_path / "copy", progress=lambda *pair: heard.append(pair)) == [1, 2]
    assert_is(rlstash.open(tmp_path / "copy").load(), 2, 500_000)
    assert len(heard) > 2
    assert max(heard)[0] == heard[0][1] >= 12_000_000


def test_a_checkpoint_is_held_while_it_is_copied(tmp_path):
    with rlstash.Run(tmp_path / "run", keep=rlstash.Keep(last=1)) as run:
        run.save(1, state_at(1))
        run.flush()
        later = [3, 2]

        def train(done, total):
            while later:
                run.save(step := later.pop(), state_at(step))
                run.flush()

        assert copy(tmp_path / "run", tmp_path / "copy", progress=train) == [1]
        run.save(4, state_at(4))
    assert_is(rlstash.open(tmp_path / "copy").load(), 1)
    assert steps_of(tmp_path / "run") == [4]


@pytest.fixture
def live(tmp_path):
    """A process that saves as fast as it can and keeps one checkpoint, until its stdin closes."""
    code = """
        import select
        from runs import state_at
        with rlstash.Run(sys.argv[1], keep=rlstash.Keep(last=1)) as run:
            run.save(step := 0, state_at(0))
            run.flush()
            print("saved")
            while not select.select([0], [], [], 0)[0]:
                run.save(step := step + 1, state_at(step))
        print(step)
    """
    with processes.start(code, tmp_path / "run") as writer:
        processes.expect(writer, "saved")
        yield writer


def test_beside_a_live_writer(cli, live):
    seen = set()
    while len(seen) < 6:
        assert live.poll() is None
        for source, destination in ("run", "copy"), ("run@latest", "latest"):
            cli("cp", source, destination)
            for checkpoint in rlstash.checkpoints(destination):
                assert_is(checkpoint.load(), checkpoint.step)
        seen.add(rlstash.open("copy").step)
        assert cli.json("ls", "run")
        assert cli.json("verify", "run")["ok"]
        assert cli.json("show", "run")["step"] >= max(seen)
        cli("export", "run", "w.npz")
        cli("gc", "run")
    cli.error("cp", "copy", "run", "--step", 10**9)
    (last,) = processes.finish(live)  # none of this disturbed it
    cli("cp", "run", "copy")
    assert_is(rlstash.open("copy").load(), int(last))


def test_a_copy_into_a_run_that_another_process_writes_is_refused(cli):
    write("source", [5])
    code = """
        with rlstash.Run("run") as run:
            run.save(0, {})
            run.flush()
            print("saved")
            sys.stdin.read()
            run.save(1, {})
    """
    with processes.start(code) as writer:
        processes.expect(writer, "saved")
        assert "Another process on this host is writing" in cli.error("cp", "source@5", "run")
        processes.finish(writer)
    assert steps_of("run") == [0, 1]


def test_a_killed_copy_goes_on(cli):
    write("run", [1, 2, 3])
    code = """
        from rlstash.commands.copying import copy
        copy("run", "copy", progress=lambda done, total: done > total / 2 and os.kill(os.getpid(), signal.SIGKILL))
    """
    processes.run(code, exit=-signal.SIGKILL)
    assert steps_of("copy") == [1]
    assert "Copied 2 checkpoints" in cli("cp", "run", "copy").out
    assert cli.json("verify", "copy")["sound"] == [1, 2, 3]
