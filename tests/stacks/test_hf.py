"""`rlstash.hf.train`, for transformers' Trainer and TRL's. Each is compared with a plain `trainer.train()`."""

import itertools
import os
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlstash
import torchrun
from killed_programs import PROGRAMS

PROGRAM = "hf_training.py"
IMPORTS = [
    *("rlstash.hf", "peft", "torch.utils.tensorboard", "transformers.models.llama.modeling_llama"),
    *(f"trl.trainer.{name}_trainer" for name in ("grpo", "rloo", "sft", "dpo")),
]
PYTHONPATH = os.pathsep.join([str(PROGRAMS.parents[1]), os.environ.get("PYTHONPATH", "")])
os.environ["HF_HUB_OFFLINE"] = "1"


def plain_lines(launcher, folder, *args):
    outcome = launcher.run(PROGRAM, folder / "plain", *args, "plain=True")
    assert outcome.code == 0, outcome.stderr
    return outcome.lines


def assert_goes_on(outcome, plain, saved_step, code=0):
    assert outcome.code == code, outcome.stderr
    assert f" from step {saved_step}." in outcome.stderr
    assert next(iter(outcome.lines)) == (f"step {saved_step + 1}" if f"step {saved_step + 1}" in plain else "end")
    assert outcome.lines == {label: plain.get(label) for label in outcome.lines}


def assert_exact(launcher, folder, *args, saved_steps):
    """Kill it in the step after each of these. Return the last start's outcome."""
    plain = plain_lines(launcher, folder, *args)
    first = launcher.run(PROGRAM, folder / "run", *args, kill_at=saved_steps[0] + 1)
    assert first.code == -signal.SIGKILL, first.stderr
    assert "begins anew" in first.stderr
    for saved, next_saved in itertools.pairwise(saved_steps):
        outcome = launcher.run(PROGRAM, folder / "run", *args, kill_at=next_saved + 1)
        assert_goes_on(outcome, plain, saved, -signal.SIGKILL)
    outcome = launcher.run(PROGRAM, folder / "run", *args)
    assert_goes_on(outcome, plain, saved_steps[-1])
    assert "end" in outcome.lines
    return outcome


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("case", "saved_steps"),
    [
        ("bf16", [1, 5]),  # an epoch of these has three steps
        ("workers", [2, 4]),
        ("stream", [3, 5]),
        ("seeded", [1, 4]),
        ("grpo", [1, 3, 4]),
        ("grpo_lora", [3]),
        ("rloo", [3]),
        ("dpo", [4]),
    ],
)
def test_it_goes_on_bit_for_bit(launcher, tmp_path, case, saved_steps):
    assert_exact(launcher, tmp_path, case, saved_steps=saved_steps)


def points_in(output):
    (folder,) = {path.parent for path in output.rglob("*tfevents*")}
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if "runtime" not in tag and "second" not in tag]
    points = {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}
    return points | {tag: len(events.Tensors(tag)) for tag in events.Tags()["tensors"]}


def test_epochs_with_evaluations_logs_and_a_second_start_of_the_finished_run(launcher, tmp_path):
    args = "epochs", "report_to='tensorboard'", "disable_tqdm=False"
    last = assert_exact(launcher, tmp_path, *args, saved_steps=[1, 3, 5])
    again = launcher.run(PROGRAM, tmp_path / "run", *args)
    assert again.lines == {"end": last.lines["end"]}
    assert "No step is left." in again.stderr

    points = points_in(tmp_path / "run-output")
    assert points == points_in(tmp_path / "plain-output")
    metrics = {each.step: each.metrics for each in rlstash.checkpoints(tmp_path / "run")}
    assert [step for step in metrics if "eval_loss" in metrics[step]] == [3, 6, 9]
    assert metrics[6]["eval_loss"] == pytest.approx(dict(points["eval/loss"])[6])
    assert metrics[4]["loss"] == pytest.approx(dict(points["train/loss"])[4])


def test_early_stopping_keeps_its_count_and_the_best_model_is_loaded(launcher, tmp_path):
    last = assert_exact(launcher, tmp_path, "stopping", saved_steps=[3, 6])
    assert list(last.lines) == ["step 7", "step 8", "end"]
    again = launcher.run(PROGRAM, tmp_path / "run", "stopping")
    assert again.lines == {"end": last.lines["end"]}
    assert "A callback ended the training" in again.stderr


def test_a_signal_saves_and_stops_and_damage_falls_back(launcher, tmp_path):
    plain = plain_lines(launcher, tmp_path, "seeded")
    run = tmp_path / "run"
    stopped = launcher.run(PROGRAM, run, "seeded", "every=2", "signal_at=5")
    assert stopped.code == -signal.SIGTERM, stopped.stderr
    assert [each.step for each in rlstash.checkpoints(run)] == [2, 4, 5]

    newest = max((path for path in run.rglob("*") if path.is_file()), key=lambda path: path.stat().st_mtime_ns)
    newest.chmod(0o644)
    newest.write_bytes(newest.read_bytes()[:-50])
    assert_goes_on(launcher.run(PROGRAM, run, "seeded", warns="damaged"), plain, 4)


def test_a_frozen_base_is_stored_once(launcher, tmp_path):
    args = "sft", "width=512", "keep={'last': 2}"
    assert_exact(launcher, tmp_path, *args, saved_steps=[2, 5])
    base = sum(each.nbytes for name, each in rlstash.open(tmp_path / "run").load("model").items() if "lora" not in name)
    assert 0.5 * base < size_of(tmp_path / "run") < 1.1 * base

    args = "sft", "width=512"  # with every checkpoint kept, all that was ever written counts
    for kill_at in 3, 6, None:
        launcher.run(PROGRAM, tmp_path / "all", *args, kill_at=kill_at)
    assert len(rlstash.checkpoints(tmp_path / "all")) == 8
    assert size_of(tmp_path / "all") < 1.2 * base


def test_two_ranks_stop_together_on_a_signal_to_one_and_go_on(tmp_path):
    def lines_of(*starts):
        command = [*torchrun.COMMAND, "--standalone", "--nproc-per-node", 2, PROGRAMS / "hf_job.py", *starts]
        with torchrun.started(command, env={"OMP_NUM_THREADS": "1", "PYTHONPATH": PYTHONPATH}, cwd=tmp_path) as job:
            stdout, stderr = job.communicate()
        return [line for line in stdout.splitlines() if line.startswith(("step ", "end: "))], stderr

    stream = "stream accelerator_config={'split_batches':True} lr_scheduler_type='constant'"  # rank 0 reads for both
    starts = f"whole {stream} plain=True max_steps=5", f"halves {stream} max_steps=4"
    fsdp = "grpo_lora fsdp=True fsdp_config={'version':2} lr_scheduler_type='constant' steps_per_generation=2"
    starts += f"plain-shards {fsdp} plain=True max_steps=3", f"shards {fsdp} max_steps=2"
    first, stderr = lines_of(*starts, "plain grpo plain=True", "run grpo every=100 signal_at=3")
    fifth_step, third_sharded_step, plain, stopped = first[4], first[13], first[18:27], first[27:]
    assert [line[:4] for line in plain] == 8 * ["step"] + ["end:"], stderr
    assert rlstash.checkpoints(tmp_path / "run"), stderr
    (checkpoint,) = rlstash.checkpoints(tmp_path / "run")
    assert 3 <= checkpoint.step == len(stopped) <= 4, stderr

    starts = f"halves {stream} max_steps=5", f"shards {fsdp} max_steps=3"
    resumed, stderr = lines_of(*starts, "run grpo", "other grpo keep={'last':1}")
    assert resumed[0].split()[:3] == fifth_step.split()[:3], stderr  # the weights; its first end was logged too
    assert resumed[2] == third_sharded_step, stderr
    assert stopped + resumed[4:] == plain, stderr
    assert "ValueError: The trainer runs on 2 ranks" in stderr
