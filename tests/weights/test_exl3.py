"""EXL3 at every width and with every codebook, against the tests' own decoder."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints.exl3 import MULTIPLIERS, decode_tiles
from support.checkpoints.quantised import FORMATS, exl3, quantise_folder
from support.checkpoints.tiny import write_model
from support.files import outside_file
from support.worker.in_process import reply_scores

WIDTHS = range(1, 9)
PROMPT = list(b"Seventeen tokens.")


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("codebook", MULTIPLIERS)
def test_a_checkpoint_matches_its_decoded_twin(tmp_path, bits, codebook):
    folder = tmp_path / "packed"
    write_model(folder, num_hidden_layers=1)
    form = FORMATS["exl3"]._replace(pack=partial(exl3, bits=bits, codebook=codebook))
    twin = quantise_folder(folder, form, lambda name: "layers" in name)
    got, want = (reply_scores(each, [[PROMPT]], dtype="float32") for each in (folder, twin))
    assert len(want) == 6
    assert [s.logprob for s in got] == pytest.approx([s.logprob for s in want], abs=2e-5)


@pytest.mark.parametrize("codebook", MULTIPLIERS)
def test_the_decoder_gives_the_bits_of_an_independent_implementation(codebook):
    vectors = load_file(outside_file("reference/configs/exl3-vectors.safetensors"))
    for bits in WIDTHS:
        got = decode_tiles(vectors[f"tile.k{bits}.trellis"].flatten(), codebook)
        assert torch.equal(got, vectors[f"tile.k{bits}.{codebook}"].float()), bits
