from collections import Counter

import pytest

pytest.register_assert_rewrite("proof.model")
_counts = Counter()


@pytest.fixture
def count():
    """Add to a figure that is printed at the end."""
    return lambda name, number=1: _counts.update({name: number})


def pytest_terminal_summary(terminalreporter):
    for name, number in _counts.items():
        terminalreporter.write_line(f"proof: {number:,} {name}")
