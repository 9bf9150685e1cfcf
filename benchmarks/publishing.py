"""Publishing a language model's weights at each step of RL fine-tuning, and keeping an actor up to date."""

import statistics
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from obstore.store import S3Store

import bucket
import fine_tuning
import rlstash
from common import Row, milliseconds, number, size_of
from limits import in_new_process, megabytes_added

TRAINED = Path(__file__).parents[1] / ".tools" / "fine-tuning"
STEPS = 104
WINDOW = 50
TIMED_STEPS = 17  # two of them merge
BYTES_PER_CHANGE = 6  # an int32 position and a bfloat16 value


def publishing(folder):
    """The steps are trained once, kept, and replayed for each figure, so that training does not disturb it."""
    if not (TRAINED / f"{STEPS - 1}.pt").exists():
        in_new_process(_train)
    yield from in_new_process(_on_a_folder, folder)
    yield from in_new_process(_on_a_bucket, folder)
    yield in_new_process(_learners_memory, folder)
    yield in_new_process(_actors_memory, folder)


def _train():
    """Keep the first weights whole, and then the positions and the values of each step's changes."""

    def cast():
        return [weight.detach().bfloat16().view(-1) for weight in training.model.parameters()]

    training = fine_tuning.FineTuning(STEPS)
    TRAINED.mkdir(parents=True, exist_ok=True)
    before = cast()
    torch.save(before, TRAINED / "0.pt")
    for step in range(1, STEPS):
        training.step()
        after = cast()
        changed = [old.view(torch.int16) != new.view(torch.int16) for old, new in zip(before, after, strict=True)]
        changes = [(mask.nonzero()[:, 0].int(), new[mask]) for mask, new in zip(changed, after, strict=True)]
        torch.save(changes, TRAINED / f"{step}.pt")
        before = after


class Replay:
    """A model with fp32 masters, whose cast to bfloat16 is that of the trained one."""

    def __init__(self):
        self.model = fine_tuning.load(torch.float32).requires_grad_(False)
        self.nbytes = 2 * sum(weight.numel() for weight in self.model.parameters())
        for weight, first in zip(self.model.parameters(), torch.load(TRAINED / "0.pt"), strict=True):
            weight.view(-1).copy_(first)

    def take(self, step):
        """Return how many weights change."""
        if step == 0:
            return 0
        changes = torch.load(TRAINED / f"{step}.pt")
        for weight, (positions, values) in zip(self.model.parameters(), changes, strict=True):
            weight.view(-1)[positions] = values.float()
        return sum(len(positions) for positions, _ in changes)

    def publish(self, run, step):
        run.publish(step, self.model, dtype="bfloat16")
        run.flush()

    def check(self, actor):
        for master, weight in zip(self.model.parameters(), actor.parameters(), strict=True):
            assert torch.equal(master.bfloat16(), weight)


def _on_a_folder(folder):
    learner, actor, place = Replay(), fine_tuning.load(torch.bfloat16), folder / "published"
    sizes, changes, read = [0], [], []
    with rlstash.Run(place) as run, rlstash.follow(place) as follower:
        for step in range(STEPS):
            changes.append(learner.take(step))
            learner.publish(run, step)
            sizes.append(size_of(place) / 1e6)
            read.append(_megabytes_read(partial(follower.update, actor)))
    learner.check(actor)
    written, model = np.diff(sizes), [learner.nbytes / 1e6]
    plain_encoding = [count * BYTES_PER_CHANGE / 1e6 for count in changes[1:]]
    share = statistics.median(changes[1:]) / (learner.nbytes / 2)
    note = f"{share:.2%} of the weights change; the most in a step is {number(max(written[1:]))}"
    peer = "int32 positions and bf16 values"
    means = [written[start : start + WINDOW].mean() for start in range(STEPS - WINDOW + 1)]
    return [
        Row("publish: written for one step", "MB", list(written[1:]), peer, plain_encoding, 0.4, note),
        Row(f"publish: mean of the worst {WINDOW} steps", "MB", [max(means)], "the model", model, 1 / 30),
        Row("update: read to keep up", "MB", read[1:], "the model", model, 1 / 50, f"the most is {max(read[1:]):.2f}"),
        *_late_joiner(place, folder / "plain", "folder", actor),
    ]


def _megabytes_read(action):
    def count():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = count()
    action()
    return (count() - before) / 1e6


def _longest_chain(place):
    def bytes_of_patches(checkpoint):
        chains = checkpoint._reader.stored.body.contents.chains.values()
        return sum(patch.length for chain in chains for patch in chain.patches_from_base())

    longest = max(rlstash.checkpoints(place), key=bytes_of_patches)
    return longest.step, bytes_of_patches(longest)


def _late_joiner(published, plain, where, actor):
    step, patch_bytes = _longest_chain(published)
    rlstash.load_weights(actor, f"{published}@{step}")
    with rlstash.Run(plain) as run:
        run.save(step, actor)
    calls = {"load": lambda source: rlstash.open(source).load(), "load_weights": partial(rlstash.load_weights, actor)}
    for name, call in calls.items():
        times = [[milliseconds(partial(call, f"{place}@{step}")) for place in (published, plain)] for _ in range(8)]
        ours, theirs = zip(*times[1:], strict=True)
        note = f"step {step}, with {number(patch_bytes / 1e6)} MB of patches"
        yield Row(f"`{name}` at the longest chain, {where}", "ms", ours, "itself from a `save`", theirs, 3, note)


def _on_a_bucket(folder):
    figure = "MinIO: from `publish` to the actor's checked weights"
    if not (program := bucket.find_minio()):
        return [Row(figure, "ms", [], note="MinIO is not installed")]
    learner, actor = Replay(), fine_tuning.load(torch.bfloat16)
    place = f"s3://{bucket.BUCKET}/published"

    def through_rlstash(step):
        stalls.append(milliseconds(lambda: run.publish(step, learner.model, dtype="bfloat16")))
        run.flush()
        assert follower.update(actor).step == step

    def through_a_file():
        cast = {name: weight.bfloat16() for name, weight in learner.model.named_parameters()}
        store.put("model.safetensors", safetensors.torch.save(cast))
        actor.load_state_dict(safetensors.torch.load(bytes(store.get("model.safetensors").bytes())), strict=False)

    def only_the_transfers():
        store.put("model.safetensors", file)
        store.get("model.safetensors").bytes()

    with bucket.minio(program), rlstash.Run(place) as run, rlstash.follow(place) as follower:
        store, file = S3Store(bucket.BUCKET), safetensors.torch.save(dict(actor.named_parameters()))
        ours, stalls, transfers, whole = [], [], [], []
        for step in range(_longest_chain(folder / "published")[0] + 1):
            learner.take(step)
            if step >= TIMED_STEPS:
                learner.publish(run, step)
                continue
            ours.append(milliseconds(partial(through_rlstash, step)))
            learner.check(actor)
            transfers.append(milliseconds(only_the_transfers))
            whole.append(milliseconds(through_a_file))
        note = (
            f"with its cast, encoding and loading {number(statistics.median(whole))}; our slowest step "
            f"{number(max(ours[1:]))}, and the learner's stall {number(statistics.median(stalls))}"
        )
        latency = Row(figure, "ms", ours[1:], "safetensors up and down", transfers[1:], 0.5, note)
        return [latency, *_late_joiner(place, f"s3://{bucket.BUCKET}/plain", "MinIO", actor)]


def _learners_memory(folder):
    def publish():
        with rlstash.Run(folder / "measured", keep=rlstash.Keep(last=2)) as run:
            for step in range(1, TIMED_STEPS + 1):
                learner.take(step)
                learner.publish(run, step)

    learner = Replay()
    added, target = megabytes_added(publish), round(learner.nbytes / 1e6) + 600
    return Row("publish: memory added to the learner", "MB", [added], target=target)


def _actors_memory(folder):
    actor = fine_tuning.load(torch.bfloat16)
    for weight in actor.parameters():
        weight.data = weight.data.clone()  # or it would lie in a mapped file
    added = megabytes_added(lambda: rlstash.follow(folder / "measured").update(actor))
    return Row("update: memory added to the actor", "MB", [added])
