import pickle
import sys

import numpy as np
import pytest

import processes
import rlstash
from rlstash.storage import Folder
from runs import assert_is, files, state_at, steps_of, write


@pytest.mark.parametrize("name", ["plain", "with space é [1]", "me@lab", "a@best"])
def test_every_way_to_name_a_checkpoint(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / name
    write(f"~/{name}", [1, 2, 3], [1, 9, 2], keep=rlstash.Keep(last=3, by="return"))
    rlstash.open(folder, 1).tag("first")
    for location in (folder, f"{folder}/", f"~/{name}", rlstash.Run(folder)):
        assert [rlstash.open(location, at).step for at in (None, 2, "2", "best", "first")] == [3, 2, 2, 2, 1]
    assert [rlstash.open(f"{folder}@{at}").step for at in ("latest", 2, "best", "first")] == [3, 2, 2, 1]
    checkpoint = rlstash.open(folder)
    assert rlstash.open(checkpoint) is checkpoint
    assert (checkpoint.format, checkpoint.config) == ("rlstash", {})


def test_what_is_not_there_says_what_is_and_nothing_is_written(tmp_path):
    write(tmp_path / "run", [1, 2])
    rlstash.Run(tmp_path / "new")
    before = files(tmp_path)
    for source, message in [
        ("run@7", "steps: 1, 2"),
        ("run@nope", "no tag 'nope'"),
        ("run@best", "Keep"),
        ("new", "no checkpoint yet"),
        ("nowhere", "nowhere"),
        ("nowhere@best", "nowhere"),
    ]:
        with pytest.raises(rlstash.CheckpointNotFound, match=message):
            rlstash.open(f"{tmp_path}/{source}")
    (tmp_path / "empty").mkdir()
    assert steps_of(tmp_path / "new") == steps_of(tmp_path / "nowhere") == steps_of(tmp_path / "empty") == []
    assert files(tmp_path) == before
    assert not (tmp_path / "nowhere").exists()


@pytest.mark.parametrize(
    ("names", "none_yet"),
    [
        (["config.gin", "train/events.out.tfevents.1", "eval/events.out.tfevents.1"], True),
        (["rlstash-run.0123456789ab.tmp"], True),
        (["log.txt", "model.ckpt.data-00000-of-00001"], False),
        (["a/weights.bin", "b/weights.bin"], False),
        (["checkpoint"], False),
        (["log_std.pkl"], False),
        (["tmp/model-100.pkl"], False),
        (["model.pt.part"], False),
    ],
)
def test_logs_are_no_checkpoints_yet_but_what_may_be_one_is_an_error(tmp_path, names, none_yet):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("some words")
    if none_yet:
        assert steps_of(tmp_path) == []
    else:
        with pytest.raises(rlstash.CheckpointNotFound, match="found"):
            steps_of(tmp_path)


def test_a_listing_that_misses_both_the_old_checkpoint_and_the_new_is_repeated(tmp_path, monkeypatch):
    write(tmp_path, [1])
    missing, real = [True], Folder.list

    def listing(self, folder=""):
        return [name for name in real(self, folder) if not (name.endswith(".manifest") and missing and missing.pop())]

    monkeypatch.setattr(Folder, "list", listing)
    assert steps_of(tmp_path) == [1]
    assert not missing


@pytest.mark.parametrize("name", ["", "best", "12", 3])
def test_tags_that_could_not_be_opened_are_refused(tmp_path, name):
    write(tmp_path, [1])
    with pytest.raises((ValueError, TypeError), match="tag"):
        rlstash.open(tmp_path).tag(name)


def test_each_checkpoint_has_its_own_normaliser(tmp_path):
    class Normaliser:
        def __init__(self):
            self.mean, self.count = np.zeros(2), 0

    normaliser = Normaliser()
    with rlstash.Run(tmp_path) as run:
        for step, mean in ((10, 1.0), (20, 5.0)):
            normaliser.mean[:], normaliser.count = mean, step
            run.save(step, {"normaliser": normaliser})
    rlstash.open(tmp_path, 10).restore(normaliser, "normaliser")
    assert (normaliser.mean.tolist(), normaliser.count) == ([1, 1], 10)


def test_loaded_arrays_are_the_callers_and_a_checkpoint_pickles_small(tmp_path):
    write(tmp_path, [1])
    checkpoint = rlstash.open(tmp_path)
    checkpoint.arrays()["weights"][:] = 0
    assert_is(checkpoint.load(), 1)
    assert len(pickle.dumps(checkpoint)) < 1000
    assert_is(pickle.loads(pickle.dumps(checkpoint)).load(), 1)


def test_retries_wait_for_a_file_that_is_being_written(tmp_path, monkeypatch):
    path, whole = tmp_path / "model", pickle.dumps(state_at(1))
    path.write_bytes(whole[:1000])
    with pytest.raises(rlstash.CorruptCheckpoint):
        rlstash.open(path).load()
    monkeypatch.setattr("time.sleep", lambda seconds: path.write_bytes(whole))
    assert_is(rlstash.open(path, retries=1).load(), 1)


def test_opening_a_run_that_is_being_collected_never_fails(tmp_path):
    code = """
        import select
        for step in rlstash.Run(sys.argv[1], keep=rlstash.Keep(last=1)).steps({}, 10**9, every=1):
            if step == 2:
                print("going")
            if select.select([0], [], [], 0)[0]:
                break
    """
    with processes.start(code, tmp_path) as writer:
        processes.expect(writer, "going")
        seen = [rlstash.open(tmp_path).step]
        while seen[-1] < seen[0] + 300:
            assert writer.poll() is None
            seen.append(rlstash.open(tmp_path).step)
        processes.finish(writer)
    assert seen == sorted(seen)


@pytest.mark.skipif(sys.platform == "win32", reason="it removes POSIX names")
def test_the_import_loads_no_framework_and_nothing_posix_only():
    code = """
        heavy = {"torch", "jax", "gymnasium", "scipy", "h5py", "obstore", "typer", "rich", "ray", "matplotlib"}
        print(sorted(heavy & set(sys.modules)))
    """
    assert processes.run(code) == ["[]"]


def test_a_misspelt_metric_shows_those_that_there_are(tmp_path):
    write(tmp_path, [1, 2], [1, 9], keep=rlstash.Keep(best=1, by="retrun"))
    with pytest.raises(rlstash.CheckpointNotFound, match=r"'retrun'\. Its metrics: 'return'"):
        rlstash.open(tmp_path, "best")
