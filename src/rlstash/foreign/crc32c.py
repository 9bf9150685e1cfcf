"""The checksum of TensorFlow's files, which the standard library lacks, in NumPy.

A CRC is linear: that of two halves is the first's, advanced past the second, xor the second's. So an array of words
folds in half until one is left.
"""

from functools import cache

import numpy as np

_BLOCK = 1 << 16  # words folded at a time, to stay in the cache


def masked_crc32c(data: bytes | np.ndarray) -> int:
    raw = np.frombuffer(data, np.uint8)
    words, crc = raw[: len(raw) // 4 * 4].view("<u4"), 0xFFFFFFFF
    for start in range(0, len(words), _BLOCK):
        some = words[start : start + _BLOCK]
        levels = (len(some) - 1).bit_length()
        block = np.zeros(1 << levels, "<u4")  # leading zeros change nothing
        block[-len(some) :] = some
        block[-len(some)] ^= np.uint32(crc)
        for level in reversed(range(levels)):
            block = _advance(block[: 1 << level], level) ^ block[1 << level :]
        crc = int(_advance(block, 0)[0])
    for byte in raw[4 * len(words) :].tolist():
        crc = int(_shift(np.array([crc ^ byte], "<u4"), 8)[0])
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _advance(states: np.ndarray, level: int) -> np.ndarray:
    """Return `states` after 2**level words of zeros."""
    low, high = _tables(level)
    result: np.ndarray = low.take(states & 0xFFFF) ^ high.take(states >> 16)
    return result


@cache
def _tables(level: int) -> np.ndarray:
    halves = np.arange(1 << 16, dtype="<u4")
    states = np.stack([halves, halves << 16])
    return _advance(_tables(level - 1), level - 1) if level else _shift(states, 32)


def _shift(states: np.ndarray, bits: int) -> np.ndarray:
    for _ in range(bits):
        states = states >> 1 ^ (states & 1) * np.uint32(0x82F63B78)
    return states
