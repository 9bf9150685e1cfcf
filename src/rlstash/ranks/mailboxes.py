"""The key-value stores of torch.distributed and jax.distributed, as a `Mailbox`."""

from collections.abc import Callable
from typing import Any

from rlstash.threads import at_exit

_ABSENT = b"\xc1"  # no MessagePack starts like this


class TorchMailbox:
    def __init__(self, store: Any) -> None:
        # A connection serves one call at a time, and the training thread may wait long on the job's own.
        self._store = store.clone() if hasattr(store, "clone") else store
        self._original = store  # it may be the server, which a save in flight needs after `destroy_process_group`

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        """`get` would wait for the key. A comparison that fails returns the value, or else what was expected."""
        value: bytes = self._store.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


class JaxMailbox:
    """Each key is a folder with one entry. Before 0.5, only a listing does not wait for what is absent."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def put(self, key: str, value: bytes) -> None:
        self._client().key_value_set_bytes(f"{key}/value", value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        return next((bytes(value) for _, value in self._client().key_value_dir_get_bytes(key)), None)

    def delete(self, key: str) -> None:
        self._client().key_value_delete(f"{key}/value")

    def before_end(self, function: Callable[[], None]) -> None:
        """Have `jax.distributed.shutdown` call it first. That closes the store, which a save in flight needs."""
        state = self._state

        def shutdown() -> None:
            function()
            type(state).shutdown(state)

        state.shutdown = shutdown
        at_exit(function)

    def _client(self) -> Any:
        client = self._state.client
        if client is None:
            raise RuntimeError("jax.distributed has been shut down. Do that after the last call on the Run.")
        return client
