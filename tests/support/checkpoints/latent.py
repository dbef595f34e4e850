"""What the tiny checkpoints of the families with latent attention need beside their configs."""

import json

from safetensors.torch import load_file, save_file

LAYOUTS = ("tp=2", "tp=2 dcp=2", "tp=4 dcp=4 ep merge=ag_rs")


def publish_as_kimi(folder):
    """Gives Kimi K2.5 the names that Moonshot publishes, which are those of its remote code."""
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["text_config"]["model_type"] = "kimi_k2"
    (folder / "config.json").write_text(json.dumps(config))
    stored = load_file(folder / "model.safetensors")
    published = {
        name.removeprefix("model.").replace(".model.blocks.", ".model.layers."): tensor
        for name, tensor in stored.items()
    }
    assert "language_model.model.layers.1.mlp.experts.0.up_proj.weight" in published
    save_file(published, folder / "model.safetensors", {"format": "pt"})
