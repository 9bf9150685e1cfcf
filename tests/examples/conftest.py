import pytest


@pytest.fixture(autouse=True)
def no_example_is_inexact(capfd):
    """The examples' processes write to this one's stderr."""
    yield
    assert "InexactWarning" not in capfd.readouterr().err
