"""HighwayHash-64, the checksum in nats-server's files.

PyPI's binding would need a compiler at every install. This does a few MB a second, so it is only used on
streams' configs and on blocks that are known to be damaged.
"""

import operator
import struct

_LANES = struct.Struct("<4Q")
_MUL0 = (0xDBE6D5D5FE4CCE2F, 0xA4093822299F31D0, 0x13198A2E03707344, 0x243F6A8885A308D3)
_MUL1 = (0x3BD39E10CB0EF593, 0xC0ACF169B5F18A8C, 0xBE5466CF34E90C6C, 0x452821E638D01377)
_ZIPPER = (3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7)
_zip = operator.itemgetter(*_ZIPPER, *(16 + index for index in _ZIPPER))
_LOW, _ALL = 2**32 - 1, 2**64 - 1


def highwayhash(key: bytes, data: bytes) -> bytes:
    """8 bytes, for a key of 32."""
    mul0, mul1 = list(_MUL0), list(_MUL1)
    v0 = [start ^ lane for start, lane in zip(mul0, _LANES.unpack(key), strict=True)]
    v1 = [start ^ _swap(lane) for start, lane in zip(mul1, _LANES.unpack(key), strict=True)]

    def update(lanes: tuple[int, ...]) -> None:
        for i in range(4):
            v1[i] = v1[i] + mul0[i] + lanes[i] & _ALL
            mul0[i] ^= (v1[i] & _LOW) * (v0[i] >> 32)
            v0[i] = v0[i] + mul1[i] & _ALL
            mul1[i] ^= (v0[i] & _LOW) * (v1[i] >> 32)
        for source, target in ((v1, v0), (v0, v1)):
            for i, lane in enumerate(_LANES.unpack(bytes(_zip(_LANES.pack(*source))))):
                target[i] = target[i] + lane & _ALL

    size = len(data) % 32
    for lanes in _LANES.iter_unpack(data[: len(data) - size]):
        update(lanes)
    if size:
        for i in range(4):
            v0[i] = v0[i] + (size << 32) + size & _ALL
            v1[i] = _rotate(v1[i] >> 32, size) << 32 | _rotate(v1[i] & _LOW, size)
        rest, odd = data[-size:], size % 4
        packet = bytearray(rest[: size - odd].ljust(32, b"\0"))
        if size >= 16:
            packet[28:] = rest[-4:]
        elif odd:
            packet[16:19] = rest[-odd], rest[-odd + odd // 2], rest[-1]
        update(_LANES.unpack(packet))
    for _ in range(4):
        update(tuple(_swap(v0[i]) for i in (2, 3, 0, 1)))
    return struct.pack("<Q", v0[0] + v1[0] + mul0[0] + mul1[0] & _ALL)


def _swap(lane: int) -> int:
    return lane >> 32 | (lane & _LOW) << 32


def _rotate(half: int, bits: int) -> int:
    return (half << bits | half >> 32 - bits) & _LOW
