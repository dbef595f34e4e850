"""Servers of tiny pooling models, each with transformers' answer as its `oracle`."""

import contextlib

import torch

from support.checkpoints.encoders import write_encoder, write_modules
from support.checkpoints.tiny import END, START, TEMPLATE
from support.faults.injection import serve_faulty
from support.http.server import serve

CONTEXT = 64
WIDTH = 48
PROMPTS = {"query": "q: ", "document": "doc: "}


def tokens_of(text):
    return [START, *text.encode(), END]


def hidden_states(model, tokens):
    return model(torch.tensor([tokens])).last_hidden_state[0]


def mean_vector(model, tokens, dimensions=None):
    mean = hidden_states(model, tokens).mean(0)[:dimensions]
    return (mean / mean.norm()).tolist()


def pair_logit(model, query, document):
    first, second = tokens_of(query), [*document.encode(), END]
    types = torch.tensor([[0] * len(first) + [1] * len(second)])
    return model(torch.tensor([first + second]), token_type_ids=types).logits[0, 0]


def refusal(server, path, **body):
    """Returns the message of the 400 that the request gets."""
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@contextlib.contextmanager
def serve_embedder(folder, *flags):
    """A BERT that takes the normalised mean. Its `faults` gives orders to its worker."""
    model, orders = folder / "model", folder / "orders"
    orders.mkdir()
    oracle = write_encoder(model, matryoshka_dimensions=[12, 16, WIDTH])
    write_modules(model, length=CONTEXT, prompts=PROMPTS)
    flags = ("--dtype", "float32", "--chat-template", TEMPLATE, *flags)
    with serve_faulty(model, orders, *flags) as server:
        server.oracle, server.folder = oracle, model
        yield server


@contextlib.contextmanager
def serve_reranker(folder):
    oracle = write_encoder(folder, head="ForSequenceClassification", num_labels=1)
    with serve(folder, "--dtype", "float32", "--max-model-len", CONTEXT) as server:
        server.oracle, server.folder = oracle, folder
        yield server
