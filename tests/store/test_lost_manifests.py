"""A run that has lost its manifests is damaged. One whose first save never ended is new."""

import json
import signal

import pytest

import processes
import rlstash
from rlstash.cli import main
from rlstash.storage import Folder, locate
from rlstash.store.collection import gc
from rlstash.store.history import History
from rlstash.store.verify import verify
from runs import blank, state_at, steps_of, write


@pytest.fixture(params=["folder", "bucket"])
def location(request, tmp_path):
    return str(tmp_path) if request.param == "folder" else request.getfixturevalue("s3")


def lose(location, *kinds):
    storage = locate(location)
    for name in storage.list("control"):
        if name.endswith(kinds):
            storage.delete(f"control/{name}")


def several_saves(location):
    write(location, [1, 2, 3], keep=rlstash.Keep(last=1))


def a_restart(location):
    write(location, [1])
    write(location, [2])


def one_save_and_finish(location):
    with rlstash.Run(location) as run:
        run.save(1, state_at(1))
        run.finish()


def one_save_and_a_tag(location):
    write(location, [1])
    rlstash.open(location).tag("paper")


def one_save_and_a_lost_base(location):
    write(location, [1])
    lose(location, ".base")


@pytest.mark.parametrize(
    "past", [several_saves, a_restart, one_save_and_finish, one_save_and_a_tag, one_save_and_a_lost_base]
)
def test_it_is_damaged_and_nothing_deletes_its_packs(location, past, capsys):
    past(location)
    lose(location, ".manifest")
    packs = sorted(locate(location).list("packs"))
    for call in (lambda run: run.resume(blank()), lambda run: run.save(0, blank()), rlstash.Run.finish) * 2:
        with rlstash.Run(location) as run, pytest.raises(rlstash.CorruptCheckpoint, match="manifests are missing"):
            call(run)
    assert main(["verify", location, "--json"]) == 1
    assert [each["file"] for each in json.loads(capsys.readouterr().out)["findings"]] == ["control"]
    for flags in ([], ["--set-aside"], ["--dry-run"]):
        assert main(["gc", location, *flags]) == 1
        assert "manifests are missing" in capsys.readouterr().err
    assert sorted(locate(location).list("packs")) == packs


@pytest.mark.parametrize("failures", [0, 2])
def test_a_first_save_that_was_killed_before_its_manifest_is_no_damage(location, failures):
    code = f"""
        from contextlib import suppress
        from rlstash.store import epochs
        from runs import state_at

        run = rlstash.Run(sys.argv[1])
        encode_manifest = epochs.encode_manifest
        epochs.encode_manifest = lambda *_: 1 / 0
        for step in range({failures}):
            with suppress(ZeroDivisionError):
                run.save(step, state_at(step))
                run.flush()
        epochs.encode_manifest = encode_manifest
        epochs.Epochs.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        run.save(5, state_at(5))
        run.flush()
    """
    for _ in range(2):
        processes.run(code, location, exit=-signal.SIGKILL)
        assert locate(location).list("packs")
        assert verify(History(locate(location))) == []
        gc(locate(location))
    with rlstash.Run(location) as run:
        assert run.resume(blank())[1] == 0
    assert not locate(location).list("packs")


def test_a_run_that_finished_with_no_save_is_no_damage(tmp_path):
    rlstash.Run(tmp_path).finish()
    assert verify(History(Folder(tmp_path))) == []
    write(tmp_path, [1])
    assert steps_of(tmp_path) == [1]


def test_a_listing_from_before_the_first_save_is_no_damage(tmp_path):
    with rlstash.Run(tmp_path) as run:
        run.resume(blank())
        history = History(Folder(tmp_path))
        for step in (1, 2):
            run.save(step, state_at(step))
    assert verify(history) == []
