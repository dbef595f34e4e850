"""The bytes that a vLLM trainer sends: NCCL's id in a pickle, and packed tensors."""

import ctypes
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker.contract.errors import RequestError
from stoker.weights.updates.groups import nccl_id_in_pickle
from stoker.weights.updates.packing import broadcasts
from support.updates import packed_aligned, packed_whole


def pickled_id(data, protocol):
    """A ctypes structure pickles as its type and its bytes. An array stands for vLLM's type."""
    unpickle, (_, state) = (ctypes.c_ubyte * len(data)).from_buffer_copy(data).__reduce__()

    class Reduced:
        def __reduce__(self):
            return unpickle, (ctypes.c_byte, state)

    return pickle.dumps(Reduced(), protocol)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_the_id_is_read_from_its_pickle(protocol):
    data = b"C\x80\n" + bytes(range(125))  # It holds the marker that comes before it.
    assert nccl_id_in_pickle(pickled_id(data, protocol)) == data


def test_a_pickle_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    for data in (pickle.dumps(Touch()), b"\x80\x04C\xffshort", b""):
        with pytest.raises(RequestError, match="no NCCL id"):
            nccl_id_in_pickle(data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("packing", "pack"), [("aligned", packed_aligned), ("whole", packed_whole)]
)
@given(sizes=st.lists(st.integers(1, 100), min_size=1, max_size=6), capacity=st.integers(1, 5))
def test_segments_put_packed_tensors_together_again(packing, pack, sizes, capacity):
    tensors = dict(enumerate(torch.randint(256, (sum(sizes),), dtype=torch.uint8).split(sizes)))
    received = [[] for _ in sizes]
    layout = broadcasts(sizes, packing, 16 * capacity)
    for buffer, segments in zip(pack(tensors, 16 * capacity), layout, strict=True):
        # A full buffer is sent without the padding at its end.
        assert 0 <= len(buffer) - segments[-1].end < (16 if packing == "aligned" else 1)
        for tensor, start, end in segments:
            received[tensor] += buffer[start:end].tolist()
    assert received == [each.tolist() for each in tensors.values()]
