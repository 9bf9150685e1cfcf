"""The files that hold one member's policy."""

import msgspec

from rlstash import store
from rlstash.errors import CorruptCheckpoint
from rlstash.members.roster import Inline
from rlstash.storage import Storage
from rlstash.store.saver import Snapshot


class Policy(msgspec.Struct):
    """The file beside a member's packs."""

    key: str
    structure: bytes
    contents: store.Contents
    config: Inline


def policy_file(key: str) -> str:
    return f"packs/{key}.policy"


def write_policy(storage: Storage, key: str, snapshot: Snapshot, config: Inline) -> list[str]:
    """Write a policy durably, and return the names of its files."""
    contents = store.write_blobs(storage, key, snapshot.blobs)
    policy = Policy(key, msgspec.msgpack.encode(snapshot.structure), contents, config)
    storage.create(policy_file(key), [store.encode(policy)])
    return [policy_file(key), *(pack.name for pack in contents.packs)]


def read_policy(storage: Storage, key: str, where: str) -> Policy:
    where = f"{where} (file {policy_file(key)})"
    try:
        policy = store.decode(storage.read(policy_file(key)), Policy, where)
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{where} is missing. Bring the file back from a copy of the pool.") from None
    if policy.key != key:
        raise CorruptCheckpoint(f"{where} belongs to another member. Bring the file back from a copy of the pool.")
    return policy
