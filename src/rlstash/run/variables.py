"""Reading the variables of the user's functions that led to this call."""

import inspect
import sys
from collections.abc import Container
from types import CodeType, FrameType
from typing import Any

from rlstash.errors import is_users_file

Variable = tuple[CodeType, str]

_FRAME_AND_CALLER = 3  # the references that those two hold, and the argument of `getrefcount`


def on_the_stack(only: Container[CodeType] | None = None) -> dict[Variable, Any]:
    found: dict[Variable, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if is_users_file(code.co_filename) if only is None else code in only:
            found = {(code, name): value for name, value in of_frame(frame).items()} | found
        frame = frame.f_back
    return found


def of_frame(frame: FrameType) -> dict[str, Any]:
    """Return a copy. Before Python 3.13 a function's frame keeps one too, which would keep old arrays alive."""
    kept = frame.f_locals
    variables = dict(kept)
    is_only_ours = sys.getrefcount(kept) <= _FRAME_AND_CALLER  # and not also what the script got from `locals()`
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(kept) is dict and is_only_ours and not frame.f_trace:
        for name in frame.f_code.co_varnames:
            kept.pop(name, None)
    return variables
