"""RL on a language model, with a learner and two actors as separate processes. Each is killed once, and goes on.

The learner keeps its own state in one run, and publishes bfloat16 weights to a second. Few of those change in a step,
and only these are written and read. The model is tiny and random, and is rewarded for even tokens.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import queue
import signal
from dataclasses import dataclass, fields
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import nn

import rlstash

VOCABULARY, WIDTH, LENGTH = 1024, 128, 8


@dataclass
class Args:
    location: str = "runs/language"
    steps: int = 30
    save_every: int = 5
    batch_size: int = 16
    learning_rate: float = 1e-6


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        """Return the distribution of the token that follows each of these."""
        hidden = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1]).isinf()
        return torch.distributions.Categorical(logits=self.head(self.block(hidden, mask)).float())


@torch.no_grad()
def generate(model, batch_size):
    tokens = torch.randint(VOCABULARY, (batch_size, 1))
    for _ in range(LENGTH):
        tokens = torch.cat([tokens, model(tokens).sample()[:, -1:]], dim=1)
    return tokens


def learn(model, optimizer, tokens):
    rewards = (tokens[:, 1:] % 2 == 0).float().mean(1)
    log_probs = model(tokens[:, :-1]).log_prob(tokens[:, 1:]).sum(1)
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * log_probs).mean().backward()
    optimizer.step()


def learner(args: Args, name: str, rollouts, crash_at: int | None):
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    run = rlstash.Run(f"{args.location}/learner", keep=rlstash.Keep(last=2), config=args)
    with rlstash.Run(f"{args.location}/weights", keep=rlstash.Keep(last=2)) as out:
        for step in run.loop(range(args.steps), every=args.save_every, skip=["rollouts"]):
            publish(out, step, model, args)  # after a resume, this replaces the steps that were lost
            learn(model, optimizer, torch.tensor(rollouts.get()))
            crash_if_due(step, crash_at)
        publish(out, args.steps, model, args)
    print(f"{name} ends with weights {digest(model.bfloat16())}", flush=True)


def publish(out, step, model, args: Args):
    """Only the call of `out.publish` is needed. The rest measures it."""

    def files():
        return {file for file in Path(args.location, "weights").glob("*/*") if file.suffix in (".pack", ".manifest")}

    before = files()
    out.publish(step, model, dtype="bfloat16")
    out.flush()
    written = sum(file.stat().st_size for file in files() - before)
    size = 2 * sum(parameter.numel() for parameter in model.parameters())
    print(f"step {step} wrote {written:,} bytes, {written / size:.1%} of the model's {size:,}", flush=True)


def actor(args: Args, name: str, rollouts, crash_at: int | None):
    torch.seed()  # or all actors would draw the same tokens
    model = LanguageModel().bfloat16()
    with rlstash.follow(f"{args.location}/weights") as follower:
        next(follower)  # wait for the first weights
        while True:
            if checkpoint := follower.update(model):  # or None at once, if there is nothing new
                crash_if_due(checkpoint.step, crash_at)
                if checkpoint.step == args.steps:
                    break
            with contextlib.suppress(queue.Full):
                rollouts.put(generate(model, args.batch_size).tolist(), timeout=0.2)
    print(f"{name} ends with weights {digest(model)}", flush=True)


def crash_if_due(step: int, crash_at: int | None):
    if crash_at is not None and step >= crash_at:
        os.kill(os.getpid(), signal.SIGKILL)


def digest(model):
    values = nn.utils.parameters_to_vector(model.parameters()).detach()
    return hashlib.sha256(values.view(torch.uint8).numpy()).hexdigest()[:16]


def main(args: Args):
    """Stand in for a scheduler, which starts a killed process again."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # so that a start is quick
    running = {}

    def start(work, name, crash_at=None):
        process = context.Process(target=work, name=name, args=(args, name, rollouts, crash_at), daemon=True)
        process.start()
        running[process.sentinel] = process, work

    with context.Manager() as manager:
        rollouts = manager.Queue(2)  # unlike a plain queue, it outlives a kill of those who use it
        start(actor, "actor 0", crash_at=args.steps // 4)
        start(learner, "learner", crash_at=args.steps // 2)
        start(actor, "actor 1", crash_at=3 * args.steps // 4)
        while running:
            process, work = running.pop(wait(running)[0])
            process.join()
            if process.exitcode == -signal.SIGKILL:
                print(f"{process.name} was killed, and starts again", flush=True)
                start(work, process.name)
            elif process.exitcode:
                raise SystemExit(f"{process.name} has failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Args):
        parser.add_argument("--" + field.name.replace("_", "-"), type=field.type, default=field.default)
    main(Args(**vars(parser.parse_args())))
