"""GGUF's container: what a sound file says, and the one line that any other gets."""

import contextlib
import os
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from stoker.contract.errors import StartupError
from stoker.weights.gguf import header
from stoker.weights.gguf.container import open_gguf, read_headers
from stoker.weights.gguf.header import Source
from stoker.weights.gguf.types import TYPES
from support.gguf.writing import random_blocks, write_gguf
from support.marks import full

TOKENS = [f"tökén {number}" * (number % 5) for number in range(5000)]
METADATA = {"block_count": 2, "flag": True, "share": 0.5, "sizes": [3, -1], "general.name": "é"}
TENSORS = {
    "a.weight": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "b.weight": random_blocks("Q4_K", (3, 256)),
    "rope_freqs.weight": np.array([1, 2.5], np.float32),
}
U32, STRING, ARRAY = 4, 8, 9


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(num_tensors=0, num_keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, num_tensors, num_keys)


def key(kind, value, name=b"k"):
    return text(name) + struct.pack("<I", kind) + value


def tensor(kind=0, shape=(32,), offset=0, name=b"t"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def test_a_file_reads_as_the_gguf_package_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_READ_BYTES", 999)  # Strings then cross the buffer's ends.
    metadata = METADATA | {"tokenizer.ggml.tokens": TOKENS, "general.alignment": 64}
    path = write_gguf(tmp_path / "m.gguf", "llama", metadata, TENSORS)
    found, expected = open_gguf(path), gguf.GGUFReader(path)
    for name, field in expected.fields.items():
        assert name.startswith("GGUF.") or found.get(name) == field.contents()
    assert "tokenizer.ggml.tokens" not in found.metadata
    assert found.length("tokenizer.ggml.tokens") == len(TOKENS)
    assert {name: (t.offset, t.size, t.dtype, t.shape) for name, t in found.tensors.items()} == {
        t.name: (t.data_offset, t.n_bytes, t.tensor_type.name, tuple(t.shape[::-1]))
        for t in expected.tensors
    }
    assert found.vectors == {"rope_freqs.weight": [1, 2.5]}
    with pytest.raises(StartupError, match=r"llama\.sizes: Expected `str`"):
        found.get("llama.sizes", str)
    with pytest.raises(StartupError, match="lacks absent"):
        found.get("absent")


def test_each_type_has_the_number_and_the_size_that_ggml_gives_it():
    for kind in gguf.GGMLQuantizationType:
        if kind.value in TYPES:
            assert TYPES[kind.value][:3] == (kind.name, *gguf.GGML_QUANT_SIZES[kind])
        else:
            assert f"type {kind.name}, which is not supported" in header.why_refused(kind.value)


BAD_FILES = {
    "is empty": b"",
    "is not a GGUF file": b"PK\3\4 and more",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "GGML's format": b"tjgg\3\0\0\0",
    "big-endian": start(version=3 << 24),
    "version 1,": start(version=1),
    "ends inside its header": start(num_keys=1) + text(b"key"),
    f"states {2**63} tensors": start(num_tensors=2**63),
    f"states {2**40} metadata keys": start(num_keys=2**40),
    "bytes for a name": start(num_keys=1) + struct.pack("<Q", 2**33),
    "more than 128 MiB": start(num_keys=1) + key(STRING, struct.pack("<Q", 2**64 - 1)),
    "items for an array": start(num_keys=1) + key(ARRAY, struct.pack("<IQ", STRING, 2**50)),
    "unknown type 13": start(num_keys=1) + key(13, b"x"),
    "unknown type 9": start(num_keys=1) + key(ARRAY, struct.pack("<IQ", ARRAY, 1)),
    "states 'k' twice": start(num_keys=2) + 2 * key(U32, bytes(4)),
    "no power of two": start(num_keys=1) + key(U32, bytes(4), b"general.alignment"),
    "'t' twice": start(2) + 2 * tensor(),
    "has 5 dimensions": start(1) + tensor(shape=(1,) * 5),
    "'t' is of type IQ2_XXS, which is not supported": start(1) + tensor(16),
    "only ik_llama.cpp reads": start(1) + tensor(139),
    "unknown type 77": start(1) + tensor(77),
    "cannot have the shape": start(1) + tensor(12, (100, 2)),
    "does not fit its place": start(2) + tensor() + tensor(offset=32, name=b"u"),
    "has 57 bytes of 192": start(1) + tensor(),
    "is truncated": start(1) + tensor(shape=(2**63,) * 4),
    "is split 1 of 3": start(num_keys=1) + key(U32, b"\3\0\0\0", b"split.count"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line_that_names_it(tmp_path, message):
    path = tmp_path / "m.gguf"
    path.write_bytes(BAD_FILES[message])
    with pytest.raises(StartupError, match=message) as caught:
        open_gguf(path)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(StartupError, match="is not a GGUF file"):
        open_gguf(tmp_path / "m.gguf")


def test_long_arrays_cost_no_memory_and_are_bounded_together(tmp_path):
    """Zeros are valid items, so a sparse file can state any number of them."""
    length = header.MOST_ITEMS // 2 + 1
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(start(num_keys=2))
        for name in (b"a", b"b"):
            file.write(key(ARRAY, struct.pack("<IQ", U32, length), name))
            file.seek(4 * length, os.SEEK_CUR)
        file.truncate(1 << 36)
    tracemalloc.start()
    try:
        with pytest.raises(StartupError, match="its arrays have more than"):
            open_gguf(tmp_path / "m.gguf")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_splits_are_found_from_any_of_them_and_must_be_whole(tmp_path):
    options = {"split_max_tensors": 2, "small_first_shard": True}
    write_gguf(tmp_path / "m.gguf", "llama", METADATA, TENSORS, **options)
    first, second, third = sorted(tmp_path.iterdir())
    found = open_gguf(third)
    assert (found.path, list(found.tensors)) == (first, list(TENSORS))
    assert found.get("llama.block_count") == 2
    assert found.vectors == {"rope_freqs.weight": [1, 2.5]}
    third.write_bytes(second.read_bytes())
    with pytest.raises(StartupError, match=f"{third} is split 2 of 3"):
        open_gguf(first)
    third.unlink()
    with pytest.raises(StartupError, match=f"{third} is missing"):
        open_gguf(first)


@pytest.mark.parametrize("rounds", [1500, full(100_000)])
def test_a_damaged_file_is_refused_or_else_has_its_tensors_inside_it(tmp_path, rounds):
    metadata = METADATA | {"tokenizer.ggml.tokens": TOKENS[:4]}
    sound = write_gguf(tmp_path / "m.gguf", "llama", metadata, TENSORS).read_bytes()
    header_bytes = open_gguf(tmp_path / "m.gguf").tensors["a.weight"].offset
    chance = random.Random(0)
    outcomes = set()
    for _ in range(rounds):
        data = bytearray(sound)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(header_bytes)
            extreme = struct.pack("<Q", chance.choice([0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]))
            new = chance.choice([chance.randbytes(1), bytes([chance.randrange(14)]), extreme])
            data[at : at + chance.choice([len(new), len(new), 0, 9])] = new
        if chance.random() < 0.1:
            del data[chance.randrange(len(data)) :]
        source = Source("m", "m", len(data), lambda at, n, data=data: bytes(data[at : at + n]))
        try:
            found = read_headers("m", lambda name, source=source: contextlib.nullcontext(source))
        except StartupError as error:
            outcomes.add("refused")
            assert len(str(error).splitlines()) == 1
            assert len(str(error)) < 400
        else:
            outcomes.add("read")
            assert all(each.offset + each.size <= len(data) for each in found.tensors.values())
    assert outcomes == {"refused", "read"}
