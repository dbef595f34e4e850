"""Serves just enough of /v1/completions for `race.py` to time OpenVINO GenAI's continuous batching.

    python benchmarks/serve_openvino.py EXPORTED_FOLDER --port 8000

Run it with a Python that has `openvino-genai`. Every reply is greedy, and has `max_tokens` tokens.
"""

import argparse
import itertools
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, NoReturn

import openvino_genai as genai


class Arrival(NamedTuple):
    body: dict[str, Any]
    reply: queue.SimpleQueue[dict[str, Any]]


class Running(NamedTuple):
    handle: Any
    num_prompt_tokens: int
    reply: queue.SimpleQueue[dict[str, Any]]


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    arrivals = queue.SimpleQueue[Arrival]()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        arrival = Arrival(body, queue.SimpleQueue())
        Server.arrivals.put(arrival)
        reply = json.dumps(arrival.reply.get()).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(reply)


def run_steps(pipeline: Any) -> NoReturn:
    """Adds the requests that have arrived before each step, and answers those that it ends."""
    tokenizer = pipeline.get_tokenizer()
    request_ids = itertools.count()
    running: list[Running] = []
    while True:
        while not running or not Server.arrivals.empty():
            body, reply = Server.arrivals.get()
            ids = tokenizer.encode(body["prompt"]).input_ids
            config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            handle = pipeline.add_request(next(request_ids), ids, config)
            running.append(Running(handle, ids.shape[1], reply))
        pipeline.step()
        for each in list(running):
            if each.handle.get_status() != genai.GenerationStatus.RUNNING:
                tokens = each.handle.read_all()[0].generated_ids
                usage = {"prompt_tokens": each.num_prompt_tokens, "completion_tokens": len(tokens)}
                each.reply.put({"choices": [{"text": tokenizer.decode(tokens)}], "usage": usage})
                running.remove(each)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="what `optimum-cli export openvino` wrote")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()

    settings = genai.SchedulerConfig()
    settings.cache_size = 1  # GiB
    settings.max_num_batched_tokens = 512
    settings.enable_prefix_caching = True
    pipeline = genai.ContinuousBatchingPipeline(args.folder, settings, "CPU")
    server = Server((args.host, args.port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    run_steps(pipeline)


if __name__ == "__main__":
    main()
