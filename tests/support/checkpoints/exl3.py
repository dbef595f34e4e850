"""Makes random EXL3 matrices, and decodes them by the format's definition, without Stoker's code.

A trellis is int16 [inputs / 16, outputs / 16, 16 * bits]. Each tile of 16 x 16 weights is a ring of
bits, and a weight is a hash of the 16 bits that end at its place in the ring.
"""

import torch

MULTIPLIERS = {"3inst": 89226354, "mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}  # by codebook
MUL1_STEP = 0.00676727294921875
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


def rounded_product(x, stored):
    """Returns `x` times a stored matrix, with the roundings of the kernels that use integers."""
    suh, svh = stored["suh"].float(), stored["svh"].double()
    codebook = next((name for name in MULTIPLIERS if name in stored), "3inst")
    x = torch.nn.functional.pad(torch.as_tensor(x), (0, len(suh) - x.shape[1]))
    steps = _rotate(x * suh).unflatten(1, (-1, 8, 16))
    sizes = sum(step.abs() for step in steps.unbind(2))
    peaks = sizes.amax(-1).clamp(min=1e-30)[..., None, None]
    integers = (steps * (torch.tensor(2040.0) / peaks)).bfloat16().round()
    inputs = (integers.double() * peaks / 2040).flatten(1)
    tiles = decode_tiles(stored["trellis"], codebook, _coarse_hash).transpose(1, 2)
    return _rotate(inputs @ tiles.reshape(len(suh), -1).double()) * svh


def _rotate(x):
    """It adds in the kernels' order, so that no value is later rounded the other way."""
    rotated = x * BLOCK**-0.5
    for apart in (1, 2, 4, 8, 16, 32, 64):
        a, b = rotated.reshape(-1, 2, apart).unbind(1)
        rotated = torch.stack([a + b, a - b], 1)
    return rotated.reshape(x.shape)


def decode_tiles(trellis, codebook, hash_states=None):
    """Returns [..., 16 inputs, 16 outputs] for a trellis of [..., 16 * bits]."""
    values = (hash_states or _hash)(_states(trellis), codebook)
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


def _byte_sums(states):
    products = states * MULTIPLIERS["mul1"]
    return sum((products >> shift) & 0xFF for shift in (0, 8, 16, 24))


def _halves(states, codebook):
    products = states * MULTIPLIERS[codebook] + (64248484 if codebook == "3inst" else 0)
    words = ((products & 0x8FFF8FFF) ^ 0x3B603B60).int()
    return words.view(torch.half).unflatten(-1, (256, 2))


def _coarse_hash(states, codebook):
    """Each half keeps 8 bits, and a factor makes up for what that loses on average."""
    if codebook == "mul1":
        return (_byte_sums(states) - 510.25) * MUL1_STEP
    halves = (_halves(states, codebook).view(torch.int16) & -8).view(torch.half)
    return halves.float().sum(-1) * 1.0022026


def _hash(states, codebook):
    """Returns the float16 value of each state."""
    if codebook == "mul1":
        return ((1024 + _byte_sums(states)) * MUL1_STEP - 10.3828125).half()
    halves = _halves(states, codebook)
    return halves[..., 0] + halves[..., 1]
