"""A model that takes the inputs of a large one and costs next to nothing to run.

It has GLM's architecture, a context of 131,072 tokens and random weights. Its pictures have as many
pixels as GLM's, in a sixteenth of the patches.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers

ROOT = Path(__file__).parent.parent
FLAGS = (
    *("--load-format", "dummy", "--kv-cache-memory-bytes", "256MiB"),
    *("--max-num-batched-tokens", "256", "--reasoning-parser", "qwen3"),
)
CONTEXT = 131_072
VOCABULARY = 1024
PATCH_SIZE = 56
MARKERS = {
    "image_token_id": "<|image|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
}
# As most reasoning models' templates do, it leaves out the reasoning of earlier turns.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def write_model(folder: Path) -> None:
    """Writes all that `stoker serve FOLDER *FLAGS` reads."""
    tokenizer = _train_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((ROOT / "tests/configs/tiny-glm5-next.json").read_text())
    config |= {field: tokenizer.token_to_id(marker) for field, marker in MARKERS.items()}
    config["vision_config"] |= {"patch_size": PATCH_SIZE, "temporal_patch_size": 1}
    text = config["text_config"]
    text |= {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "index_n_heads": 2}
    text |= {"num_hidden_layers": 2, "hc_sinkhorn_iters": 1}
    for name in ("layer_types", "mlp_layer_types", "indexer_types"):
        text[name] = text[name][:2]
    text["linear_attn_config"] |= {"kda_layers": [0], "full_attn_layers": [1]}
    files: dict[str, Any] = {
        "config": config,
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
        "preprocessor_config": {"patch_size": PATCH_SIZE, "max_image_tokens": 500},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _train_tokenizer() -> Any:
    """A byte-level BPE. With its one long token, a text cannot be refused by its length."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    plain = ["<think>", "</think>", "=" * 80]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(plain),
        special_tokens=["<s>", "</s>", *MARKERS.values()],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(ROOT / "docs/architecture.md")], trainer)
    tokenizer.add_tokens(plain)
    return tokenizer
