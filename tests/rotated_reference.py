"""The rotated types, written out from their description in docs/types.md."""

import numpy as np
import torch

ROTATED = [f"rot{bits}" for bits in range(2, 7)]
MAGNITUDES = {
    2: [5, 17, 31, 55],
    3: [3, 7, 13, 19, 25, 33, 45, 63],
    4: [*range(1, 20, 2), 23, 27, 31, 37, 43, 53],
    5: [*range(1, 40, 2), 43, 47, 51, 55, 59, 63, 69, 75, 83, 91, 103, 121],
    6: [
        *range(1, 82, 2),
        *range(85, 122, 4),
        *range(127, 152, 6),
        159,
        167,
        175,
        185,
        197,
        209,
        229,
        255,
    ],
}


def chain_count(bits):
    return 8 // (bits & -bits)


def row_bytes(bits, columns):
    return -(-columns // chain_count(bits)) * chain_count(bits) * bits // 8


def chains_of(packed, bits):
    """Returns the codes as [rows][chains][places]."""
    low, count = bits & -bits, chain_count(bits)
    high = bits - low
    first, *others = np.split(packed.cpu().numpy().astype(int), count * bits // 8, axis=1)
    chains = [first >> c * low & 2**low - 1 for c in range(count)]
    for c in range(count if high else 0):
        chains[c] += (others[c % len(others)] >> c // len(others) * high & 2**high - 1) << low
    return np.stack(chains, 1)


def levels_of(chains, bits):
    table = np.array(sorted([*MAGNITUDES[bits], *(-m for m in MAGNITUDES[bits])])[::2])

    def earlier(places):
        return np.pad(chains & 1, ((0, 0), (0, 0), (places, 0)))[..., : chains.shape[2]]

    levels = table[chains ^ earlier(1) ^ earlier(4)] * (1 - 2 * earlier(2))
    return torch.tensor(levels).flatten(1)


def is_flipped(place):
    x = place + 1
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ x >> shift) * factor % 2**32
    return x >> 31


def rotation(columns):
    """The matrix R for which a rotated row is ``row @ R``."""
    size = 1 << columns.bit_length() - 1
    places = np.arange(size)
    parity = sum((places[:, None] & places) >> bit & 1 for bit in range(size.bit_length()))
    hadamard = (-1.0) ** parity / size**0.5
    first, last, pairs = (np.eye(columns) for _ in range(3))
    first[:size, :size] = hadamard
    if size < columns:
        last[-size:, -size:] = np.array([[(-1) ** is_flipped(i)] for i in range(size)]) * hadamard
    for i in range(columns - size):
        pairs[i::size, i::size] = np.array([[1, 1], [1, -1]]) / 2**0.5
    return torch.tensor(first @ last @ pairs)


def scaled_levels(codes, scale, qtype, columns):
    bits = int(qtype[-1])
    return levels_of(chains_of(codes, bits), bits)[:, :columns] * scale.cpu().double()[:, None]


def decoded(codes, scale, by_column, qtype):
    columns = len(by_column)
    return scaled_levels(codes, scale, qtype, columns) @ rotation(columns).T * by_column.cpu()
