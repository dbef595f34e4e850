"""Writes a model that accepts the inputs of a large one, but costs almost nothing to run.

It has GLM's architecture, a context of 131,072 tokens and random weights. Its images have as many
pixels as GLM's, but a sixteenth as many patches.
"""

import json
from pathlib import Path
from typing import Any

import tokenizers

ROOT = Path(__file__).parent.parent
FLAGS = (
    "--load-format=dummy",
    "--kv-cache-memory-bytes=256MiB",
    "--max-num-batched-tokens=256",
    "--reasoning-parser=qwen3",
)
MAX_MODEL_LEN = 131_072
VOCAB_SIZE = 1024
PATCH_SIZE = 56
IMAGE_TOKENS = {
    "image_token_id": "<|image|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
}
# Like most reasoning models' templates, this leaves out the reasoning of earlier turns.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def write_model(folder: Path) -> None:
    """Writes the files that `stoker serve FOLDER` needs when it is given `FLAGS`."""
    tokenizer = _train_tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((ROOT / "tests/configs/tiny-glm5-next.json").read_text())
    config |= {field: tokenizer.token_to_id(token) for field, token in IMAGE_TOKENS.items()}
    config["vision_config"] |= {"patch_size": PATCH_SIZE, "temporal_patch_size": 1}
    text_config = config["text_config"]
    text_config |= {
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": MAX_MODEL_LEN,
        "index_n_heads": 2,
        "num_hidden_layers": 2,
        "hc_sinkhorn_iters": 1,
    }
    for name in ("layer_types", "mlp_layer_types", "indexer_types"):
        text_config[name] = text_config[name][:2]
    text_config["linear_attn_config"] |= {"kda_layers": [0], "full_attn_layers": [1]}
    files: dict[str, Any] = {
        "config": config,
        "tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE},
        "preprocessor_config": {"patch_size": PATCH_SIZE, "max_image_tokens": 500},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def _train_tokenizer() -> Any:
    """Returns a byte-level BPE tokenizer.

    It has one token of 80 characters, so that the front cannot rule a text out by its length
    alone, and has to tokenise it.
    """
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    added_tokens = ["<think>", "</think>", "=" * 80]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - len(added_tokens),
        special_tokens=["<s>", "</s>", *IMAGE_TOKENS.values()],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(ROOT / "docs/architecture.md")], trainer)
    tokenizer.add_tokens(added_tokens)
    return tokenizer
