"""The backends under test. `ops` has every dtype, and `plain_ops` only float32."""

import pytest

from stoker.ops.native import NativeOps
from support.kernels.comparison import BUILDS, DTYPES, NUM_THREADS, build_kernels
from support.kernels.triton_backend import triton_ops

BACKENDS = [*BUILDS, pytest.param("triton", marks=pytest.mark.gpu)]
# Triton's interpreter is slow, so `make test` gives it only these of the conformance cases.
QUICK_ON_TRITON = {
    "test_rms_norm[triton-36-12]",
    "test_layer_norm[triton-12]",
    "test_rope[triton-24-6]",
    "test_activate[triton-37-silu]",
    "test_add[triton-3-13]",
    "test_rescale[triton-False-3-13]",
    "test_clamp[triton-finite-3-13]",
    "test_one_gated_matrix_takes_any_activation[float32-triton-13-70-gelu_tanh]",
    "test_soft_cap[triton-37]",
    "test_scale_by_position[triton]",
    "test_every_option_on_a_short_sequence[triton]",
    "test_gated_streams[triton-3-21]",
    "test_match_streams[triton-3-21]",
    "test_an_adapted_product[float32-triton-gated]",
    "test_adapted_embeddings[float32-triton]",
    "test_an_embedding_returns_each_weight[triton-Q3_K]",
    "test_an_embedding_returns_each_weight[triton-Q5_K]",
    "test_an_embedding_returns_each_weight[triton-NVFP4]",
    "test_scales_of_one_byte_keep_their_whole_range[triton-e8m0]",
    "test_experts[float32-triton-IQ4_XS]",
    "test_fused_modules_in_different_layouts[float32-triton]",
    "test_clear[triton]",
    "test_rounding_matches_the_twin[triton-21-65-float32-False-int5]",
    "test_gather[triton]",
    "test_embedding_returns_every_weight_exactly[float32-triton-shape0-bfloat16]",
    "test_route[triton-True-True-5-2]",
    "test_routing_within_groups[triton-15-6-5-2]",
    "test_experts_with_biases[float32-triton-5-12-7-gpt-oss]",
    "test_reweigh[triton]",
    "test_score[triton-263-20]",
    "test_an_fp8_cache_rounds_as_torch_does_and_saturates[triton]",
    "test_streams[triton-3-21-2]",
    "test_interleaved_rope[triton-10-6]",
    "test_a_draft_of_a_few_rows_shares_out_its_context[triton]",
    "test_gated_norm[triton-3-21]",
    "test_encoder_attention_on_short_sequences[triton]",
    "test_mean_rows[triton-21]",
    "test_a_product_ends_in_gelu[float32-triton-3-7-48-plain_gelu]",
}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marks
def pytest_collection_modifyitems(items):
    for item in items:
        is_conformance = item.path.parent.name == "conformance"
        if is_conformance and item.get_closest_marker("gpu") and item.name not in QUICK_ON_TRITON:
            item.add_marker(pytest.mark.full)


def make_ops(backend, dtype):
    if backend == "triton":
        return triton_ops(dtype)
    return NativeOps(dtype, NUM_THREADS, build_kernels(backend))


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each build of the C++ kernels, and then "triton"."""
    return request.param


@pytest.fixture(params=DTYPES)
def ops(request, backend):
    return make_ops(backend, request.param)


@pytest.fixture
def plain_ops(backend):
    return make_ops(backend, "float32")
