"""Seeded random histories of saves, each compared with a deep copy of the state."""

import copy
import itertools
import random
import shutil

import numpy as np
import pytest

import rlstash
from rlstash.storage import Folder
from rlstash.store import changes, last_save, staging

SIZES = [0, 8, 8192, 8200, 16_384, 100_000, 700_000, 3_000_000]
DTYPES = ["u1", ">i2", "f4", "f8", "M8[s]", [("a", "u4"), ("b", "f4")]]
NAMES = ["a", "b", "c", "d/e"]


class Ring:
    def __init__(self, rng):
        rows, width = rng.choice([(1, 20_000), (7, 9_001), (5_000, 333)])
        self.obs = np.zeros((rows, 2 * width), np.uint8)[:, :: rng.choice([1, 2])]
        self.obs = np.asfortranarray(self.obs) if rng.random() < 0.2 else self.obs
        self.done, self.added = np.zeros(rows), 0
        rlstash.ring(self, "obs", "done", added="added")

    def add(self, rng):
        rows = len(self.obs)
        count = rng.choice([0, 1, 2, rows // 50, rows // 3, rows - 1, rows, rows + 1])
        at = np.arange(self.added, self.added + count) % rows
        self.obs[at] = content(rng, self.obs[:1].size * count).reshape(count, self.obs.shape[1])
        self.done[at] = rng.random()
        self.added += count


def content(rng, size):
    """Zeros, one byte repeated, bytes that compress, or noise."""
    low, high = rng.choice([(0, 1), (7, 8), (0, 4), (0, 256), (0, 256)])
    return np.random.default_rng(rng.getrandbits(32)).integers(low, high, size, np.uint8)


def change(rng, state):
    name, other = rng.sample(NAMES, 2)
    old = np.frombuffer(state[name].tobytes(), np.uint8).copy()
    match rng.choice(["new", "resize", "patch", "patch", "swap", "twin", "collide", "rebind", "nothing"]):
        case "new":
            state[name] = content(rng, rng.choice(SIZES)).view(rng.choice(DTYPES))
        case "resize":
            size = rng.choice(SIZES)
            state[name] = np.concatenate([old[:size], content(rng, max(0, size - len(old)))]).view(rng.choice(DTYPES))
        case "patch":
            part = old[rng.randint(0, len(old)) :][: rng.choice([1, 20_000])]
            part[:] = content(rng, len(part))
            state[name] = np.repeat(old, 2)[::2] if rng.random() < 0.3 else old
        case "swap":
            state[name], state[other] = state[other], state[name]
        case "twin":
            state[other] = old
        case "collide":
            state["d"] = {} if state["d"] else {"e": old}
        case "rebind":
            state["rings"] = rng.choice([state["rings"][::-1], [Ring(rng), state["rings"][1]]])
    rng.choice(state["rings"]).add(rng)


def flat(tree):
    if isinstance(tree, np.ndarray):
        return tree.dtype, tree.shape, tree.tobytes()
    if isinstance(tree, int):
        return tree
    items = enumerate(tree) if isinstance(tree, list) else getattr(tree, "__dict__", tree).items()
    return {key: flat(value) for key, value in items}


def failing(create, after, error):
    calls = itertools.count()

    def fail(self, name, *args, **options):
        if name.startswith("packs/") and next(calls) == after:
            raise error
        create(self, name, *args, **options)

    return fail


@pytest.mark.filterwarnings("ignore:Rows of")
@pytest.mark.parametrize("seed", range(3))
def test_every_checkpoint_equals_the_state_that_was_saved(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(staging, "SLAB_BYTES", 2 << 20)  # so that saves overflow
    monkeypatch.setattr(staging, "MAX_SLABS", 2)
    monkeypatch.setattr(changes, "_RECHECK_BYTES", 1)  # so that the rotating checks hide nothing
    monkeypatch.setattr(last_save, "AUDIT_BYTES", 1)
    rng, saved = random.Random(seed), {}
    state = {name: content(rng, rng.choice(SIZES)) for name in NAMES} | {"d": {}, "rings": [Ring(rng), Ring(rng)]}
    with rlstash.Run(tmp_path, keep=rlstash.Keep(last=2), global_rng=False) as run:
        for step in range(40):
            before = flat(copy.deepcopy(state))
            with monkeypatch.context() as patch:
                if rng.random() < 0.15:
                    error = rng.choice([rlstash.StorageError("full"), KeyboardInterrupt()])
                    patch.setattr(Folder, "create", failing(Folder.create, rng.randrange(3), error))
                try:
                    run.save(step, state)
                    change(rng, state)
                    run.flush()
                    saved[step] = before
                except (rlstash.StorageError, KeyboardInterrupt) as raised:
                    if raised is not error:
                        raise
            kept = rlstash.checkpoints(run)
            assert [each.step for each in kept][-1:] == list(saved)[-1:]
            wrong = [each.step for each in kept if flat(each.load()) != saved[each.step]]
            assert not wrong
            if len(kept) > 1 and rng.random() < 0.05:
                run.rewind(kept[-2].step)
                saved.popitem()
    shutil.rmtree(tmp_path)
