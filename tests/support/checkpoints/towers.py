"""Tiny checkpoints with Qwen's or Pixtral's tower, and prompts with images for them."""

import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from stoker.contract.budget import Budget
from stoker.contract.messages import ImageTile, Request, Submit
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.text.loading import open_text
from support.checkpoints import tiny
from support.checkpoints.editing import edit_tensors
from support.files import CONFIGS

PIXTRAL_TOKENS = ["<|image|>", "[IMG_BREAK]", "[IMG_END]"]
STATISTICS = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.3, 0.5, 0.9]}


def transpose_experts(folder):
    """Qwen3-VL-MoE is published with its stacked experts as [experts, inputs, outputs]."""
    hidden_size = json.loads((folder / "config.json").read_text())["text_config"]["hidden_size"]
    inputs_axis = {"gate_up_proj": 2, "down_proj": 1}  # where `hidden_size` is, before the change
    changes = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        axis = inputs_axis.get(name.partition(".experts.")[2])
        if axis and tensor.shape[axis] == hidden_size:
            changes[name] = tensor.mT.contiguous()
    edit_tensors(folder, changes)


def add_pixtral_tokens(folder):
    tiny.write_tokenizer(folder, PIXTRAL_TOKENS)


def qwen3_5_with_images(model_type):
    settings = tiny.qwen3_5(model_type, nested=True)
    settings["vision_config"] |= {"depth": 2, "patch_size": 4, "initializer_range": 0.2}
    markers = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    return settings | dict.fromkeys(markers, 0)


def with_ministral3():
    """Returns Mistral 3 as Ministral 3 is published: with that decoder, tied, and a SiLU tower."""
    settings = json.loads((CONFIGS / "tiny-mistral3.json").read_text())
    rope = {"rope_type": "yarn", "rope_theta": 700.0, "factor": 32.0, "llama_4_scaling_beta": 0.3}
    rope |= {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 1.0}
    settings["text_config"] |= {"model_type": "ministral3", "rope_parameters": rope}
    settings["vision_config"]["hidden_act"] = "silu"
    return settings | {"tie_word_embeddings": True, "multimodal_projector_bias": False}


def write_processor(folder, most_tokens=400):
    """Saves settings for the checkpoint's tower, and returns transformers' processor with them."""
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    if tower["model_type"] == "pixtral":
        add_pixtral_tokens(folder)
        processor = transformers.PixtralImageProcessorPil(
            patch_size=tower["patch_size"], size={"longest_edge": 77}, **STATISTICS
        )
    else:
        token_area = (tower["patch_size"] * tower["spatial_merge_size"]) ** 2
        processor = transformers.Qwen2VLImageProcessorPil(
            patch_size=tower["patch_size"],
            merge_size=tower["spatial_merge_size"],
            temporal_patch_size=tower["temporal_patch_size"],
            size={"shortest_edge": 4 * token_area, "longest_edge": most_tokens * token_area},
            **STATISTICS,
        )
    processor.save_pretrained(folder)
    return processor


def oracle_inputs(processor, config, tokens, images):
    """Returns what transformers' model takes beside these tokens."""
    if config.model_type == "mistral3":
        token_side = config.vision_config.patch_size * config.spatial_merge_size
        return processor(images, patch_size=token_side, return_tensors="pt")
    is_image = torch.tensor([tokens]) == config.image_token_id
    return {**processor(images, return_tensors="pt"), "mm_token_type_ids": is_image.int()}


class ImagePrompt(NamedTuple):
    tokens: list[int]
    tiles: list[ImageTile]

    def submit(self, worker, request_id, params, output=(), priority=0):
        tokens = [*self.tokens, *output]
        request = Request(request_id, tokens, len(self.tokens), params, 1, [], priority=priority)
        request.image_tiles = self.tiles
        worker.handle(Submit(request))


def prepare(folder, text, *images):
    """Does the front's part. Each `@` in the text stands for an image."""
    tokenizer, processor, _ = open_text(ModelFiles.of(folder), Settings(model=""))
    text = text.replace("@", processor.tiling.marker)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    tokens, placed = processor.place(tokens, processor.open(images))
    return ImagePrompt(tokens, processor.image_tiles(tokens, placed, Budget.beside_cache(1 << 30)))


def run_to_the_end(worker):
    """Returns each request's tokens and scores by its id, and the reports."""
    replies, reports = {}, []
    while not worker.is_idle:
        assert len(reports) < 20_000, "the worker makes no progress"
        reports.append(worker.run(worker.schedule()))
        for output in reports[-1].outputs:
            tokens, scores = replies.setdefault(output.id, ([], []))
            tokens += output.tokens
            scores += [*output.prompt_scores, *output.scores]
    return replies, reports
