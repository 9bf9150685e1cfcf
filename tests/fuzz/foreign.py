"""Fuzzes the readers of other tools' files: `python tests/fuzz/foreign.py TARGET SECONDS [LIBFUZZER FLAGS]`.

Any input must give data or a `rlstash.Error`, within the caps on time and memory, and import nothing. The first that
does not is left in the current folder; `python tests/fuzz/foreign.py TARGET FILE` runs it again. Needs atheris.
"""

import datetime
import io
import os
import pickle
import pickletools
import random
import resource
import subprocess
import sys
import tempfile
import warnings
import zipfile
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

import rlstash
from rlstash import tree

with atheris.instrument_imports(include=["rlstash.foreign"], enable_loader_override=False):
    from rlstash.foreign import detect, tf_bundle, tf_table
    from rlstash.foreign.files import InputFile
    from rlstash.foreign.folders import InputFolder
    from rlstash.foreign.limits import Budget
    from rlstash.foreign.unpickle import RULES

DATA = Path(__file__).parents[1] / "foreign" / "data"
MEMORY_CAP, SECONDS_CAP = 512 << 20, 10
SEPARATOR = b"<next file>"
OWN_IMPORTS = ("encodings.", "numpy.")  # which those two make at first use
imported = []


def in_memory(name, data):
    budget = Budget(len(data))  # made far smaller than a real one, so that whatever gets round it breaks a cap
    budget.max_nodes, budget.max_text, budget.max_bytes = 50_000, 1 << 20, 8 << 20
    return InputFile(name, name, len(data), lambda: io.BytesIO(data), budget)


def read_pickle(data):
    return detect.read_file(in_memory("model", data))


def read_tensorflow(data):
    index, _, shard = data.partition(SEPARATOR)
    contents = {"model.index": index, "model.data-00000-of-00001": shard}
    folder = InputFolder("folder", "", lambda path: list(contents), lambda name: in_memory(name, contents[name]))
    return tf_bundle.read_bundle(folder.file("model.index"), folder)


def read_torch(data):
    """The input is a whole file, or a pickle and its storages, which get an intact zip around them."""
    if SEPARATOR in data:
        first, *storages = data.split(SEPARATOR)
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in [("version", b"3"), ("data.pkl", first), *enumerate(storages)]:
                archive.writestr(f"a/data/{name}" if isinstance(name, int) else f"a/{name}", content)
        data = buffer.getvalue()
    return read_pickle(data)


def pickle_seeds():
    array = np.arange(6, dtype="f4").reshape(2, 3)
    values = [
        {"weights": {"a_dot_weight": array, "b": array.T}, "step": np.int64(3), "args": Namespace(lr=0.1)},
        [np.ones(1, [("a", "f4", (2,)), ("o", object)]), np.ones(1, "m8[3s]"), np.array(["é"]), np.ma.ones(2)],
        [OrderedDict(a=1), defaultdict(list, a=[2j]), deque([1], 3), {1, (2,)}, bytearray(b"a"), range(3), Path("a")],
        [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), np.random.default_rng(0), ValueError("a"), len],
        (([array], [], {}), [], 5),
        {"current_iteration": 3, "training_steps": 1, "logs": {"iteration_3": {"return": [1, 2.0]}}},
        {"worker": pickle.dumps({"state": {"p": {"weights": {"w": array}, "policy_spec": {"config": {}}}}})},
    ]
    yield from (pickle.dumps(value, protocol) for value in values for protocol in (0, 2, 5))
    yield from (path.read_bytes() for path in DATA.glob("py[23]*"))


def tensorflow_seeds():
    yield SEPARATOR.join((DATA / "tf1" / name).read_bytes() for name in ("model.index", "model.data-00000-of-00001"))


def torch_seeds():
    import torch

    base, layer = torch.arange(6.0).reshape(2, 3), torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    for value in ({"a": base, "b": base.T[1:], "c": base.to(torch.bfloat16)}, layer, torch.tensor([1j]).conj()):
        yield pickle.dumps(value)
        for zipped in (False, True):
            torch.save(value, buffer := io.BytesIO(), _use_new_zipfile_serialization=zipped)
            yield buffer.getvalue()
        archive = zipfile.ZipFile(buffer)
        yield SEPARATOR.join(archive.read(name) for name in archive.namelist() if "/data" in name)


TARGETS = {
    "pickle": (read_pickle, pickle_seeds),
    "tensorflow": (read_tensorflow, tensorflow_seeds),
    "torch": (read_torch, torch_seeds),
}


NAMES = ["c{}\n{}\n".format(*name.rsplit(".", 1)).encode() for name in RULES if not name.endswith("Tensor")]
ODD = [None, True, 0, 1, -1, 2**31, 2**62, 10**400, float("nan"), "", "O8", "V2000000000", b"a", (), [], {}, (2**20,)]
VALUES = [pickle.dumps(value, 3)[2:-1] for value in ODD] + [b"h%c" % index for index in range(40)]


def mutate(data, limit, seed):
    """Half the time, swap one of a pickle's values or names for another. Changed bytes seldom leave it well formed."""
    rng, ops = random.Random(seed), []
    with suppress(Exception):
        ops.extend(pickletools.genops(data))
    pushes = [i for i, (op, _, _) in enumerate(ops[:-1]) if not op.stack_before and op.stack_after and op.code != "("]
    if not pushes or rng.random() < 0.5:
        return atheris.Mutate(data, limit)
    (op, _, start), (_, _, end) = ops[(index := rng.choice(pushes)) : index + 2]
    return (data[:start] + rng.choice(NAMES if op.name == "GLOBAL" else VALUES) + data[end:])[:limit]


class AnyChecksum:
    """Changed bytes have to get past TensorFlow's checksums, as those of a crafted file would."""

    def __init__(self, data):
        pass

    def __ne__(self, other):
        return False


def outline(result):
    return tree.outline(tree.capture(result.sketch(result.data)).structure, tree.fill_from([]))


def load(result):
    return result.read(result.data)


def check(read, data):
    imported.clear()
    with suppress(rlstash.Error):
        result = read(data)
        for use in (outline, load):
            with suppress(rlstash.Error):
                use(result)
    assert not [name for name in imported if not name.startswith(OWN_IMPORTS)], imported


def main(target, seconds, *flags):
    read, seeds = TARGETS[target]
    if seconds == "--seeds":  # in a process of its own, which alone may import torch
        for number, seed in enumerate(seeds()):
            Path(flags[0], str(number)).write_bytes(seed)
        return
    with tempfile.TemporaryDirectory() as folder:
        if os.fork():  # libFuzzer exits without unwinding, so its parent removes the folder
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        subprocess.run([sys.executable, __file__, target, "--seeds", folder], check=True)
        options = ["-max_len=8192", f"-timeout={SECONDS_CAP}", "-print_final_stats=1"]
        inputs = [f"-max_total_time={seconds}", folder] if seconds.isdecimal() else [seconds]

        warnings.simplefilter("ignore")
        tf_table.masked_crc32c = AnyChecksum
        for path in Path(folder).iterdir():  # each seed is intact; this also loads what rlstash imports at first use
            outline(read(path.read_bytes()))
        sys.addaudithook(lambda event, args: event == "import" and imported.append(args[0]))
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_CAP, used + MEMORY_CAP))
        atheris.Setup([sys.argv[0], *options, *flags, *inputs], lambda data: check(read, data), custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"usage: foreign.py {{{','.join(TARGETS)}}} SECONDS")
    main(*sys.argv[1:])
