"""Writes tiny random pooling models: encoders, decoders without a head, and their modules.

Their tokens are bytes, as in `tiny`. An encoder's tokenizer puts `<s>` before a text and `</s>`
after it, and gives the second text of a pair the token type 1.
"""

import json

import safetensors.torch
import tokenizers
import torch
import transformers

from support.checkpoints import tiny
from support.files import MINILM

ENCODER_SIZES = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
}
# By `model_type`. RoBERTa's padding token shifts its positions, and must not occur in an input.
ENCODERS = {
    "bert": {},
    "roberta": {"pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
    "xlm-roberta": {"pad_token_id": 1, "type_vocab_size": 1},
    "modernbert": {
        **{"num_hidden_layers": 4, "local_attention": 10, "pad_token_id": 0},
        **dict.fromkeys(("bos_token_id", "cls_token_id"), tiny.START),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), tiny.END),
    },
}
# tests/models/pooling/test_published.py checks these, among others.
PUBLISHED_ENCODERS = {
    "bert": MINILM,
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "modernbert": "ibm-granite/granite-embedding-small-english-r2",
}


def write_encoder(folder, model_type="bert", head="", **settings):
    """Saves a model, and returns it. `head` ends its class's name, such as "ForMaskedLM"."""
    oracle = _write(folder, model_type, head, ENCODER_SIZES | ENCODERS[model_type] | settings)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1",
        special_tokens=[("<s>", tiny.START), ("</s>", tiny.END)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(folder / "tokenizer_config.json", {"cls_token": "<s>", "sep_token": "</s>"})
    return oracle


def write_decoder(folder, model_type="qwen3", head="", **settings):
    """Saves a decoder, by default a bare one, and returns it."""
    return _write(folder, model_type, head, tiny.SIZES | {"head_dim": 16} | settings)


def write_modules(
    folder, mode="mean", *, dense=(), normalize=True, include_prompt=True, length=None, **settings
):
    """Adds sentence-transformers' files, and returns the Dense layers as one torch module.

    `dense` has each layer's inputs, outputs and activation class. `settings` go into
    config_sentence_transformers.json, as `prompts` do.
    """
    kinds = ["Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    paths = [f"{index}_{kind}" for index, kind in enumerate(kinds, 1)]
    listed = zip(["Transformer", *kinds], ["", *paths], strict=True)
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(listed)
    ]
    _write_json(folder / "modules.json", modules)
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    pooling = {"embedding_dimension": width, "pooling_mode": mode, "include_prompt": include_prompt}
    _write_json(folder / paths[0] / "config.json", pooling)
    _write_json(folder / "sentence_bert_config.json", {"max_seq_length": length})
    _write_json(folder / "config_sentence_transformers.json", settings)
    layers = torch.nn.Sequential()
    for path, (inputs, outputs, activation) in zip(paths[1:], dense, strict=False):
        linear = torch.nn.Linear(inputs, outputs)
        layers.extend([linear, activation()])
        name = f"{activation.__module__}.{activation.__name__}"
        config = {"in_features": inputs, "out_features": outputs, "activation_function": name}
        _write_json(folder / path / "config.json", config)
        tensors = linear.state_dict(prefix="linear.")
        safetensors.torch.save_file(tensors, folder / path / "model.safetensors")
    return layers.requires_grad_(False)


def _write(folder, model_type, head, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    model.requires_grad_(False)
    for name, tensor in model.named_parameters():
        is_gain = "norm" in name.lower() and name.endswith("weight")
        tensor.normal_(1 if is_gain else 0, 0.3 if tensor.dim() == 1 else 0.15)
    model.save_pretrained(folder)
    tiny.write_tokenizer(folder)
    return model


def _write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
