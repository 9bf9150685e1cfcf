"""The record of all that an envpool was sent, from which a new pool is played to where it was."""

import logging
import weakref
from typing import Any

import msgspec
import numpy as np
import xxhash

from rlstash.errors import StateMismatch, UnsupportedState
from rlstash.gym.actions import decode_action, encode_action
from rlstash.tree.adapters.envpool import FRESH, LEAVE_OUT, LOGGED_METHODS, POOL_LOG, WRAP, why_not_logged

_logger = logging.getLogger("rlstash")
_PAGE_BYTES = 1 << 20
_LAST_STEP = 2  # dm_env's StepType.LAST


class PoolLog:
    """Takes over the methods through which every call reaches the pool's C++ side.

    A pool is seeded once, when it is made, so unlike an `EpisodeLog` this one cannot start again with each episode.
    The pool's adapter calls `save` and `load`.
    """

    def __init__(self, pool: Any, method: str) -> None:
        if why := why_not_logged(pool):
            raise UnsupportedState(why)
        if "_state_names" in vars(pool):  # which its first answer sets
            raise UnsupportedState(f"this envpool has been used already. {WRAP}")
        # In a cycle, a dropped pool would wait for the collector. A forked child that collects one crashes.
        self._get_pool = weakref.ref(pool)
        self._method = "fresh" if method == "fresh" else "replay"
        self._keys: list[str] = list(pool._state_keys)
        self._uses_xla = False
        self._awaited = 0  # answers that have not been received
        self._last: dict[str, np.ndarray] = {}  # the latest answer of each environment

        # The calls so far. A page is a list in MessagePack, and never changes, so that a save need not copy it.
        self._pages: list[np.ndarray] = []
        self._calls: list[Any] = []  # since the last page
        self._call_bytes = 0
        self._sent: dict[int, Any] = {}  # the arrays of the last `_send`, encoded

        # After a restore with "fresh", one step ends all episodes, and the next one starts new ones.
        self._must_truncate = False
        self._must_reset = False
        self._stepped: Any = slice(None)  # the environments that the first of those names

        for name in LOGGED_METHODS:
            setattr(pool, name, getattr(self, name))
        setattr(pool, POOL_LOG, self)

    @property
    def _pool(self) -> Any:
        return self._get_pool()

    def _original(self, name: str, *args: Any) -> Any:
        return getattr(type(self._pool), name)(self._pool, *args)

    # In place of the pool's methods.

    def _reset(self, env_ids: Any) -> None:
        self._must_truncate = False
        self._must_reset = False
        self._original("_reset", env_ids)
        self._awaited += 1
        self._record("reset", [encode_action(np.asarray(env_ids))])

    def _send(self, arrays: list[Any]) -> None:
        env_ids = arrays[0]
        if self._must_truncate:
            self._stepped = env_ids
        elif self._must_reset:
            self._reset(env_ids)
        else:
            self._original("_send", arrays)
            self._awaited += 1
            codes = [encode_action(np.asarray(array)) for array in arrays]
            self._record("send", [None if code == self._sent.get(index) else code for index, code in enumerate(codes)])
            self._sent = dict(enumerate(codes))  # the ids are the same at nearly every step

    def _recv(self) -> list[Any]:
        if self._must_truncate:
            self._must_truncate = False
            self._must_reset = True
            return self._truncated_answer()
        arrays: list[Any] = self._original("_recv")
        self._awaited -= 1
        self._remember(dict(zip(self._keys, arrays, strict=True)))
        self._record("recv", [])
        return arrays

    def _xla(self) -> Any:
        self._uses_xla = True
        return self._original("_xla")

    def _record(self, name: str, codes: list[Any]) -> None:
        if self._method == "fresh":
            return
        call = msgspec.msgpack.encode([name, codes])
        self._calls.append(msgspec.Raw(call))
        self._call_bytes += len(call)
        if self._call_bytes >= _PAGE_BYTES:
            self._pages.append(self._open_page())
            self._calls = []
            self._call_bytes = 0

    def _open_page(self) -> np.ndarray:
        return np.frombuffer(msgspec.msgpack.encode(self._calls), np.uint8)

    def _remember(self, answer: dict[str, np.ndarray]) -> None:
        env_ids = answer["info:env_id"]
        count = len(self._pool)
        for key, rows in answer.items():
            if len(rows) != len(env_ids):  # it has a row for each player
                self._last[key] = rows.copy()
                continue
            if len(self._last.get(key, ())) != count:
                self._last[key] = np.zeros((count, *rows.shape[1:]), rows.dtype)
            self._last[key][env_ids] = rows

    def _truncated_answer(self) -> list[Any]:
        count = len(self._pool)
        answer = {key: (rows[self._stepped] if len(rows) == count else rows).copy() for key, rows in self._last.items()}
        for key, rows in answer.items():
            if key == "reward" or key.startswith("info:reward"):
                rows[...] = 0
        answer["done"][...] = True
        answer["trunc"][...] = True
        answer["discount"][...] = 1
        answer["step_type"][...] = _LAST_STEP
        return [answer[key] for key in self._keys]

    # Saving and loading.

    def save(self) -> dict[str, Any]:
        if self._uses_xla:
            raise UnsupportedState(f"the steps of envpool's xla() cannot be recorded. Use its step(). {LEAVE_OUT}")
        saved = {"method": self._method, "last": {key: rows.copy() for key, rows in self._last.items()}}
        if self._method == "fresh":
            return saved
        return saved | {"pages": [*self._pages, self._open_page()]}

    def load(self, saved: dict[str, Any]) -> None:
        if self._method == "fresh":
            self._end_episodes(saved["last"])
        elif saved["method"] == "fresh":
            raise StateMismatch(f"the checkpoint does not hold its episodes. {FRESH}")
        else:
            self._replay(saved)

    def _end_episodes(self, last: dict[str, np.ndarray]) -> None:
        while self._awaited > 0:
            self._recv()
        self._last = {key: rows.copy() for key, rows in last.items()}
        self._must_truncate = bool(last)
        self._must_reset = False
        self._stepped = slice(None)
        _logger.info("%s goes on with fresh episodes", type(self._pool).__name__)

    def _replay(self, saved: dict[str, Any]) -> None:
        """What the script has done with the pool so far, such as its first reset, is not done again."""
        stored = (call for page in saved["pages"] for call in msgspec.msgpack.decode(page.tobytes()))
        for page in [*self._pages, self._open_page()]:
            if any(call != next(stored, None) for call in msgspec.msgpack.decode(page.tobytes())):
                raise StateMismatch("this envpool has been used otherwise than the saved one. Restore into a new one")
        for name, codes in stored:
            if name == "recv":
                self._recv()
            elif name == "reset":
                self._reset(decode_action(codes[0]))
            else:
                self._send([decode_action(code or self._sent[index]) for index, code in enumerate(codes)])
        if _digest(self._last) != _digest(saved["last"]):
            raise StateMismatch(
                f"an exact resume is not possible: replaying the run of this {type(self._pool).__name__} ended "
                f"somewhere else than the saved run did. It was made with another seed or other settings. {FRESH}"
            )


def _digest(answer: dict[str, np.ndarray]) -> bytes:
    """Some environments leave a part of their info uninitialised."""
    digest = xxhash.xxh3_128()
    for key, rows in answer.items():
        if not key.startswith("info:") and not rows.dtype.hasobject:
            digest.update(rows.tobytes())
    return digest.digest()
