"""Real jax.distributed jobs. Their scripts are in programs/."""

import os
import pickle
import random
import re
import shutil
import signal
from importlib.metadata import version
from pathlib import Path

import pytest

import processes
import rlstash
from jax_jobs import Call, JaxJobs, described
from regrouped_jobs import named

pytestmark = pytest.mark.xdist_group("jax jobs")

PROGRAMS = Path(__file__).parent / "programs"
SOAK = bool(os.environ.get("RLSTASH_SOAK"))
DEVICES = 1 if version("jax").startswith("0.4.") else 2  # there, gloo hangs with several in a process
JOBS = {2: ("loop", DEVICES), 3: ("steps", 1)}  # by the number of processes: the script's style, and each one's devices
CHECKS = [
    "every_layout_comes_back",
    "no_rank_needs_another",
    "replicas_that_differ_stay_so",
    "each_box_is_stored_once",
    "arrays_go_where_training_put_them",
    "an_edited_sharding_wins",
    "buffers_may_be_donated",
    "refs_are_saved_as_they_now_are",
    "a_bare_shape_is_refused",
    "nnx_goes_on_exactly",
    "under_a_mesh_context",
    "a_key_on_a_mesh_of_one_device",
    "a_loop_watches_global_arrays",
    "a_ring_writes_only_new_rows",
    "weights_load_into_a_sharded_tree",
]


@pytest.fixture(scope="module")
def jobs():
    with JaxJobs(["flax.nnx", "flax.training.train_state", "optax", "pytest"]) as jobs:
        yield jobs


class Training:
    """A job, and what each of its ranks prints when nothing breaks it."""

    def __init__(self, jobs, size, folder):
        self.jobs = jobs
        self.size = size
        self.style, self.devices = JOBS[size]
        unbroken = self._outcomes(folder)
        assert not any(outcome.code for outcome in unbroken), described(unbroken)
        self.printed = list(map(printed_by, unbroken))
        self.file_calls = [outcome.result for outcome in unbroken]

    def _outcomes(self, folder, kills_survivors=False, **options):
        call = Call(PROGRAMS / "jax_training.py", "train", folder, self.style, **options)
        return self.jobs.outcomes(call, self.size, self.devices, kills_survivors)

    def start(self, folder, **options):
        """Every rank must print what it does in the unbroken run, and all from the same step on."""
        outcomes = self._outcomes(folder, **options)
        printed = list(map(printed_by, outcomes))
        for lines, expected in zip(printed, self.printed, strict=True):
            assert lines.items() <= expected.items(), described(outcomes)
        assert len({next(iter(lines)) for lines in printed if lines}) <= 1
        return outcomes

    def kill(self, folder, victim, kills_survivors=True, **moment):
        outcomes = self.start(folder, victim=victim, kills_survivors=kills_survivors, **moment)
        assert outcomes[victim].code == -signal.SIGKILL, described(outcomes)

    def finish(self, folder, **options):
        """Return the step at which it went on."""
        outcomes = self.start(folder, **options)
        assert all(outcome.code == 0 and "end" in printed_by(outcome) for outcome in outcomes), described(outcomes)
        return int(next(iter(printed_by(outcomes[0]))).removeprefix("step "))


def printed_by(outcome):
    return dict(re.findall(r"^(step \d+|end): (.*)$", "\n".join(outcome.lines), re.MULTILINE))


@pytest.fixture(scope="module", params=JOBS)
def training(request, jobs, tmp_path_factory):
    return Training(jobs, request.param, tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("size", [1, 2, 3] if SOAK else [2])
def test_arrays_and_keys(jobs, tmp_path, size):
    jobs.run(Call(PROGRAMS / "jax_arrays.py", "check", tmp_path, CHECKS), size, DEVICES)


def test_another_number_of_processes_gets_the_same_whole_arrays(jobs, tmp_path):
    folder = tmp_path / "run"
    for step, (size, devices) in enumerate([(2, 2), (3, 1), (1, 1)], start=1):
        whole, *_ = jobs.run(Call(PROGRAMS / "jax_arrays.py", "regroup", folder, step), size, devices)
    (tmp_path / "whole").write_bytes(pickle.dumps(whole))
    reader = """
        import pickle
        for step in 1, 2:
            loaded = rlstash.open(f"{sys.argv[1]}/run@{step}").load()
            for name, values in pickle.load(open(f"{sys.argv[1]}/whole", "rb")).items():
                assert loaded[name].dtype == values.dtype and np.array_equal(loaded[name], values), name
        assert "jax" not in sys.modules
    """
    processes.run(reader, tmp_path)


def test_a_new_process_gets_its_replica_of_every_global_array(jobs, tmp_path):
    for size in 1, 2, 3:
        told, *_ = jobs.run(Call(PROGRAMS / "jax_arrays.py", "regroup_replicas", tmp_path, size), size)
        if size > 1:
            (message,) = told
            assert named(message, "afresh") == {"stats", "simulator/rng"}
            assert named(message, "have shapes") == {"keys"}
            assert named(message, "got a copy") == ({"league"} if size == 3 else set())  # once its scores differ


def test_weights_under_pmap_do_not_start_afresh_on_another_number_of_devices(jobs, tmp_path):
    call = Call(PROGRAMS / "jax_arrays.py", "regroup_pmap", tmp_path)
    jobs.run(call, 1, devices=2)
    for weights, (message,) in jobs.run(call, 2, devices=1):
        assert (weights == 1).all(), message


@pytest.mark.parametrize("seed", range(15 if SOAK else 1))
def test_a_job_goes_on_exactly_after_any_rank_is_killed(training, tmp_path, seed):
    """Most calls on the run's files are made in the middle of a save."""
    rng = random.Random(seed)
    first, *others = rng.sample(range(training.size), training.size)
    training.kill(tmp_path, first, at_step=rng.randrange(3, 6))
    for victim in [*others, first] if SOAK else others:
        at_file_call = rng.randrange(training.file_calls[victim] // 5)
        training.kill(tmp_path, victim, kills_survivors=seed % 2 == 0, at_file_call=at_file_call)
    assert training.finish(tmp_path) > 0


def test_a_signal_to_one_rank_saves_one_step_and_damage_to_one_rank_falls_back_on_all(training, tmp_path):
    outcomes = training.start(tmp_path, every=5, victim=1, at_step=7, number=signal.SIGTERM)
    codes = [outcome.code for outcome in outcomes]
    assert codes[0] == -signal.SIGTERM, described(outcomes)
    assert set(codes) <= {-signal.SIGTERM, -signal.SIGABRT}  # JAX aborts those that outlive rank 0
    (last,) = {list(printed_by(outcome))[-1] for outcome in outcomes}
    assert last in ("step 7", "step 8")

    stopped = tmp_path.with_name(f"{tmp_path.name}-stopped")
    shutil.copytree(tmp_path, stopped)
    assert training.finish(stopped) == int(last.split()[1]) + 1

    newest, _, _ = max(tmp_path.glob("control/*.manifest")).name.partition(".")
    for pack in tmp_path.glob(f"packs/{newest}-*-rank1.pack"):
        pack.chmod(0o600)
        pack.write_bytes(bytes(pack.stat().st_size))
    assert training.finish(tmp_path, warns="damage") == 6  # after the save of step 5


def test_a_killed_rank_makes_the_others_raise(jobs, tmp_path):
    first, _ = jobs.outcomes(Call(PROGRAMS / "jax_training.py", "lose_a_rank", tmp_path, victim=1), 2)
    assert "rank 1 ended" in "".join(first.lines), first.stderr
    assert rlstash.open(tmp_path).step == 1


@pytest.mark.parametrize("ending", ["exit", "shutdown", "shutdown, close"])
def test_a_save_in_flight_outlasts_the_script(jobs, tmp_path, ending):
    jobs.run(Call(PROGRAMS / "jax_training.py", "by_hand", tmp_path, ending), 2)
    assert rlstash.open(tmp_path).load("keys").shape == (12, 2)


def test_a_save_after_the_shutdown_says_so(jobs, tmp_path):
    for outcome in jobs.outcomes(Call(PROGRAMS / "jax_training.py", "by_hand", tmp_path, "shutdown, save"), 2):
        assert outcome.code == 1
        assert "jax.distributed has been shut down" in outcome.stderr
