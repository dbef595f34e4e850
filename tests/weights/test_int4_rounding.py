"""What `--quantization int4` gives each matrix, and how it finds the inputs that matter."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from stoker.manifest.records import MatrixSpec
from stoker.weights import formats
from stoker.weights.store import WeightStore
from stoker.worker.model.rank_model import declare_model
from support.checkpoints.editing import edit_tensors
from support.checkpoints.tiny import write_hybrid, write_model
from support.marks import full
from support.worker.declaring import read_checkpoint
from support.worker.in_process import prompt_logprobs, start_worker
from support.worker.ranks import parallel_settings, ranks_in_threads

WIDE = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
MOE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}


def first_parts(folder, round_to="int4"):
    """Returns the parts of each matrix's first expert, by the matrix's name."""
    config, source, *_ = read_checkpoint(folder)
    store = WeightStore(source, "bfloat16", round_to)
    matrices = declare_model(config, store).manifest.local(MatrixSpec)
    return {matrix.name: list(next(store.parts(matrix))) for matrix in matrices}


def named(parts, ending):
    return [each for name, each in parts.items() if ending in name]


def kinds(parts, ending):
    return [[part.layout.kind for part in each] for each in named(parts, ending)]


def importance(parts, ending):
    """Returns what all the rows of the one such matrix are given."""
    (own,) = named(parts, ending)
    first, *others = (rows.importance for part in own for rows in part.rows)
    assert all(np.array_equal(first, other) for other in others)
    return first


def scale_columns(folder, factors):
    """`factors` is {the end of a tensor's name: (its rows, {column: factor})}."""
    tensors = load_file(folder / "model.safetensors")
    for ending, (rows, by_column) in factors.items():
        (name,) = (name for name in tensors if name.endswith(ending))
        for column, factor in by_column.items():
            tensors[name][rows, column] *= factor
    edit_tensors(folder, tensors)


@pytest.mark.parametrize("family, sizes", [("llama", {}), ("qwen3_moe", MOE)])
def test_spare_bits_go_to_the_head_the_values_and_the_outer_down_projections(
    tmp_path, family, sizes
):
    write_model(tmp_path, family, num_hidden_layers=8, **sizes)
    parts = first_parts(tmp_path)
    assert kinds(parts, "embed_tokens") == [["int4"]] and kinds(parts, "lm_head") == [["int6"]]
    assert kinds(parts, "q_proj") == [["int4", "int6"]] * 8
    assert kinds(parts, "down_proj") == [["int5"], *[["int4"]] * 6, ["int5"]]
    assert kinds(parts, "o_proj") == kinds(parts, "up_proj") == [["int4"]] * 8
    for round_to, kind, table in (("int8", "int8", "int8"), ("fp8", "float8", "bfloat16")):
        parts = first_parts(tmp_path, round_to)
        assert kinds(parts, "down_proj") == kinds(parts, "q_proj") == [[kind]] * 8
        assert kinds(parts, "embed_tokens") == kinds(parts, "lm_head") == [[table]]


def test_a_table_that_is_the_head_too_keeps_6_bits(tmp_path):
    write_model(tmp_path, tie_word_embeddings=True)
    assert kinds(first_parts(tmp_path), "embed_tokens") == [["int6"]]


def test_an_unusual_column_of_one_module_matters_to_all_that_read_its_input(tmp_path, monkeypatch):
    write_model(tmp_path, **WIDE)
    every = slice(None)
    factors = {"v_proj.weight": (every, {5: 0.1, 6: 0}), "down_proj.weight": (every, {9: 10})}
    scale_columns(tmp_path, factors)
    parts = first_parts(tmp_path)
    for ending, columns in (("q_proj", [5, 6]), ("down_proj", [9]), ("up_proj", [])):
        found = importance(parts, ending)
        assert np.flatnonzero(found > 10).tolist() == columns and found.min() >= 1
        assert found[columns] == pytest.approx([256] * len(columns))
        assert np.median(found) < 2

    whole = importance(first_parts(tmp_path), "up_proj")
    monkeypatch.setattr(formats, "MAPPED_BYTES", 16 * 128 * 4)
    np.testing.assert_array_equal(importance(first_parts(tmp_path), "up_proj"), whole)


def test_the_values_of_a_fused_module_are_looked_at_apart(tmp_path):
    write_model(tmp_path, "phi3", pad_token_id=0, **WIDE)
    scale_columns(tmp_path, {"qkv_proj.weight": (slice(-128, None), {5: 0.1})})
    assert np.flatnonzero(importance(first_parts(tmp_path), "qkv_proj") > 50).tolist() == [5]


def test_a_few_rows_are_too_few_to_judge_by(tiny):
    assert importance(first_parts(tiny), "layers.0.mlp.down_proj") is None


@pytest.mark.parametrize("family", ["llama", "gpt-oss", full("qwen3_moe"), full("granitemoe")])
def test_several_ranks_round_as_one_does(tmp_path, family):
    """gpt-oss stores its experts transposed, and Granite stacks them."""
    if family == "gpt-oss":
        sizes = WIDE | {"intermediate_size": 256, "num_hidden_layers": 2}
        write_hybrid(tmp_path, "tiny-gpt-oss", **sizes)
    else:
        sizes = {"llama": {}, "qwen3_moe": MOE, "granitemoe": {"num_local_experts": 3}}[family]
        write_model(tmp_path, family, dtype=torch.bfloat16, **WIDE | sizes)
    settings = {"dtype": "float32", "quantization": "int4"}
    want = prompt_logprobs(start_worker(tmp_path, **settings))
    with ranks_in_threads(tmp_path, **settings | parallel_settings("tp=2")) as ranks:
        assert prompt_logprobs(ranks[0]) == pytest.approx(want, abs=2e-4)


@pytest.mark.full
def test_the_torch_backend_rounds_as_native_does(tmp_path):
    write_model(tmp_path, **WIDE)
    settings = {"dtype": "float32", "quantization": "int4"}
    want = prompt_logprobs(start_worker(tmp_path, backend="torch", **settings))
    assert prompt_logprobs(start_worker(tmp_path, **settings)) == pytest.approx(want, abs=2e-4)
