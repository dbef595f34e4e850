"""Writes checkpoints that have an MTP layer, and computes that layer with transformers."""

import json
import shutil

import torch
from safetensors.torch import load_file

from support.checkpoints.editing import edit_tensors
from support.checkpoints.tiny import write_hybrid
from support.files import CONFIGS


def write_with_mtp(folder, name, **changes):
    """Returns `predict(tokens, guesses)`: the logits of the draft's next token, by transformers.

    transformers has no MTP, so the layer is the only one of a second model.
    """
    trunk = write_hybrid(folder, name, **changes)
    glm = "glm" in str(name)
    settings = json.loads((CONFIGS / f"{name}.json").read_text()) if isinstance(name, str) else name
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    if glm:
        one |= {"layer_types": ["deepseek_sparse_attention"], "mlp_layer_types": ["sparse"]}
        one |= {"indexer_types": ["full"], "first_k_dense_replace": 0}
    donor = write_hybrid(folder / "donor", settings, **changes | one)
    trunk_body, body = (getattr(m.model, "language_model", m.model) for m in (trunk, donor))
    width = body.config.hidden_size
    join, gains = torch.randn(width, 2 * width) / 8, 0.3 * torch.randn(2, width)

    root = "model.language_model." if "text_config" in settings else "model."
    layer = f"{root}layers.{trunk_body.config.num_hidden_layers}." if glm else "mtp.layers.0."
    stored = load_file(folder / "donor/model.safetensors")
    added = {
        layer + key.removeprefix(f"{root}layers.0."): tensor
        for key, tensor in stored.items()
        if key.startswith(f"{root}layers.0.") and ".hc_" not in key
    }
    if glm:
        names = [layer + each for each in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
        body.layers[0].attn_hc.forward = body.layers[0].ffn_hc.forward = _plain_residual
    else:
        names = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    tensors = [join, *(gains + glm), stored[f"{root}norm.weight"]]  # Qwen's count from one
    edit_tensors(folder, added | {f"{n}.weight": t for n, t in zip(names, tensors, strict=True)})
    shutil.rmtree(folder / "donor")

    def norm(x, gain):
        return x * (x.square().mean(-1, keepdim=True) + body.config.rms_norm_eps).rsqrt() * gain

    @torch.no_grad()
    def predict(tokens, guesses):
        hidden = trunk_body(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        embedded = trunk_body.embed_tokens(torch.tensor(tokens[1:] + guesses))
        embedded[0] *= not glm
        while True:
            pair = norm(embedded[: len(hidden)], 1 + gains[0]), norm(hidden, 1 + gains[1])
            x = torch.cat(pair, -1) @ join.T
            last = body(inputs_embeds=x[None]).last_hidden_state[0, -1:]
            if len(hidden) == len(embedded):
                return trunk.lm_head(last[0])
            hidden = torch.cat([hidden, last])

    return predict


def write_nemotron_h_with_mtp(folder):
    """Does as `write_with_mtp` does, for an MTP layer that is two of Nemotron-H's layers."""
    trunk = write_hybrid(folder, "tiny-nemotron-h", num_nextn_predict_layers=1)
    body = write_hybrid(folder / "donor", "tiny-nemotron-h", hybrid_override_pattern="*E").model
    width, eps = body.config.hidden_size, body.config.layer_norm_epsilon
    join, gains = torch.randn(width, 2 * width) / 8, 1 + 0.3 * torch.randn(2, width)
    stored = load_file(folder / "donor/model.safetensors")
    added = {
        "mtp." + key.removeprefix("backbone."): tensor
        for key, tensor in stored.items()
        if key.startswith("backbone.layers.")
    }
    added["mtp.layers.0.eh_proj.weight"] = join
    added["mtp.layers.0.enorm.weight"], added["mtp.layers.0.hnorm.weight"] = gains
    added["mtp.layers.1.final_layernorm.weight"] = stored["backbone.norm_f.weight"]
    edit_tensors(folder, added)
    shutil.rmtree(folder / "donor")

    def norm(x, gain):
        return torch.nn.functional.rms_norm(x, [width], gain, eps)

    @torch.no_grad()
    def predict(tokens, guesses):
        hidden = trunk.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        embedded = trunk.model.embeddings(torch.tensor(tokens[1:] + guesses))
        while True:
            pair = norm(embedded[: len(hidden)], gains[0]), norm(hidden, gains[1])
            x = torch.cat(pair, -1) @ join.T
            last = body(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
            if len(hidden) == len(embedded):
                return trunk.lm_head(last[0])
            hidden = torch.cat([hidden, last])

    return predict


def _plain_residual(streams):
    """In a hyper-connection's place: every stream stays a copy of one ordinary residual."""
    count = streams.shape[-2]
    mixing = torch.eye(count).expand(*streams.shape[:-1], count)
    return torch.ones(streams.shape[:-1]), mixing, streams[..., 0, :]
