"""torchdata's StatefulDataLoader: the batches and the global generator go on as in an unbroken run."""

import multiprocessing
import random

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import rlstash

pytestmark = pytest.mark.filterwarnings("ignore:.set_vital. is deprecated")

STEPS = 8  # an epoch has three batches


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + torch.rand(())


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(6))


class Shuffling(torch.utils.data.IterableDataset):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        return iter(self.rng.sample(range(6), 6))


def shuffled_by_own_generator(**options):
    return StatefulDataLoader(range(6), 2, shuffle=True, generator=torch.Generator().manual_seed(1), **options)


LOADERS = {
    "in order": lambda: StatefulDataLoader(range(6), 2),
    "shuffled": lambda: StatefulDataLoader(range(6), 2, shuffle=True),
    "own generator": shuffled_by_own_generator,
    "noisy": lambda: StatefulDataLoader(Noisy(), 2, shuffle=True),
    "stream": lambda: StatefulDataLoader(Counting(), 2),
    "stream, worker": lambda: StatefulDataLoader(Counting(), 2, num_workers=1),
    "workers": lambda: StatefulDataLoader(range(6), 2, shuffle=True, num_workers=2),
    "workers, own generator": lambda: shuffled_by_own_generator(num_workers=1),
    "persistent workers": lambda: shuffled_by_own_generator(num_workers=1, persistent_workers=True),
}


@pytest.fixture(autouse=True)
def forked_workers():
    """TorchRL's tests leave "spawn" as the default, under which each worker takes seconds to start."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def batches_of(loader, first=()):
    yield from first
    while True:
        yield from loader


def train(folder, make, stop, early=False):
    """Return each step's batch and random number. `early` makes the iterator before the resume."""
    torch.manual_seed(0)
    state = {"loader": make(), "seen": []}
    batches = batches_of(state["loader"], iter(state["loader"]) if early else ())
    with rlstash.Run(folder) as run:
        for _ in run.steps(state, stop, every=1):
            state["seen"].append((next(batches).tolist(), torch.rand(()).item()))
    return state["seen"]


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_within_an_epoch_and_across_its_end(tmp_path, name, early):
    torch.manual_seed(0)
    batches = batches_of(LOADERS[name]())
    unsaved = [(next(batches).tolist(), torch.rand(()).item()) for _ in range(STEPS)]

    for stop in 1, 2, 3, 4, 4, STEPS:
        assert train(tmp_path, LOADERS[name], stop, early) == unsaved[:stop]


@pytest.mark.parametrize("name", LOADERS)
def test_steps_of_whole_epochs_after_one_that_takes_no_batch(tmp_path, name):
    def epoch(step, loader):
        return [batch.tolist() for batch in loader] if step else [], torch.rand(()).item()

    torch.manual_seed(0)
    loader = LOADERS[name]()
    unsaved = [epoch(step, loader) for step in range(4)]

    for stop in 1, 2, 4:
        torch.manual_seed(0)
        state = {"loader": LOADERS[name](), "seen": []}
        with rlstash.Run(tmp_path) as run:
            for step in run.steps(state, stop, every=1):
                state["seen"].append(epoch(step, state["loader"]))
        assert state["seen"] == unsaved[:stop]


def test_the_data_set_of_a_shuffled_loader_is_not_stored(tmp_path):
    data = torch.rand(100_000)
    train(tmp_path, lambda: StatefulDataLoader(torch.utils.data.Subset(data, range(6)), 2, shuffle=True), 2)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < data.nbytes / 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StatefulDataLoader(Noisy(), 2, num_workers=1), "workers draw from their global generators"),
        (lambda: StatefulDataLoader(range(6), 2, sampler=torch.utils.data.RandomSampler(range(6))), "RandomSampler"),
        (lambda: StatefulDataLoader(Shuffling(random), 2), "data set draws at random"),
        (lambda: StatefulDataLoader(Shuffling(random.Random(0)), 2), "data set draws at random"),
    ],
)
def test_random_numbers_that_do_not_come_back_are_named(tmp_path, make, message):
    train(tmp_path, make, 1)
    with pytest.warns(rlstash.InexactWarning, match=message):
        train(tmp_path, make, 2)


def test_a_loop_that_takes_a_new_iterator_at_each_step_is_told(tmp_path):
    state = {"loader": LOADERS["shuffled"]()}
    with rlstash.Run(tmp_path) as run:
        next(iter(state["loader"]))
        run.save(0, state)
        next(iter(state["loader"]))
        with pytest.warns(rlstash.InexactWarning, match="gets a new iterator"):
            run.save(1, state)


def test_a_loader_without_workers_starts_no_process(tmp_path, monkeypatch):
    """Under "spawn", one would run the user's script again."""
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    train(tmp_path, LOADERS["stream"], 1)
    assert [batch for batch, _ in train(tmp_path, LOADERS["stream"], 2)] == [[0, 1], [2, 3]]
