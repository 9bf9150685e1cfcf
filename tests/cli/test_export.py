import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import rlstash
from rlstash.readers import RunReader
from rlstash.storage import atomic
from runs import files, flip, place_of, state_at, write


def save(state):
    with rlstash.Run("run", global_rng=False) as run:
        run.save(0, state)


@pytest.mark.parametrize("name", ["w.safetensors", "w.npz", "W.PT"])
def test_the_formats_own_reader_gets_the_same_arrays(cli, name):
    import torch

    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = {"file": grid, "tied": grid, "a/turned": grid.T, "big": grid.astype(">f8"), "count": np.array(3)}
    arrays |= {"none": np.zeros((0, 2), np.uint8), "mask": grid > 1}
    save({"part": arrays | {"lr": 0.1}, "other": np.ones(1)})
    assert cli("export", "run", name, "--part", "part").out.startswith(f"Wrote 7 arrays to {name}")
    if name == "W.PT":
        found = {key: tensor.numpy() for key, tensor in torch.load(name, weights_only=True).items()}
    else:
        found = dict(np.load(name)) if name == "w.npz" else safetensors.numpy.load_file(name)
    assert found.keys() == arrays.keys()
    for key, array in arrays.items():
        assert (found[key].dtype.name, found[key].shape) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(found[key], array)


@pytest.mark.parametrize("format", ["torch", "safetensors"])
def test_a_module_goes_back_into_torch(cli, format):
    import safetensors.torch
    import torch

    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 4, dtype=torch.bfloat16), torch.nn.BatchNorm1d(4))

    model, fresh = build(), build()
    save({"model": model, "optim": torch.optim.SGD(model.parameters())})
    cli("export", "run", "out", "--part", "model", "--format", format)
    load = safetensors.torch.load_file if format == "safetensors" else lambda f: torch.load(f, weights_only=True)
    fresh.load_state_dict(load("out"))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_part_may_be_one_array_or_the_start_of_flat_names(cli):
    save({"model": {"actor.weight": np.ones(2), "critic.weight": np.zeros(2)}})
    for part, key in ("model/actor", "weight"), ("model/actor.weight", "actor.weight"):
        cli("export", "run", "w.npz", "--part", part)
        assert {name: array.tolist() for name, array in np.load("w.npz").items()} == {key: [1, 1]}


@pytest.mark.filterwarnings("always:.*(cannot hold|widened):rlstash.StashWarning")
def test_what_a_format_cannot_hold_is_announced(cli):
    save({"w": np.ones(2, ml_dtypes.bfloat16), "args": np.array("text")})
    err = cli("export", "run", "w.safetensors").err
    assert err == "rlstash: warning: The safetensors format cannot hold 'args' (<U4). Left out: 1 array.\n"
    assert list(safetensors.numpy.load_file("w.safetensors")) == ["w"]
    assert "cannot hold 'args'" in cli.error("export", "run", "x.safetensors", "--part", "args")
    assert "widened to float32" in cli("export", "run", "w.npz").err
    assert (np.load("w.npz")["w"].tolist(), np.load("w.npz")["args"]) == ([1, 1], "text")


@pytest.mark.parametrize("key", ["__metadata__", "a\0b", "\udc80"])
def test_a_name_that_a_format_cannot_hold(cli, key):
    save({key: np.ones(1)})
    assert "cannot hold the name" in cli.error("export", "run", "w.safetensors")


def test_a_live_run_does_not_collect_what_is_being_exported(cli, monkeypatch):
    def slowly(reader, part):
        for step in 2, 3:
            run.save(step, state_at(step))
            run.flush()
        return load(reader, part)

    load = RunReader.load
    monkeypatch.setattr(RunReader, "load", slowly)
    with rlstash.Run("run", keep=rlstash.Keep(last=1)) as run:
        run.save(1, state_at(1))
        run.flush()
        cli("export", "run", "w.npz")
    np.testing.assert_array_equal(np.load("w.npz")["weights"], state_at(1)["weights"])
    assert cli.json("gc", "run")["steps"] == [1]


def test_a_failure_leaves_every_file_as_it_was(cli, monkeypatch):
    write("run", [1])
    cli("export", "run", "w.npz")
    Path("folder.npz").mkdir()
    flip(*place_of("run", 1, "weights"))
    monkeypatch.setitem(sys.modules, "torch", None)
    before, content = files("."), Path("w.npz").read_bytes()
    for words, says in [
        ("run w.npz", "weights"),
        ("run w.npz --part step", "holds no arrays"),
        ("run w.npz --part bufer", "Did you mean 'buffer'?"),
        ("run w.pt --part buffer", "needs torch"),
        ("run absent/w.npz", "a folder that exists"),
        ("run folder.npz", "an ordinary file"),
        ("w.npz ./w.npz", "the source itself"),
    ]:
        assert says in cli.error("export", *words.split())
    assert (files("."), Path("w.npz").read_bytes()) == (before, content)


@pytest.mark.parametrize(
    "command", ["export run out/w.safetensors", "export run out/w.npz", "report run -o out/r.html"]
)
def test_the_file_is_synced_before_it_is_named_and_its_folder_after(cli, monkeypatch, command):
    def sync(descriptor):
        synced = os.fstat(descriptor)
        if synced.st_ino == os.stat("out").st_ino:
            events.append(("folder", os.listdir("out")))
        elif synced.st_ino in [each.stat().st_ino for each in Path("out").iterdir()]:
            events.append(("file", synced.st_size, file.exists()))

    write("run", [1])
    os.mkdir("out")
    file = Path(command.split()[-1])
    events = []
    monkeypatch.setattr(atomic, "sync_file", sync)
    cli(*command.split())
    assert events == [("file", file.stat().st_size, False), ("folder", [file.name])]


def test_a_new_file_gets_the_usual_mode_and_a_replaced_one_keeps_its_own(cli):
    write("run", [1])
    file = Path("w.safetensors")
    Path("usual").touch()
    cli("export", "run", file)
    assert file.stat().st_mode == Path("usual").stat().st_mode
    file.chmod(0o440)
    cli("export", "run", file)
    assert file.stat().st_mode & 0o777 == 0o440
