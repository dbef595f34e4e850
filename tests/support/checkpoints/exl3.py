"""Makes random EXL3 matrices, and decodes them by the format's definition, without Stoker's code.

A trellis is int16 [inputs / 16, outputs / 16, 16 * bits]. Each tile of 16 x 16 weights is a ring of
bits, and a weight is a hash of the 16 bits that end at its place in the ring.
"""

import torch

MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}  # by codebook
BLOCK = 128  # the side of a Hadamard rotation


def random_matrix(weight, bits=4, codebook="mcg"):
    """Returns the stored tensors and the [outputs, inputs] weight that they stand for.

    Only the shape and the spread of `weight` are kept.
    """
    outputs, inputs = weight.shape

    def signed(count, size):
        return (size * (0.5 + torch.rand(count)) * torch.randn(count).sign()).half()

    shape = (inputs // 16, outputs // 16, 16 * bits)
    trellis = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)
    suh = signed(inputs, weight.float().std() / 1.35)
    svh = signed(outputs, 1)
    stored = {"trellis": trellis, "suh": suh, "svh": svh}
    if codebook != "3inst":  # which is the one that needs no marker
        stored[codebook] = torch.tensor([MULTIPLIERS[codebook] - 2**32], dtype=torch.int32)
    return stored, decode(trellis, suh, svh, codebook).T.contiguous()


def decode(trellis, suh, svh, codebook):
    """Returns the [inputs, outputs] weight."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < BLOCK:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5, hadamard)
    tiles = decode_tiles(trellis, codebook).transpose(1, 2)
    blocks = tiles.reshape(len(suh) // BLOCK, BLOCK, len(svh) // BLOCK, BLOCK)
    rotated = torch.einsum("ij,ajbk,kl->aibl", hadamard, blocks, hadamard)
    return suh[:, None] * rotated.reshape(len(suh), -1) * svh


def decode_tiles(trellis, codebook):
    """Returns [..., 16 inputs, 16 outputs] for a trellis of [..., 16 * bits]."""
    values = _hash(_states(trellis), codebook)
    thread, item = torch.arange(256) // 8, torch.arange(256) % 8  # as a tensor core holds them
    rows = 2 * (thread % 4) + item % 2 + 8 * (item // 2 % 2)
    columns = thread // 4 + 8 * (item // 4)
    tiles = torch.empty(*trellis.shape[:-1], 16, 16)
    tiles[..., rows, columns] = values.float()
    return tiles


def _states(trellis):
    """The ring is 32-bit words, each read from its top bit down."""
    bits = trellis.shape[-1] // 16
    words = trellis.view(torch.int32).long()
    pairs = (words.roll(1, -1) << 32) | (words & 0xFFFFFFFF)  # each word, after the one before it
    last_bits = torch.arange(1, 257) * bits - 1
    return (pairs[..., last_bits // 32] >> (31 - last_bits % 32)) & 0xFFFF


def _hash(states, codebook):
    """Returns the float16 value of each state."""
    products = states * MULTIPLIERS[codebook]
    if codebook == "mul1":
        byte_sums = sum((products >> shift) & 0xFF for shift in (0, 8, 16, 24))
        return ((1024 + byte_sums) * 0.00676727294921875 - 10.3828125).half()
    if codebook == "3inst":
        products += 64248484
    words = ((products & 0x8FFF8FFF) ^ 0x3B603B60).int()
    halves = words.view(torch.half).unflatten(-1, (256, 2))
    return halves[..., 0] + halves[..., 1]
