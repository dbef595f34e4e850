"""Writes tiny random checkpoints whose tokens are bytes. Each has a transformers oracle."""

import copy
import json

import tokenizers
import torch
import transformers

from support.files import CONFIGS

# One token per byte, then the two special ones, then logits that no token stands behind.
START, END, VOCABULARY = 256, 257, 263
MARKERS = {
    "image_token_id": "<|image|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_token_id": "<|video|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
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
    "pad_token_id": None,
}
QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 8}
MULTIPLIERS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
GRANITE_MOE = MULTIPLIERS | {"num_local_experts": 5, "num_experts_per_tok": 3}

# The factors are tokens, layers, keys and values, heads, the padded width, and bf16's bytes.
TINY_PAGE_BYTES = 16 * 2 * 2 * 2 * 16 * 2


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


def qwen3_5(model_type, *, nested):
    text = json.loads((CONFIGS / "tiny-qwen3-next.json").read_text())
    text["model_type"] = f"{model_type}_text"
    del text["architectures"], text["rope_theta"], text["partial_rotary_factor"]
    text["rope_parameters"] = {
        **{"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
        **{"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
    }
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8}
    tower |= {"out_hidden_size": 32, "num_position_embeddings": 4}
    return (
        {"model_type": model_type, "text_config": text, "vision_config": tower} if nested else text
    )
