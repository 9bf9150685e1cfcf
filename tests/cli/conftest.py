import json
import os
import shutil
from typing import NamedTuple

import numpy as np
import pytest

import rlstash
from rlstash.cli import main


class Outcome(NamedTuple):
    out: str
    err: str

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


class Command:
    """Runs `rlstash` in this process. Whatever it prints must be free of control characters and tracebacks."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *words, exit=0):
        self.capsys.readouterr()
        code = main(list(map(str, words)))
        outcome = Outcome(*self.capsys.readouterr())
        assert code == exit, outcome
        assert "".join(outcome).replace("\n", "").isprintable()
        assert "Traceback" not in outcome.err
        return outcome

    def json(self, *words, exit=0):
        out = self(*words, "--json", exit=exit).out
        return json.loads(out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    def error(self, *words):
        """Return the one line of a failure."""
        out, err = self(*words, exit=1)
        assert (out, err.count("\n")) == ("", 1)
        assert err.startswith("rlstash: error: ")
        return err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)


@pytest.fixture
def league():
    """Make a pool of rock, paper and scissors, at a location and under names of the test's choice."""

    def make(location="league", names=("rock", "paper", "scissors")):
        with rlstash.Pool(location) as pool:
            for index, name in enumerate(names):
                pool.add(
                    {"w": np.full(2000, index + 0.5)}, name=name, parent=names[0] if index else None, meta={name: 1}
                )
                pool.record([name, name], [0, 0])
                pool.record([name, names[index - 1]], [1, -1], games=10, symmetric=True)
        return location

    return make


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Headless Chromium that resolves no name. Given both paths, Selenium downloads nothing."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        notice = "Chromium is not installed: apt-get install chromium chromium-driver"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(notice)
    from selenium import webdriver

    home, options = tmp_path_factory.mktemp("chromium"), webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Not the older ~NOTFOUND, with which Chromium still checks for a route to a public IPv6 address.
    for flag in (
        *("headless=new", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "window-size=1200,900"),
        *("host-resolver-rules=MAP * ^NOTFOUND", "no-proxy-server", "remote-debugging-pipe"),
        *("disable-background-networking", "disable-component-update", "disable-sync", "disable-extensions"),
        f"user-data-dir={home / 'profile'}",
    ):
        options.add_argument(f"--{flag}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        patch.setenv("no_proxy", "*")
        service = webdriver.ChromeService(driver, env=os.environ | {"HOME": str(home)})
        with webdriver.Chrome(options, service) as chrome:
            yield chrome
