import gc
import signal
import weakref

import envpool
import gymnasium as gym
import numpy as np
import pytest

import rlstash
from rlstash.gym import Resumable, pool_log

IMPORTS = ["envpool", "rlstash.gym"]
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
PUSH = np.ones(3, int)


@pytest.fixture(scope="module", autouse=True)
def _no_pool_is_left():
    """A caught error keeps its pool in a cycle. A later test's forked worker would crash if it collected one."""
    yield
    gc.collect()


def cart(flavour="gymnasium", **settings):
    return envpool.make("CartPole-v1", flavour, **{"num_envs": 3} | settings)


def save(folder, envs):
    with rlstash.Run(folder) as run:
        run.save(0, {"envs": envs})


def restore(folder, envs):
    rlstash.open(folder).restore({"envs": envs})
    return envs


def played(envs, steps=4):
    envs.reset()
    for _ in range(steps):
        envs.step(PUSH)
    return envs


@pytest.mark.parametrize("flavour", ["gymnasium", "dm"])
def test_a_killed_run_is_exact(launcher, tmp_path, flavour):
    launcher.assert_exact(tmp_path, "envpool_reinforce.py", flavour, "wrap")


@pytest.mark.parametrize("flavour", ["gymnasium", "dm"])
def test_without_the_wrapper_the_first_save_names_it(launcher, tmp_path, flavour):
    outcome = launcher.run("envpool_reinforce.py", tmp_path, flavour, "bare")
    assert "cannot save 'envs': envpool keeps its state" in outcome.stderr
    assert "rlstash.gym.Resumable(envpool.make(...))" in outcome.stderr
    assert list(outcome.lines) == ["step 0"]


def test_a_loop_can_skip_it(launcher, tmp_path):
    assert launcher.run("envpool_reinforce.py", tmp_path, "dm", "skip", kill_at=3).code == -signal.SIGKILL
    outcome = launcher.run("envpool_reinforce.py", tmp_path, "dm", "skip")
    assert "end" in outcome.lines
    assert "step 0" not in outcome.lines


@pytest.mark.parametrize("name", ["Pong-v5", "HalfCheetah-v4", "LunarLander-v2"])
def test_a_replay_under_wrappers_and_across_pages(name, tmp_path, monkeypatch):
    def make():
        return Resumable(gym.wrappers.vector.NormalizeReward(envpool.make(name, "gymnasium", num_envs=2)))

    def play(envs):
        return [envs.step(np.array([envs.action_space.sample() for _ in range(2)]))[:4] for _ in range(30)]

    monkeypatch.setattr(pool_log, "_PAGE_BYTES", 200)
    envs = make()
    envs.action_space.seed(0)
    envs.reset()
    play(envs)
    save(tmp_path, envs)
    np.testing.assert_equal(play(restore(tmp_path, make())), play(envs))


def test_steps_of_some_envs_and_one_in_flight(tmp_path):
    envs = played(Resumable(cart()))
    envs.reset(np.array([1]))
    envs.step(PUSH[:2], np.array([2, 0]))
    envs.send(PUSH)
    save(tmp_path, envs)
    np.testing.assert_equal(restore(tmp_path, Resumable(cart())).recv(), envs.recv())


def test_what_the_script_keeps_on_the_pool_comes_back(tmp_path):
    envs = played(Resumable(cart()))
    envs.episodes = 5
    save(tmp_path, envs)
    assert restore(tmp_path, Resumable(cart())).episodes == 5


def test_another_seed_is_refused_and_the_same_checkpoint_serves_fresh_episodes(tmp_path):
    envs = played(Resumable(cart()))
    last, *_ = envs.step(PUSH)
    save(tmp_path, envs)
    with pytest.raises(rlstash.StateMismatch, match=r'another seed.*method="fresh"'):
        restore(tmp_path, Resumable(cart(seed=7)))

    fresh = restore(tmp_path, Resumable(cart(seed=7), method="fresh"))
    np.testing.assert_equal(fresh.step(PUSH)[:4], (last, np.zeros(3), np.zeros(3, bool), np.ones(3, bool)))
    new = cart(seed=7)
    np.testing.assert_equal(fresh.step(PUSH)[0], new.reset()[0])
    np.testing.assert_equal(fresh.step(PUSH), new.step(PUSH))


def test_fresh_episodes_in_the_dm_flavour(tmp_path):
    save(tmp_path, played(Resumable(cart("dm"), method="fresh")))
    envs = restore(tmp_path, played(Resumable(cart("dm"), method="fresh"), 0))
    end, start, middle = (envs.step(PUSH) for _ in range(3))
    assert np.all([end.last(), end.discount, start.first(), middle.mid()])
    with pytest.raises(rlstash.StateMismatch, match="does not hold its episodes"):
        restore(tmp_path, Resumable(cart("dm")))


def test_a_target_that_does_not_fit(tmp_path):
    save(tmp_path, played(Resumable(cart())))
    with pytest.raises(rlstash.StateMismatch, match=r"stored 3 environments.*has 2"):
        restore(tmp_path, Resumable(cart(num_envs=2)))
    with pytest.raises(rlstash.StateMismatch, match="Restore into a new one"):
        restore(tmp_path, played(Resumable(cart()), 5))
    with pytest.raises(rlstash.StateMismatch, match=r"saved inside rlstash\.gym\.Resumable"):
        restore(tmp_path, cart())


def test_xla_is_named_even_if_its_pool_is_not_in_the_state(launcher, tmp_path):
    outcome = launcher.run("envpool_xla.py", tmp_path, warns=r"xla\(\) cannot be recorded")
    assert outcome.code == 0, outcome.stderr
    assert outcome.stderr.count("InexactWarning") == 1


def test_what_cannot_be_recorded_is_refused(tmp_path):
    with pytest.raises(rlstash.UnsupportedState, match="has been used already"):
        Resumable(played(cart()))
    for attempt in Resumable, lambda envs: save(tmp_path, envs):
        with pytest.raises(rlstash.UnsupportedState, match=r"without batch_size.*skip="):
            attempt(cart(batch_size=2))
    envs = Resumable(cart())
    envs.xla()
    with pytest.raises(rlstash.UnsupportedState, match=r"xla\(\) cannot be recorded"):
        save(tmp_path, envs)


@pytest.mark.parametrize("flavour", ["gymnasium", "dm"])
def test_a_wrapped_pool_ends_with_its_last_reference(flavour):
    envs = rlstash.gym.Resumable(cart(flavour))
    envs.reset()
    pool = weakref.ref(envs)
    del envs
    assert pool() is None
