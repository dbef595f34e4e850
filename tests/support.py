"""Small checkpoints, a running server, and the outside files that some tests read."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest
import tokenizers
import torch
import transformers

from stoker.contract.errors import StartupError
from stoker.weights.hub import locate

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("STOKER_TEST_FILES", ROOT.parent / "shared"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# One token per byte, then the two special ones, then logits that no token stands behind.
START, END, VOCABULARY = 256, 257, 263
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": START,
    "eos_token_id": END,
}


def write_tokenizer(folder):
    """Token i is byte i, so that tests can spell their tokens."""
    printable = [b for b in range(256) if chr(b) in tokenizers.pre_tokenizers.ByteLevel.alphabet()]
    others = [b for b in range(256) if b not in printable]
    vocabulary = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, model_type="llama", *, dtype=torch.float32, save=None, **settings):
    """Saves a random model, norms and biases included, and returns it in fp32 as the oracle."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.normal_(1 if "norm" in name else 0, 0.3 if tensor.dim() == 1 else 0.15)
    model.to(dtype).save_pretrained(folder, **save or {})
    write_tokenizer(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def oracle_logprobs(model, tokens):
    """[position, vocabulary]: the distribution of the token after each position."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def copy_model(source, folder, **config_changes):
    folder = Path(shutil.copytree(source, folder / "model"))
    edit_json(folder / "config.json", **config_changes)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def downloaded(name):
    try:
        return locate(name, check=lambda folder: None)
    except StartupError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not part of this repository; STOKER_TEST_FILES names its folder")
    return SHARED / name


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        ready = r"Ready in .* at (http://127\.0\.0\.1:(\d+))\n"
        wait_for(lambda: re.search(ready, self.log) or process.poll() is not None)
        match = re.search(ready, self.log)
        assert match, self.log
        self.url, self.port = match[1], int(match[2])
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=120)

    @property
    def log(self):
        return self._log_path.read_text()

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def events(self, path, **body):
        reply = self.http.post(path, json=body | {"stream": True})
        assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
        *events, last = [line.removeprefix("data: ") for line in reply.text.split("\n\n") if line]
        assert last == "[DONE]"
        return [json.loads(event) for event in events]

    def metric(self, name, label=""):
        pattern = rf"^vllm:{name}\{{.*{label}.*\}} (\S+)$"
        return sum(map(float, re.findall(pattern, self.http.get("/metrics").text, re.MULTILINE)))


@contextlib.contextmanager
def serve(model, *flags, command=(sys.executable, "-m", "stoker"), **options):
    with tempfile.NamedTemporaryFile() as log:
        words = [*command, "serve", model, "--port", "0", "--served-model-name", "m", *flags]
        process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log, **options)
        try:
            server = Server(process, Path(log.name))
            with contextlib.closing(server.http):
                yield server
        finally:
            process.kill()
            process.wait()
