"""Replies that are written in pieces: server-sent events and long JSON lists."""

import asyncio
import json
import threading

from stoker.api.web import lazy_json as lazy
from stoker.api.web.event_stream import event_stream


def test_events_after_a_keep_alive_reach_a_client_that_strips_each_read(monkeypatch):
    async def batches():
        for batch in ([], [], [{"a": 1}], [{"a": 2}]):
            yield batch

    async def writes():
        return [each async for each in event_stream(batches()).body_iterator]

    monkeypatch.setattr("stoker.api.web.event_stream.KEEP_ALIVE_SECONDS", 0)
    *earlier, last = asyncio.run(writes())
    assert b"".join(map(bytes.strip, earlier)).split(b"\n\n")[1:] == [b'data: {"a":1}']
    assert last == b'data: {"a":2}\n\n'


def test_a_long_list_is_made_a_slice_at_a_time_off_the_event_loop():
    def make(span):
        calls.append((span.stop - span.start, threading.current_thread()))
        return [[n, "é"] for n in range(span.start, span.stop)]

    async def write():
        return [data async for data in lazy.stream_parts(parts)]

    calls = []
    table = lazy.long_list(10_000, make, values_per_item=2, is_repeated=True)
    parts = lazy.encode_parts({"a": table, "b": ["\0", table]})
    assert not calls
    whole = [[n, "é"] for n in range(10_000)]
    assert json.loads(b"".join(asyncio.run(write()))) == {"a": whole, "b": ["\0", whole]}
    sizes, threads = zip(*calls, strict=True)
    assert sum(sizes) == 10_000 and max(sizes) == lazy.SLICE_VALUES // 2
    assert threading.current_thread() not in threads
