"""Small checkpoints, a running server, and the outside files that some tests read."""

import contextlib
import copy
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

import httpx
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from stoker import SamplingParams
from stoker.contract.errors import StartupError
from stoker.weights.hub import find_snapshot

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("STOKER_TEST_FILES", ROOT.parent / "shared"))
CONFIGS = ROOT / "tests/configs"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# One token per byte, then the two special ones, then logits that no token stands behind.
START, END, VOCABULARY = 256, 257, 263
MARKERS = {
    "image_token_id": "<|image|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_token_id": "<|video|>",
}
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


def full(*values):
    """A parameter case that only `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def write_tokenizer(folder, markers=()):
    """Token i is byte i, so that tests can spell their tokens."""
    printable = [b for b in range(256) if chr(b) in tokenizers.pre_tokenizers.ByteLevel.alphabet()]
    others = [b for b in range(256) if b not in printable]
    vocabulary = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *markers])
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


def oracle_logprobs(model, tokens, **inputs):
    """[position, vocabulary]: the distribution of the token after each position."""
    with torch.no_grad():
        return model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1)


def errors(llm, oracle, prompt, new_tokens, alternatives=5, **inputs):
    """The error of each reported log-probability: for the prompt, and for decoded tokens."""
    params = SamplingParams(
        seed=1,
        max_tokens=new_tokens,
        ignore_eos=True,
        logprobs=alternatives,
        prompt_logprobs=alternatives,
        logit_bias=dict.fromkeys(marker_ids(oracle.config), -100),
    )
    (result,) = llm.generate([prompt], params, use_tqdm=False)
    made = result.outputs[0]
    want = oracle_logprobs(oracle, result.prompt_token_ids + made.token_ids[:-1], **inputs)
    found = [
        [abs(entry.logprob - row[token].item()) for token, entry in table.items()]
        for table, row in zip(result.prompt_logprobs[1:] + made.logprobs, want, strict=True)
    ]
    return [torch.tensor([*chain(*part)]) for part in (found[:-new_tokens], found[-new_tokens:])]


def marker_ids(config):
    """Tokens that the oracle would take for part of an image."""
    ids = [getattr(config, name) for name in MARKERS if hasattr(config, name)]
    return [token for token in ids if token < config.get_text_config().vocab_size]


def prose(folder, tokens=401):
    text = shared_file("data/wikitext-2-valid.txt").read_text()[:5000].replace("<unk> ", "")
    return transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids[:tokens]


def load_oracle(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    return _builder(config).from_pretrained(folder, dtype=torch.float32)


def _builder(config):
    seeing = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if seeing else transformers.AutoModelForCausalLM


def write_hybrid(folder, settings, *, dtype=torch.float32, **changes):
    """`write_model` for a whole config, or the name of one in `configs`."""
    torch.manual_seed(0)
    if isinstance(settings, str):
        settings = json.loads((CONFIGS / f"{settings}.json").read_text())
    settings = copy.deepcopy(settings)
    special = {"vocab_size": VOCABULARY, "bos_token_id": START, "eos_token_id": END}
    settings.get("text_config", settings).update(special | changes)
    markers = {name: marker for name, marker in MARKERS.items() if name in settings}
    settings |= {name: END + 1 + place for place, name in enumerate(markers)}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(folder)
    model = _builder(config).from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(0.2 * torch.randn(tensor.shape))
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder, markers.values())
    return load_oracle(folder)


def edit_tensors(folder, changes):
    """None removes a tensor."""
    stored = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in stored.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def copy_model(source, folder, **config_changes):
    folder = Path(shutil.copytree(source, folder / "model"))
    edit_json(folder / "config.json", **config_changes)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def downloaded(name):
    try:
        snapshot = find_snapshot(name, for_weights=True)
        snapshot.fetch(snapshot.shards())
        return snapshot.folder
    except StartupError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not part of this repository; STOKER_TEST_FILES names its folder")
    return SHARED / name


def certify(folder):
    """A key, and a self-signed certificate for 127.0.0.1."""
    if not shutil.which("openssl"):
        pytest.skip("openssl is needed to make a certificate")
    key, certificate = folder / "key.pem", folder / "cert.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return key, certificate


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def children(pid):
    """Those of its main thread come first."""
    threads = sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda path: path.name != str(pid))
    return [int(child) for each in threads for child in (each / "children").read_text().split()]


def workers(pid):
    """Its children, without the one that vets grammars."""
    return [
        n for n in children(pid) if b"stoker.worker\0" in Path(f"/proc/{n}/cmdline").read_bytes()
    ]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def begin(server, path="/v1/completions", **body):
    """Sends a request and reads nothing."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        ready = r"Ready in .* at (https?://127\.0\.0\.1:(\d+))\n"
        wait_for(lambda: re.search(ready, self.log) or process.poll() is not None, 180)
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
        *events, last = re.findall(r"^data: (.*)\n\n", reply.text, re.MULTILINE)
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
