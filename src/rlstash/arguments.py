"""Checks of the arguments that many calls share."""

import operator
from collections.abc import Mapping
from typing import Any

_LARGEST = (1 << 63) - 1


def whole_number(what: str, value: Any, least: int = 0, most: int = _LARGEST) -> int:
    """Return `value` as an int. NumPy's, torch's and JAX's integer scalars pass; `True` does not."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "ndim", 0) != 0:
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    number = operator.index(value)
    if not least <= number <= most:
        upper = "below 2**63" if most == _LARGEST else f"at most {most}"
        raise ValueError(f"{what} must be at least {least} and {upper}, not {number}.")
    return number


def real_numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return metrics as plain floats by name."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Metrics are a dict of names to real numbers, such as {{'return': 1.0}}, not {metrics!r}.")
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(name, str):
            raise TypeError(f"A metric's name must be a str, not {name!r}.")
        name.encode()  # a lone surrogate fails here, as a ValueError, and not in the background
        try:
            number = value.item() if hasattr(value, "item") else value
            if isinstance(number, str | bytes):
                raise TypeError
            numbers[str.__str__(name)] = float(number)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise TypeError(f"The metric {name!r} must be one real number, not {value!r}.") from None
    return numbers


def check_executor(executor: object) -> None:
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(f"executor must be one of concurrent.futures, such as ThreadPoolExecutor(4), not {executor!r}.")
