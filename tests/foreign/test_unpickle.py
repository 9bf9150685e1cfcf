"""The inert unpickler: what it rebuilds, and what it refuses to do."""

import copy
import copyreg
import datetime
import decimal
import enum
import gzip
import os
import pathlib
import pickle
import pickletools
import struct
import sys
import tracemalloc
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import cloudpickle
import ml_dtypes
import numpy as np
import pytest

import rlstash
from rlstash.foreign import Placeholder, type_name
from rlstash.foreign.opcodes import _OPCODES

DATA = pathlib.Path(__file__).with_name("data")
WEIGHTS = np.arange(120, 132, dtype="f4").reshape(3, 4)


@pytest.fixture
def opened(tmp_path):
    def open_bytes(data):
        (tmp_path / "file").write_bytes(data)
        return rlstash.open(tmp_path / "file")

    return open_bytes


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", range(6))
def test_data_comes_back_with_its_type(opened, protocol):
    values = [
        *(None, True, -5, 2**80, 1.5, 2j, "é\n\\", b"", b"\0\xff", bytearray(b"a"), (), (1,), (1, 2, 3, 4), [[]]),
        *({1}, frozenset({(1, 2)}), {(1, 2): 3}, OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])),
        *(deque([1], 3), deque([2]), Namespace(lr=0.1), range(3), slice(1, None), pathlib.Path("a/b")),
        *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), decimal.Decimal("1.5"), np.float64(1.5), np.str_("ab")),
        *(np.dtype("f2"), np.bool_(True), np.datetime64("2020-01-01"), np.bytes_(b"")),
    ]
    loaded = opened(pickle.dumps({"values": values}, protocol)).load("values")
    assert [(type(each), each) for each in loaded] == [(type(each), each) for each in values]
    assert (loaded[19].default_factory, loaded[20].maxlen, loaded[21].maxlen) == (list, 3, None)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_arrays_of_every_kind(opened, protocol):
    arrays = [
        *(WEIGHTS, WEIGHTS.T, WEIGHTS[::2], np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2), np.zeros((0, 3))),
        *(np.array(3), np.array(["ab", "é"]), np.array([b"a"]), np.array([[1, "a"], [None, 2.0]], object).T),
        *(np.ones(2, [("a", "f4", (2,)), ("b", [("c", "U3")])]), np.ones(2, ml_dtypes.bfloat16), np.ones(1, "m8[3s]")),
        np.array([(1, "a")], [("n", "i4"), ("o", object)]),
    ]
    checkpoint = opened(pickle.dumps([*arrays, np.arange(3, dtype=">i4")], protocol))
    *loaded, swapped = checkpoint.load()
    for found, expected in zip(loaded, arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert swapped.tolist() == [0, 1, 2]
    loaded[0][:] = 0
    assert np.array_equal(checkpoint.load("0"), WEIGHTS)


@pytest.mark.parametrize("path", sorted(DATA.glob("py[23]*")), ids=lambda path: path.name)
def test_files_of_python_2_joblib_and_dill(path):
    checkpoint = rlstash.open(path)
    data = checkpoint.load()
    assert (checkpoint.format == "joblib") == ("joblib" in path.name)
    assert np.array_equal(data["w"], WEIGHTS)
    assert np.array_equal(data["f"], WEIGHTS)
    assert data["objects"].tolist() == [1, "a", None]
    if "dill" in path.name:
        assert (type_name(data["agent"]), data["agent"].table.tolist()) == ("__main__.Agent", [0, 1, 2])


def test_objects_become_placeholders_with_readable_fields(opened):
    class Agent:
        def __init__(self):
            self.table, self._size, self.act, self.me = WEIGHTS, 3, lambda: 1, self

    class Slotted:
        __slots__ = ("x",)

    class Settings(dict):
        pass

    slotted, mode = Slotted(), enum.Enum("Mode", "FAST").FAST
    slotted.x = 4
    data = [Agent(), slotted, namedtuple("Moments", "mu nu")(WEIGHTS, 2), Settings(a=1), {mode: 1}, {Agent()}]
    checkpoint = opened(cloudpickle.dumps(data))
    agent, slotted, moments, settings, keyed, members = checkpoint.load()
    assert (type(agent), type_name(agent), type_name(agent.act)) == (Placeholder, "__main__.Agent", "builtins.function")
    assert (agent.size, slotted.x, moments[1], settings, keyed) == (3, 4, 2, {"a": 1}, {"Mode(1)": 1})
    assert (agent.me is agent, type_name(settings), type_name(members[0])) == (
        True,
        "__main__.Settings",
        "__main__.Agent",
    )
    assert {"0/table", "2/0"} <= set(checkpoint.arrays())
    assert not hasattr(agent, "absent")
    assert type_name(pickle.loads(pickle.dumps(settings))) == type_name(copy.deepcopy(settings)) == "__main__.Settings"


def test_missing_out_of_band_buffers_are_named_as_the_cause(opened):
    with pytest.raises(rlstash.CorruptCheckpoint, match="out-of-band buffers"):
        opened(pickle.dumps({"w": WEIGHTS}, 5, buffer_callback=lambda buffer: None))


def test_every_opcode_is_known():
    assert {op.name for op in pickletools.opcodes if op.code.encode("latin1") not in _OPCODES} == {"STOP"}


def test_several_pickles_in_one_file(opened):
    first, second = pickle.dumps({"w": WEIGHTS}), pickle.dumps([5])
    np.testing.assert_equal(opened(first + second).load(), [{"w": WEIGHTS}, [5]])
    assert opened(second + b"\n").load() == [5]
    with pytest.raises(rlstash.CorruptCheckpoint, match="cut off"):
        opened(first + second[:-1])


def test_a_config_of_hydra_or_ml_collections(opened, monkeypatch):
    def of(name, **state):
        package, module, _ = name.split(".")
        cls = type(name.rpartition(".")[2], (), {"__module__": f"{package}.{module}"})
        for each in (package, cls.__module__):
            monkeypatch.setitem(sys.modules, each, Namespace(**{cls.__name__: cls}))
        return Calls(cls, (), state)

    # The fields that omegaconf 2.3 and ml_collections 1.1 pickle. Each node of the first refers to its parent.
    root = of("omegaconf.dictconfig.DictConfig", _content=(content := {}))
    sizes = of("omegaconf.listconfig.ListConfig", _content=[of("omegaconf.nodes.AnyNode", _val=64)], _parent=root)
    rate = of("ml_collections.reference.FieldReference", _value=0.1)
    content.update(sizes=sizes, optim=of("ml_collections.config_dict.ConfigDict", _fields={"lr": rate}, _locked=False))
    assert opened(pickle.dumps({"cfg": root})).config == {"sizes": [64], "optim": {"lr": 0.1}}


def test_nothing_is_imported_or_called(opened, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"open({str(mark)!r}, 'w')\nclass Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    copyreg.add_extension("planted", "Thing", 240)
    try:
        for data in [
            pickle.dumps(Calls(os.mkdir, (str(mark),))),
            pickle.dumps(Calls(exec, ("import planted",))),
            pickle.dumps(Calls(copyreg._reconstructor, (os.mkdir, open, str(mark)))),
            b"cplanted\nThing\n)R.",
            b"(iplanted\nThing\n.",
            b"\x80\x02(cplanted\nThing\no.",
            b"\x80\x02\x82\xf0)\x81.",
            b"\x80\x02cbuiltins\ngetattr\n(cbuiltins\n__import__\nVplanted\n\x85RVThing\ntR)R.",
        ]:
            assert isinstance(opened(data).load(), Placeholder)
    finally:
        copyreg.remove_extension("planted", "Thing", 240)
    assert not mark.exists()
    assert "planted" not in sys.modules


def array_with(*state):
    return pickle.dumps(Calls(*np.zeros(1).__reduce__()[:2], (1, *state)), 2)


@pytest.mark.parametrize(
    "data",
    [
        array_with((2,), np.dtype(object), False, b"A" * 16),
        array_with((9,), np.dtype(object), False, [1]),
        array_with((1 << 40,), np.dtype("f8"), False, b""),
        array_with((-1,), np.dtype("u1"), False, b"abc"),
        array_with((1,), np.dtype([("o", object)]), False, b"A" * 8),
        pickle.dumps(Calls(np.zeros(1).__reduce_ex__(5)[0], (b"A" * 8, np.dtype(object), (1,), "C"))),
        pickle.dumps(Calls(bytearray, (1 << 40,))),
        pickle.dumps(Calls(list, (range(1 << 40),))),
        b"\x80\x02c_codecs\nencode\nVa\nVidna\n\x86R.",
        b"\x80\x02cnumpy\ndtype\n}b.",
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 45),
        b"\x80\x04\x8d" + struct.pack("<Q", 1 << 31) + b"abc",
        b"\x80\x02h\x05.",
    ],
    ids=range(13),
)
def test_malformed_state_is_refused(opened, data):
    with pytest.raises(rlstash.CorruptCheckpoint):
        opened(data)


def doubled(make, times=80):
    value = make(1, 1)
    for _ in range(times):
        value = make(value, value)
    return value


SHARED_TUPLES = pickle.dumps(doubled(lambda *pair: pair), 2)[2:-1]
BOMBS = {
    "deep lists": lambda: b"\x80\x02" + b"]" * 20_000 + b"a" * 19_999 + b".",
    "deep marks": lambda: b"\x80\x02" + b"(" * 100_000,
    "deep key": lambda: b"\x80\x02})" + b"\x85" * 20_000 + b"Ns.",
    "shared lists": lambda: pickle.dumps(doubled(lambda *pair: list(pair))),
    "shared key": lambda: b"\x80\x02}" + SHARED_TUPLES + b"Ns.",
    "shared member": lambda: b"\x80\x04(" + SHARED_TUPLES + b"\x91.",
    "equal hashes": lambda: pickle.dumps(dict.fromkeys(range(0, 1200 * sys.hash_info.modulus, sys.hash_info.modulus))),
    "long paths": lambda: pickle.dumps({"k" * 100_000: [[0] * 1000] * 1000}),
    "long paths of bytes": lambda: pickle.dumps({b"k" * 100_000: [[0] * 1000] * 1000}),
    "long tuple key": lambda: pickle.dumps({(("k" * 100_000,) * 300,) * 300: 1}),
    "shared text": lambda: pickle.dumps(["k" * 100_000] * 100_000),
    "shared number": lambda: (
        b"\x80\x02\x8b" + struct.pack("<I", 100_000) + b"k" * 100_000 + b"q\0(" + b"h\0" * 50_000 + b"l."
    ),
    "huge bytes": lambda: gzip.compress(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 36) + bytes(1 << 20)),
    "layers": lambda: doubled(lambda data, _: gzip.compress(data) if data != 1 else b"N.", 12),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_bombs_are_refused_with_little_memory(opened, bomb):
    data = BOMBS[bomb]()
    tracemalloc.start()
    try:
        with pytest.raises(rlstash.UnsupportedFormat, match="limit"):
            opened(data)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_masked_records_do_not_each_copy_a_shared_mask(opened):
    state = (1, (0,), np.dtype([("a", "u1")]), False, b"", "m" * 1000, None)
    first, second = opened(pickle.dumps([Calls(*np.ma.ones(1).__reduce__()[:2], state) for _ in range(2)])).load()
    assert first.mask is second.mask


def test_an_endless_pickle_is_refused(opened):
    with pytest.raises(rlstash.UnsupportedFormat, match="limit"):
        opened(gzip.compress(b"\x80\x02" + b"N" * 10_000_000))


def test_a_huge_memo_index_costs_nothing(opened):
    assert opened(b"\x80\x02K\x07r\xff\xff\xff\xff.").load() == 7


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_cut_anywhere_says_so(opened, protocol):
    data = pickle.dumps({"w": WEIGHTS, "n": 5}, protocol)
    for size in range(1, len(data)):
        with pytest.raises(rlstash.CorruptCheckpoint, match="cut off"):
            opened(data[:size])
