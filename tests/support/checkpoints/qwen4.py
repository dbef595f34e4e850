"""Changes a tiny Qwen4-Exp checkpoint: adds its MTP layer, or stores its n-gram tables in FP8."""

import copy

import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayerHC
from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

from support.checkpoints.editing import edit_tensors

MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
}


def add_mtp(folder, oracle):
    """Returns `predict(tokens, guesses)`: the logits of the draft's next token, by transformers."""
    body = oracle.model.language_model
    config = copy.deepcopy(body.config)
    config.layer_types, config.ple_layer_ids = ["indexed_attention"], []
    classes = (
        modeling.Qwen4ExpTextDecoderLayer,
        modeling.Qwen4ExpTextRMSNorm,
        modeling.Qwen4ExpTextGatedResidual,
    )
    layer = MtpLayerHC(config, *classes, layer_idx=0).eval().requires_grad_(False)
    added = {}
    for name, tensor in layer.named_parameters():
        part, _, rest = name.partition(".")
        added[f"mtp.{MTP_NAMES.get(part, part)}.{rest}"] = tensor.normal_(0, 0.15).data
    edit_tensors(folder, added)

    def run_to_streams(network, *arguments):
        """Returns the network's result, and the streams from before they were merged for it."""
        seen = []
        mixer = network.hyper_connection_mixer
        with mixer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return network(*arguments), seen[0]

    @torch.no_grad()
    def predict(tokens, guesses):
        _, streams = run_to_streams(body, torch.tensor([tokens[:-1]]))
        while True:
            length = streams.shape[1]
            embedded = body.embed_tokens(torch.tensor([(tokens + guesses)[1 : length + 1]]))
            angles = body.rotary_emb(embedded, torch.arange(length).expand(3, 1, -1))
            mask = modeling.create_compression_mask(
                config=config, inputs_embeds=embedded, attention_mask=None, cache=None
            )
            merged, own = run_to_streams(layer, embedded, streams, angles, mask, None, None)
            if length == len(tokens) + len(guesses) - 1:
                return oracle.lm_head(merged[0, -1])
            streams = torch.cat([streams, own[:, -1:]], dim=1)

    return predict


def table_shards(folder):
    stored = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in stored.items() if ".ngram_embedding.shard_" in name}


def store_tables_as(folder, oracle, dtype):
    """Rounds the oracle's tables alike. An FP8 table gets one scale, as the published one has."""
    is_fp8 = dtype == torch.float8_e4m3fn
    scale = torch.tensor([0.0023 if is_fp8 else 1.0], dtype=torch.bfloat16)
    changes = {name: (shard / scale).to(dtype) for name, shard in table_shards(folder).items()}
    for name, module in oracle.named_modules():
        if name.endswith(".ngram_embedding"):
            module.weight.data = (module.weight.data / scale).to(dtype).float() * scale
            changes |= {f"{name}.weight_scale": scale} if is_fp8 else {}
    edit_tensors(folder, changes)
