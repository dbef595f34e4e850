"""Writes results as lists of floats, as base64, or as a body of raw bytes."""

import asyncio
import json
import math
import struct
import sys
from array import array
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from starlette.responses import Response, StreamingResponse

from stoker.api.dialects.pooling.answer import Answer
from stoker.api.dialects.pooling.schema import EmbeddingRequest, EmbedDtype, Endianness
from stoker.api.web.http import Json, json_response
from stoker.api.web.lazy_json import LazyList
from stoker.contract.pooling import Pooled
from stoker.engine.pooling.results import list_of_values, values_of

# Up to this many values are written at once, in about 3 ms. A longer reply is written in slices of
# this size, on a thread.
SLICE_VALUES = 1 << 15
_VALUE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
_FP8_EXPONENT_BITS = {"fp8_e4m3": 4, "fp8_e5m2": 5}
_FP16_OVERFLOW = 65520.0  # This and anything larger rounds to infinity.


def encoded_reply(answer: Answer, body: EmbeddingRequest, *, kind: str, field: str) -> Response:
    """Returns the reply in the request's format. Rows are `{"object": kind, field: values}`."""
    if body.encoding_format in ("bytes", "bytes_only"):
        return _bytes_reply(answer, body)
    results = answer.results

    def row(index: int, values: object) -> Json:
        return {"index": index, "object": kind, field: values}

    rows: object
    if body.encoding_format == "base64":  # msgspec writes bytes as base64.
        dtype, endianness = body.embed_dtype, body.endianness
        rows = list_of(results, lambda index: row(index, pack(results[index], dtype, endianness)))
    elif len(results[0].shape) == 1:
        rows = list_of(results, lambda index: row(index, list_of_values(results[index])))
    else:
        is_short = _num_values(results) <= SLICE_VALUES
        rows = [row(index, _matrix(each, is_short=is_short)) for index, each in enumerate(results)]
    return json_response(answer.listing(rows))


def list_of(results: Sequence[Pooled], make_item: Callable[[int], object]) -> Any:
    """Returns a list for `json_response`, with the item that `make_item` gives for each index."""
    indexes = range(len(results))

    def make_slice(span: slice) -> list[object]:
        return list(map(make_item, indexes[span]))

    if _num_values(results) <= SLICE_VALUES:
        return make_slice(slice(None))
    largest = max(math.prod(result.shape) for result in results)
    return LazyList(len(results), make_slice, max(1, SLICE_VALUES // largest), is_repeated=False)


def pack(result: Pooled, dtype: EmbedDtype, endianness: Endianness) -> bytes:
    """Returns the values in this type and byte order. They round to the nearest, ties to even."""
    data = result.data
    if dtype == "float16":
        data = _to_float16(values_of(result))
    elif dtype == "bfloat16":
        words = memoryview(data).cast("I")
        data = array("H", [(word + 0x7FFF + (word >> 16 & 1)) >> 16 for word in words]).tobytes()
    elif dtype != "float32":
        return _to_fp8(values_of(result), _FP8_EXPONENT_BITS[dtype])
    if endianness in ("native", sys.byteorder):
        return data
    swapped = array("I" if dtype == "float32" else "H", data)
    swapped.byteswap()
    return swapped.tobytes()


def pack_signs(result: Pooled) -> bytes:
    """Returns a bit for each value, high bit first, which is set unless the value is negative."""
    bits = "".join(["0" if value < 0 else "1" for value in values_of(result)])
    return int(bits, 2).to_bytes(len(bits) // 8)


def _num_values(results: Sequence[Pooled]) -> int:
    return sum(math.prod(result.shape) for result in results)


def _matrix(result: Pooled, *, is_short: bool) -> Any:
    num_rows, width = result.shape
    values = values_of(result)

    def make_rows(span: slice) -> list[object]:
        return [values[row * width : (row + 1) * width].tolist() for row in range(num_rows)[span]]

    if is_short or not num_rows:
        return make_rows(slice(None))
    return LazyList(num_rows, make_rows, max(1, SLICE_VALUES // width), is_repeated=False)


def _bytes_reply(answer: Answer, body: EmbeddingRequest) -> Response:
    """The header `metadata` says where each result lies in the body, and has the usual fields."""
    dtype, endianness = body.embed_dtype, body.endianness
    rows = []
    end = 0
    for index, result in enumerate(answer.results):
        start, end = end, end + _VALUE_BYTES[dtype] * math.prod(result.shape)
        encoding = {"embed_dtype": dtype, "endianness": endianness}
        rows.append({"index": index, **encoding, "start": start, "end": end, "shape": result.shape})
    headers = {"content-length": str(end)}
    if body.encoding_format == "bytes":
        # Unlike msgspec, `json` escapes all that a header cannot hold.
        headers["metadata"] = json.dumps(answer.listing(rows), separators=(",", ":"))

    def pack_together(results: Sequence[Pooled]) -> bytes:
        return b"".join(pack(result, dtype, endianness) for result in results)

    async def parts() -> AsyncIterator[bytes]:
        largest = max(math.prod(result.shape) for result in answer.results)
        step = max(1, SLICE_VALUES // max(1, largest))
        for first in range(0, len(answer.results), step):
            yield await asyncio.to_thread(pack_together, answer.results[first : first + step])

    return StreamingResponse(parts(), headers=headers, media_type="application/octet-stream")


def _to_float16(values: Sequence[float]) -> bytes:
    packed = bytearray()
    for start in range(0, len(values), SLICE_VALUES):
        part = values[start : start + SLICE_VALUES]
        try:
            packed += struct.pack(f"={len(part)}e", *part)
        except OverflowError:
            clipped = (each * math.inf if abs(each) >= _FP16_OVERFLOW else each for each in part)
            packed += struct.pack(f"={len(part)}e", *clipped)
    return bytes(packed)


def _to_fp8(values: Sequence[float], exponent_bits: int) -> bytes:
    midpoints = _fp8_midpoints(exponent_bits)

    def encode(value: float) -> int:
        code = bisect_left(midpoints, abs(value))
        if code % 2 and code < len(midpoints) and midpoints[code] == abs(value):
            code += 1
        return code | (0x80 if math.copysign(1, value) < 0 else 0)

    return bytes(map(encode, values))


@cache
def _fp8_midpoints(exponent_bits: int) -> list[float]:
    """Returns the midpoints between the positive FP8 values, whose codes count up from 0.

    E5M2's last code here is infinity. E4M3 has none, so a larger value becomes its largest, 448.
    """
    mantissa_bits = 7 - exponent_bits
    bias = 2 ** (exponent_bits - 1) - 1
    last_code = 0x7C if exponent_bits == 5 else 0x7E
    magnitudes = []
    for code in range(last_code + 1):
        exponent, mantissa = divmod(code, 1 << mantissa_bits)
        significand = (exponent > 0) + mantissa / (1 << mantissa_bits)
        magnitudes.append(math.ldexp(significand, max(exponent, 1) - bias))
    return [(below + above) / 2 for below, above in pairwise(magnitudes)]
