"""`kill -9` of a real publisher at one system call after another, while an actor keeps up."""

import itertools
import os
import signal

import rlstash
from jobs import Died, forked
from proof import published
from proof.disk import SOAK, WRITES, Disk, mounted
from proof.model import KEEP, check_published, emptied

STRIDE = 1 if SOAK else 7
LAST = 5


def test_an_actor_and_the_next_publisher_go_on_from_any_kill(tmp_path, count):
    location, flushed = tmp_path / "run", tmp_path / "flushed"

    def publish_until_killed(_, at):
        writes = itertools.count(1)

        def hook(call, path, do):
            if call in WRITES and next(writes) == at:
                os.kill(os.getpid(), signal.SIGKILL)
            return do()

        with mounted(Disk(seed=at)) as disk, published.merging_often(), rlstash.Run(location, keep=KEEP) as run:
            disk.hook = hook
            for serial in range(1, LAST + 1):
                run.publish(serial, published.weights(serial))
                run.flush()
                (flushed / str(serial)).touch()

    survivors = set()
    for at in itertools.count(1, STRIDE):
        emptied(location), emptied(flushed)
        (outcome,) = forked(publish_until_killed, 1, at, may_die=True)
        if not isinstance(outcome, Died):
            break
        assert outcome == -signal.SIGKILL
        done = len(os.listdir(flushed))
        survivors.add(check_published(location, {"newest": {done or None, done + 1}}))
        count("publishers killed")
    assert survivors >= {None, *range(1, LAST)}
