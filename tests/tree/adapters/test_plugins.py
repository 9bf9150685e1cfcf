"""An installed package ships its own adapter, as an entry point."""

import textwrap

import pytest

import processes

PACKAGE = """
import collections, itertools

Pose = collections.namedtuple("Pose", "x")


class Sim:
    def __init__(self, time=0):
        self.time, self.ticks, self.note = time, itertools.count(time + 1), "new"

    def step(self):
        self.time = next(self.ticks)
        return self.time
"""

PLUGIN = """
import mysim, rlstash


def register_all():
    rlstash.register(mysim.Sim, get=lambda sim: {"time": sim.time}, set=lambda sim, state: sim.__init__(**state))
"""


@pytest.fixture
def run(tmp_path):
    site = tmp_path / "site-packages"
    details = site / "mysim_stash-1.0.dist-info"
    details.mkdir(parents=True)
    (details / "METADATA").write_text("Name: mysim-stash\nVersion: 1.0\n")
    (site / "mysim.py").write_text(PACKAGE)

    def run(code, plugin=PLUGIN, value="mysim_stash:register_all", warns=None):
        (site / "mysim_stash.py").write_text(plugin)
        (details / "entry_points.txt").write_text(f"[rlstash.adapters]\nmysim = {value}\n")
        code = f"sys.path.append({str(site)!r})\nimport mysim\n" + textwrap.dedent(code)
        return processes.finish(processes.start(code, cwd=tmp_path, warns=warns), warns=warns)

    return run


@pytest.mark.parametrize(
    "options", [{}, {"plugin": PLUGIN + "register_all()", "value": "mysim_stash"}], ids=["function", "module"]
)
def test_its_objects_and_subclasses_resume_with_no_registration(run, options):
    code = """
        class Mine(mysim.Sim): pass
        sims = [Mine()]
        for step in rlstash.Run("run").loop(range({stop})):
            sims.append(mysim.Sim(10))
            times = [sim.step() for sim in sims]
            print(times)
    """
    run(code.format(stop=2), **options)
    assert run(code.format(stop=3), **options) == ["[3, 13, 12, 11]"]


def test_neither_an_import_nor_a_stored_name_loads_it(run):
    run("rlstash.Run('run').save(0, {'sim': mysim.Sim(3), 'pose': mysim.Pose(1)})")
    code = """
        class Own: pass
        rlstash.Run("other").save(0, {"own": Own()})
        checkpoint = rlstash.open("run")
        print(checkpoint.load("sim"), type(checkpoint.restore(None, "pose")) is mysim.Pose)
        for read in checkpoint.restore, rlstash.Run("run").resume:
            try:
                read({"sim": None, "pose": None})
            except rlstash.StateMismatch as error:
                print("rlstash.register(Sim)" in str(error))
        print("mysim_stash" in sys.modules)
    """
    assert run(code) == ["{'time': 3} True", "True", "True", "False"]


def test_a_save_warns_if_a_resume_would_not_meet_it_and_the_advice_works(run):
    code = textwrap.dedent("""
        state = {"sim": None}
        for step in rlstash.Run("run").steps(state, STOP):
            state["sim"] = state["sim"] or mysim.Sim()
            print(state["sim"].step())
    """)
    assert run("STOP = 1" + code, warns=r"fresh state lacks.*rlstash.register\(Sim\)") == ["1"]
    assert run("STOP = 2; rlstash.register(mysim.Sim)" + code) == ["2"]


def test_the_scripts_own_functions_come_first(run):
    code = """
        rlstash.register(mysim.Sim, get=lambda sim: sim.note, set=lambda sim, note: None)
        with rlstash.Run("run") as run:
            run.save(0, {"sim": mysim.Sim()})
        print(rlstash.open("run").load("sim"))
    """
    assert run(code) == ["new"]


def test_one_that_raises_fails_every_save_by_name(run):
    code = """
        for step in range(2):
            try:
                rlstash.Run(f"run {step}").save(step, {"sim": mysim.Sim()})
            except rlstash.UnsupportedState as error:
                print("mysim-stash ships" in str(error), "ZeroDivisionError" in str(error))
    """
    assert run(code, plugin="1 / 0") == ["True True"] * 2
