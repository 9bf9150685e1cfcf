"""The manifest fuzzer's checks, on seeded edits and on what it has found."""

import tracemalloc
from random import Random

import msgspec
import pytest
import zstandard

from fuzz.manifests import FIRST_BODY, HEAD, PATCH, SIZES, UNPACKED_PATCH, Target, edit
from rlstash.storage import Folder
from rlstash.store.format import MAX_RANKS
from rlstash.store.patches import Patcher


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(tmp_path_factory.mktemp("fuzz"))


def test_any_edit_behind_a_valid_checksum_gives_data_or_an_rlstash_error(target):
    random = Random(0)
    errors = [target.read(edit(random.choice(target.seeds), random)) for _ in range(500)]
    assert 0 < errors.count(0) < len(errors)


def root(node, tree="state"):
    return lambda body: body["trees"][tree]["structure"].update(root=node)


def large_seed_pool(body):
    nodes = [body["trees"]["state"]["structure"]["root"]]
    for node in nodes:
        if node[:1] == ["dict"] and "pool_size" in node[3]:
            node[2][node[3].index("pool_size")] = 2**40
        nodes += [each for each in node if isinstance(each, list)]


def unhashable_key(body):
    values = body["trees"]["state"]["structure"]["root"][2]
    values[-1] = ["dict", None, [1], [["list", None, []]]]


def unhashable_item(tag):
    def change(body):
        body["trees"]["state"]["structure"]["root"][2][-1] = [tag, None, [["array", 0, "|u1", [0], {}]]]

    return change


def huge_meta(entry):
    entry["meta"][0]["root"] = ["array", 0, "|u1", [2**40], {}]


FINDINGS = {
    "a huge array": (".manifest", root(["array", 0, "|u1", [2**40], {}])),
    "an axis that is no integer": (".manifest", root(["array", 0, "|u1", [1, 1], {"axes": [True, 0]}])),
    "huge bytes": (".manifest", root(["bytes", 0, 2**40])),
    "a huge pool of seeds": (".manifest", large_seed_pool),
    "an unhashable key": (".manifest", unhashable_key),
    "an unhashable item of a set": (".manifest", unhashable_item("set")),
    "an unhashable item of a frozenset": (".manifest", unhashable_item("frozenset")),
    "a config that is no dict": (".manifest", root("text", "config")),
    "a member's name that is no text": ("00000000", lambda entry: entry.update(name=b"\xff")),
    "a member's key that is no file name": ("00000000", lambda entry: entry.update(key="\0")),
    "huge meta": ("00000000", huge_meta),
    "meta that is no dict": ("00000000", lambda entry: entry["meta"][0].update(root=1)),
    "meta without its blobs": ("00000000", lambda entry: entry["meta"][1].clear()),
    "a structure that is no MessagePack": (".policy", lambda policy: policy.update(structure=b"\xc1")),
    "a policy without its blobs": (".policy", lambda policy: policy["contents"]["blobs"].clear()),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_is_an_rlstash_error(target, finding):
    ending, change = FINDINGS[finding]
    seed = next(seed for seed in target.seeds if target.places[seed[0]][0].name.endswith(ending))
    change(payload := msgspec.msgpack.decode(seed[1:]))
    assert target.read(seed[:1] + msgspec.msgpack.encode(payload)) > 0


def place_in(target, run, frame):
    return next(at for at, (file, each) in enumerate(target.places) if run in file.parents and each == frame)


def edited(target, frame, change, run=None):
    """Return the input that changes one frame of a run, by default that of three ranks."""
    place = place_in(target, run or target.joint, frame)
    change(payload := msgspec.msgpack.decode(target.seeds[place][1:]))
    return bytes([place]) + msgspec.msgpack.encode(payload)


@pytest.mark.parametrize("ranks", [1, 2, 4, MAX_RANKS, 2**40])
def test_a_made_up_count_of_ranks_costs_nothing(target, ranks, monkeypatch):
    def cost(data):
        reads.clear()
        tracemalloc.start()
        try:
            return target.read(data), len(reads), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    reads, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *args: reads.append(None) or read(*args))
    _, usual_reads, usual_memory = cost(edited(target, HEAD, lambda head: None))
    errors, read_count, memory = cost(edited(target, HEAD, lambda head: head.update(ranks=ranks)))
    assert errors > 0
    assert read_count <= 2 * usual_reads
    assert memory <= 1.2 * usual_memory


def sharded(change):
    return lambda body: change(
        next(node for node in body["trees"]["state"]["structure"]["shared"] if node[0] == "sharded")
    )


JOINT_FINDINGS = {
    "a huge sharded array": (FIRST_BODY, sharded(lambda node: node[2].__setitem__(0, 2**40))),
    "a box that no rank has": (SIZES + 1, sharded(lambda node: node[5].clear())),
    "a rank with no state": (SIZES + 2, lambda body: body["trees"].clear()),
    "a rank without its blobs": (SIZES + 1, lambda body: body["contents"]["blobs"].clear()),
    "a rank without its packs": (SIZES + 1, lambda body: body["contents"]["packs"].clear()),
    "a huge body": (SIZES, lambda sizes: sizes.__setitem__(0, 2**30)),
}


@pytest.mark.parametrize("finding", JOINT_FINDINGS)
def test_a_finding_among_ranks_is_an_rlstash_error(target, finding):
    assert target.read(edited(target, *JOINT_FINDINGS[finding])) > 0


def chains(change):
    """`change` gets each chain's digest, and its list of the base, the merged patch, the links and `first`."""
    return lambda body: [change(*each) for each in body["contents"]["chains"].items()]


def with_links(make):
    def change(digest, chain):
        chain[2:] = make(*chain[2][-1]), 0

    return chains(change)


def on_itself(digest, chain):
    chain[0] = [digest, 0, 0, 0]


def huge_patches(before, patch):
    return [[before, [patch[0], patch[1], number << 20, 1 << 20]] for number in range(30)]


CHAIN_FINDINGS = {
    "no chains": lambda body: body["contents"].pop("chains"),
    "a chain that is its own base": chains(on_itself),
    "no links": with_links(lambda before, patch: []),
    "an empty patch": with_links(lambda before, patch: [[before, [*patch[:3], 0]]]),
    "endless links": with_links(lambda before, patch: [[before, patch]] * 1000),
    "huge patches": with_links(huge_patches),
}
PATCH_FINDINGS = {
    "no header": (PATCH, b"\2"),
    "items of three bytes": (UNPACKED_PATCH, bytes([3, 1, 0, 1, 0, 0])),
    "gaps of no bytes": (UNPACKED_PATCH, bytes([2, 0, 1, 0])),
    "a position past the end": (UNPACKED_PATCH, bytes([2, 2, 255, 255, 1, 0])),
    "a position before the start": (UNPACKED_PATCH, bytes([2, 8, *[255] * 8, 1, 0])),
    "half a change": (UNPACKED_PATCH, bytes([2, 1, 0, 1])),
    "another change": (UNPACKED_PATCH, bytes([2, 1, 0, 1, 0])),
    "a huge frame": (PATCH, bytes([2, 1]) + zstandard.compress(bytes(9 << 20))),
}


@pytest.mark.parametrize("finding", [*CHAIN_FINDINGS, *PATCH_FINDINGS])
def test_a_made_up_chain_or_patch_is_an_rlstash_error_and_costs_little(target, finding, monkeypatch):
    if finding in CHAIN_FINDINGS:
        data = edited(target, FIRST_BODY, CHAIN_FINDINGS[finding], target.weights)
    else:
        frame, patch = PATCH_FINDINGS[finding]
        data = bytes([place_in(target, target.weights, frame)]) + patch
    applied, apply = [], Patcher.apply
    monkeypatch.setattr(Patcher, "apply", lambda *args: applied.append(None) or apply(*args))
    tracemalloc.start()
    try:
        assert target.read(data) >= 3  # the load, and both updates
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert len(applied) < 100
