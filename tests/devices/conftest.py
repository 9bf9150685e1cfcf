import pytest

from stand_in_gpu import StandInGpu


@pytest.fixture
def stand_in():
    with StandInGpu() as gpu:
        yield gpu


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Makes "cuda" usable. It gives the stand-in, or None on a real GPU."""
    return request.getfixturevalue("stand_in") if request.param == "stand-in" else None
