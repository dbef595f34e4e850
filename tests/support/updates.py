"""Makes changed weights, and plays a trainer that broadcasts them."""

import contextlib
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from stoker import SamplingParams
from support.http.server import complete

PROMPT = list(range(40, 80))  # It fills two pages, which a stale prefix cache would reuse.


def stored_tensors(folder):
    """Returns copies, since the file may be overwritten."""
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def perturbed(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (each + 0.05 * torch.randn(each.shape, generator=generator)).to(each.dtype)
        if each.is_floating_point()
        else each
        for name, each in tensors.items()
    }


def save_like(source, folder, tensors):
    """Writes a copy of the model `source` that has these tensors in the place of its own."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(stored_tensors(source) | tensors, folder / "model.safetensors")
    return folder


def bits(llm):
    """Returns a reply's tokens and log-probabilities."""
    params = SamplingParams(max_tokens=6, seed=1, logprobs=0, ignore_eos=True)
    (output,) = llm.generate([PROMPT], params, use_tqdm=False)
    reply = output.outputs[0]
    pairs = zip(reply.token_ids, reply.logprobs, strict=True)
    return [(token, scores[token].logprob) for token, scores in pairs]


def served_bits(server):
    """Returns the same as `bits`, over HTTP."""
    body = {"prompt": PROMPT, "max_tokens": 6, "seed": 1, "logprobs": 0, "ignore_eos": True}
    (reply,) = complete(server, body | {"stream": False, "cache_salt": None}).values()
    return list(zip(reply["ids"], reply["scores"], strict=True))


def update_info(tensors):
    return {
        "names": list(tensors),
        "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
    }


def as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def packed_aligned(tensors, buffer_bytes):
    """Returns vLLM's broadcasts, for a buffer that is a multiple of 16 bytes."""
    stream = torch.zeros(0, dtype=torch.uint8)
    for tensor in tensors.values():
        stream = torch.cat([stream, stream.new_zeros(-len(stream) % 16), as_bytes(tensor)])
    return stream.split(buffer_bytes)


def packed_whole(tensors, buffer_bytes):
    """Returns the broadcasts of vLLM before 0.35."""
    groups = [[]]
    for tensor in tensors.values():
        if sum(map(len, groups[-1])) > buffer_bytes:
            groups.append([])
        groups[-1].append(as_bytes(tensor))
    return [torch.cat(group) for group in groups]


class Trainer:
    """Rank 0 of a Gloo group with the server, on loopback."""

    def __init__(self, server, **init_fields):
        self.server = server
        size = 1 + server.http.get("/get_world_size").json()["world_size"]
        timeout = timedelta(seconds=60)
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        # vLLM's trainers make their store in this way.
        self._store = dist.TCPStore(
            *("127.0.0.1", port, size, True, timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,
        )
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        info |= {"world_size": size} | init_fields
        with self._posting("/init_weight_transfer_engine", init_info=info) as reply:
            self._group = dist.ProcessGroupGloo(self._store, 0, size, timeout)
        assert reply.result().status_code == 200, reply.result().text

    def send(self, info, buffers, *, then_die=False):
        """Returns the reply to /update_weights."""
        with self._posting("/update_weights", update_info=info) as reply:
            for buffer in buffers:
                self._group.broadcast(buffer, 0).wait()
            if then_die:
                del self._group, self._store
        return reply.result()

    def update(self, info, buffers, **finish_fields):
        self.server.post("/start_weight_update")
        reply = self.send(info, buffers)
        assert reply.status_code == 200, reply.text
        self.server.post("/finish_weight_update", **finish_fields)

    @contextlib.contextmanager
    def _posting(self, path, **body):
        with ThreadPoolExecutor(1) as pool:
            yield pool.submit(self.server.http.post, path, json=body)
