"""The key-value stores of torch.distributed and jax.distributed, as a `Mailbox`."""

from typing import Any

_ABSENT = b"\xc1"  # no MessagePack starts like this


class TorchMailbox:
    def __init__(self, store: Any) -> None:
        # A connection serves one call at a time, and the training thread may wait long on the job's own.
        self._store = store.clone() if hasattr(store, "clone") else store

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        """`get` would wait for the key. A comparison that fails returns the value, or else what was expected."""
        value: bytes = self._store.compare_set(key, _ABSENT, _ABSENT)
        return None if value == _ABSENT else value

    def delete(self, key: str) -> None:
        self._store.delete_key(key)


class JaxMailbox:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self._client.key_value_try_get_bytes(key))
        except RuntimeError as error:
            if str(error).startswith("NOT_FOUND"):
                return None
            raise

    def delete(self, key: str) -> None:
        self._client.key_value_delete(key)
