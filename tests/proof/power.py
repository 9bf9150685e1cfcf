"""What a power cut may leave of a trace of system calls.

A file's bytes are safe once it is synced, and a change to a folder once that folder is. Until then, bytes may be kept,
cut, zeroed or garbled, and each change to a folder may be kept or dropped, whatever became of the others.
"""

import os
from dataclasses import dataclass, field


@dataclass
class _File:
    data: bytes = b""
    synced: bool = True


@dataclass
class _Folder:
    durable: dict = field(default_factory=dict)
    pending: list = field(default_factory=list)  # (name, the node or None)


def cuts(trace, root, random, draws):
    """Yield (how many calls had been made, a disk) for a cut after each call. A disk is a set of (path, bytes)."""
    nodes = {root: _Folder()}
    folders = [nodes[root]]

    def bind(path, node):
        nodes[path] = node
        nodes[os.path.dirname(path)].pending.append((os.path.basename(path), node))

    for position, (call, path, detail) in enumerate(trace, 1):
        if call == "mkdir":
            folders.append(_Folder())
            bind(path, folders[-1])
        elif call == "create":
            bind(path, _File())
        elif call == "write":
            nodes[path].data, nodes[path].synced = nodes[path].data + detail, False
        elif call in ("link", "rename"):
            bind(path, nodes[detail])
            if call == "rename":
                bind(detail, None)
        elif call == "unlink":
            bind(path, None)
        elif call == "fsync" and isinstance(node := nodes[path], _File):
            node.synced = True
        elif call == "fsync":
            node.durable.update(node.pending)
            node.pending.clear()

        changes = {(id(folder), index): name for folder in folders for index, (name, _) in enumerate(folder.pending)}
        named = [change for change, name in changes.items() if not name.endswith(".tmp")]
        choices = [set(), set(named), *({one} for one in named), *(set(named) - {one} for one in named)]
        for kept in choices:
            yield position, frozenset(_walk(nodes[root], "", kept, lambda data: data[: len(data) // 2]))
        for _ in range(draws):
            kept = {change for change in changes if random.random() < 0.5}
            yield position, frozenset(_walk(nodes[root], "", kept, lambda data: _spoil(data, random)))


def _walk(folder, prefix, kept, spoil):
    entries = folder.durable | dict(each for index, each in enumerate(folder.pending) if (id(folder), index) in kept)
    for name, node in entries.items():
        if isinstance(node, _Folder):
            yield f"{prefix}{name}/", b""
            yield from _walk(node, f"{prefix}{name}/", kept, spoil)
        elif node is not None:
            yield prefix + name, node.data if node.synced else spoil(node.data)


def _spoil(data, random):
    at = random.randrange(len(data))
    return random.choice([data, b"", data[:at], data[:at] + bytes(len(data) - at), random.randbytes(len(data))])


def write_out(disk, root):
    for name, data in sorted(disk):
        (root / name).mkdir() if name.endswith("/") else (root / name).write_bytes(data)
