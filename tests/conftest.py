import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest_plugins = ["servers", "old_release"]

# Set before any framework loads, and inherited by the processes that tests start.
os.environ.update(
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
    JAX_PLATFORMS="cpu",
    SDL_VIDEODRIVER="dummy",
    SDL_NO_SIGNAL_HANDLERS="1",  # once pygame has drawn, forked workers would ignore SIGTERM
    AWS_EC2_METADATA_DISABLED="true",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
# Hypothesis also draws constants from those of our modules that are imported, so examples would vary with test order.
pytest.MonkeyPatch().setattr(providers, "_get_local_constants", providers.Constants)


def pytest_configure(config):
    # A test that expects a warning says so. This is not in pyproject.toml, which would import NumPy before the above.
    config.addinivalue_line("filterwarnings", "error::rlstash.StashWarning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not os.environ.get("RLSTASH_LARGE"):
        pytest.skip("set RLSTASH_LARGE=1 to run it")
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_registrations():
    """A class that one test registered would stand in for another test's class of the same name."""
    yield
    if registry := sys.modules.get("rlstash.tree.registry"):
        for cls in registry.registered_directly():
            if not cls.__module__.startswith("rlstash."):
                registry.unregister(cls)


@pytest.fixture(scope="session")
def samples():
    """Checkpoints that other tools wrote. They belong to their authors, so they are kept outside the project."""
    folder = Path(os.environ.get("RLSTASH_SAMPLES", Path(__file__).parents[2] / "shared" / "samples"))
    if not folder.is_dir():
        pytest.skip("no sample checkpoints: set RLSTASH_SAMPLES")
    return folder
