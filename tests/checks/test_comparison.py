"""The comparison behind `stoker doctor` and a first start: what it covers, and what it notices."""

import json

import numpy as np
import pytest

from stoker.checks.cases.calls import COMPUTING_OPS, Tracer
from stoker.checks.cases.case import cases_of
from stoker.checks.cases.selection import at_sizes, for_a_first_start
from stoker.checks.compare import Comparer
from stoker.checks.reference import ReferenceRunner
from stoker.checks.runner import Runner
from stoker.checks.startup import CONTEXT_TOKENS
from stoker.checks.triton import TritonExamination, VariantFinder
from stoker.contract.settings import Settings
from stoker.models.registry import read_config
from stoker.ops.interface import AttentionOptions, Batch, Glu, StreamMixing
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Part
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.devices.gpu import GPUTarget
from stoker.ops.triton.dry_run import DryRunDevice
from stoker.ops.triton.kernel import Hardware
from stoker.worker.doctor.run import declare_without_weights
from stoker.worker.model.checkpoint import dummy_checkpoint
from stoker.worker.startup.declaration import declare
from stoker.worker.startup.dry_run import DRAWS, dry_run, trace
from support.files import CONFIGS, ROOT
from support.kernels.triton_backend import triton_ops
from support.marks import full

SIZES = {"max_model_len": 400, "max_num_seqs": 4, "max_num_batched_tokens": 40}
SHARED_CONTEXT = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
MODELS = [
    ("tiny-glm5-next", SHARED_CONTEXT | {"enable_expert_parallel": True}),
    ("tiny-glm5-next", {"kv_cache_dtype": "fp8_ds_mla", "language_model_only": True}),
    ("tiny-deepseek-v3", {"kv_cache_dtype": "fp8"}),
    ("tiny-deepseek-v32", SHARED_CONTEXT),
    ("tiny-qwen4-exp", {"kv_cache_dtype": "fp8", "language_model_only": True}),
    ("tiny-qwen3-next", {"kv_cache_dtype": "fp8", "quantization": "int4"}),
]
# Of these, only the ops that no earlier model calls are taken.
MODELS_WITH_MORE_OPS = [
    ("tiny-gemma4-e", {"hf_overrides": {"vocab_size": 263}}),
    ("tiny-granite-4", {"tensor_parallel_size": 2}),
    ("tiny-lfm2-moe", {}),
]


def calls_of_other_models(ops):
    """Records what none of `MODELS` calls: `add`, and a gated matrix with GELU and a limit."""
    tracer = Tracer(ops)
    residual, hidden = tracer.buffer((40, 70)), tracer.buffer((40, 70))
    part = Part(Layout.plain(ops.dtype), outputs=70, rows=[])
    gate_up = tracer.matrix(MatrixShape(70, 70, gated=True), [[part]])

    def forward(rows):
        tracer.linear(hidden[:rows], residual[:rows], gate_up, glu=Glu("gelu_tanh", 1.5))
        tracer.add(residual[:rows], hidden[:rows])

    tracer.capture(forward, 40)
    return list(tracer.calls)


def calls_that_are_fused_or_rare(ops):
    """Records the ops that `enter_streams` stands for, and `copy`."""
    tracer = Tracer(ops)
    streams, mix, kept = tracer.buffer((37, 280)), tracer.buffer((37, 24)), tracer.buffer((37, 280))
    mixing = StreamMixing(tracer.buffer((24,)), tracer.buffer((3,)), 1e-5, 1e-6, 20)
    tracer.weigh_streams(mix, streams, mixing)
    tracer.read_streams(kept[:, :70], streams, mix)
    tracer.clear(mix)
    tracer.copy(kept, streams)
    return list(tracer.calls)


def calls_of_processed_logprobs(ops):
    tracer = Tracer(ops)
    out, logits = tracer.buffer((len(DRAWS), 263)), tracer.buffer((len(DRAWS), 263))
    tracer.process_logits(out, logits, DRAWS, tracer.buffer((len(DRAWS),), "int32"))
    return list(tracer.calls)


def calls_with_attention_options(ops, may_round=False):
    """Records attention with every option and narrower values, and the ops that go with it."""
    tracer = Tracer(ops)
    qkv, out, sinks = tracer.buffer((40, 180)), tracer.buffer((40, 40)), tracer.buffer((4,))
    positions, ahead, starts = (tracer.buffer((size,), "int32") for size in (40, 40, 5))
    table = tracer.buffer((4, 25), "int32")
    cache = tracer.kv_cache(None, heads=2, head_dim=24, value_dim=10, may_round=may_round)

    def forward(rows):
        batch = Batch(positions[:rows], positions[:rows], starts, table, starts)
        queries, keys, values = qkv[:rows, :96], qkv[:rows, 96:144], qkv[:rows, 144:164]
        options = AttentionOptions(21, ahead[:rows], sinks, soft_cap=1.5, rank=1, num_ranks=2)
        tracer.write_cache(cache, keys, values, batch.slot_mapping)
        tracer.scale_by_position(queries, batch.positions, 0.1, 8192)
        tracer.attention(out[:rows], queries, cache, batch, 0.2, options=options)
        tracer.soft_cap(out[:rows], 20.0)

    tracer.capture(forward, 40)
    return list(tracer.calls)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "lost",
    [None, {"window": 22}, {"look_ahead": None}, {"sinks": None}, {"soft_cap": None}],
    ids=str,
)
def test_attentions_options_pass_and_a_lost_one_is_noticed(monkeypatch, dtype, lost):
    ops = NativeOps(dtype, 1)
    attention = ops.attention
    monkeypatch.setattr(
        ops, "attention", lambda *given: attention(*given[:-1], given[-1]._replace(**lost or {}))
    )
    calls = at_sizes(calls_with_attention_options(ops), {37})
    cases = [case for call in calls for case in cases_of(call, 30)]
    faulty = {case.call.op for case in cases if comparer(ops).compare(case).fault}
    assert faulty == ({"attention"} if lost else set())


@pytest.mark.parametrize("is_swapped", [False, True])
def test_an_integer_cache_passes_and_one_in_another_format_is_noticed(
    monkeypatch, kernels, is_swapped
):
    ops = NativeOps("bfloat16", 1, kernels)
    kv_cache = ops.kv_cache
    monkeypatch.setattr(ops, "kv_cache", lambda *given: kv_cache(*given[:-1], not is_swapped))
    calls = at_sizes(calls_with_attention_options(ops, may_round=True), {37})
    cases = [case for call in calls for case in cases_of(call, 30)]
    faulty = {case.call.op for case in cases if comparer(ops).compare(case).fault}
    is_wrong = is_swapped and ops.caches_integers(fp8=False, may_round=True)
    assert faulty == ({"attention", "write_cache"} if is_wrong else set())


def calls_of_an_encoder(ops):
    """Records attention in a window, and the pooling after it."""
    tracer = Tracer(ops)
    qkv, out, pooled = tracer.buffer((40, 144)), tracer.buffer((40, 48)), tracer.buffer((40, 48))
    starts, spans = tracer.buffer((5,), "int32"), tracer.buffer((40, 2), "int32")

    def forward(rows):
        queries, keys, values = np.split(qkv[:rows], 3, axis=1)
        tracer.encoder_attention(out[:rows], queries, keys, values, starts, 24, 0.2, window=6)
        tracer.mean_rows(pooled[:rows], out, spans[:rows])

    tracer.capture(forward, 40)
    return list(tracer.calls)


@pytest.mark.parametrize("window", [6, 7, None])
def test_an_encoders_ops_pass_and_a_wrong_window_is_noticed(monkeypatch, window):
    ops = NativeOps("bfloat16", 1)
    attention = ops.encoder_attention
    monkeypatch.setattr(ops, "encoder_attention", lambda *given: attention(*given[:-1], window))
    calls = at_sizes(calls_of_an_encoder(ops), {1, 37})
    cases = [case for call in calls for case in cases_of(call, 0)]
    faulty = {case.call.op for case in cases if comparer(ops).compare(case).fault}
    assert faulty == (set() if window == 6 else {"encoder_attention"})


def calls_of_model(ops, name, changes):
    settings = Settings(model=CONFIGS / f"{name}.json", dtype=ops.dtype, **SIZES | changes)
    traced = trace(ops, declare_without_weights(settings, settings.ranks - 1))
    traced += trace(ops, declare_without_weights(settings, 0))
    return at_sizes(traced, {37})


def ragged_cases(ops):
    calls = at_sizes(calls_of_other_models(ops), {37})
    calls += at_sizes(calls_with_attention_options(ops), {37})
    calls += at_sizes(calls_of_an_encoder(ops), {37})
    calls += calls_of_processed_logprobs(ops) + calls_that_are_fused_or_rare(ops)
    for name, changes in MODELS:
        calls += calls_of_model(ops, name, changes)
    for name, changes in MODELS_WITH_MORE_OPS:
        known = {call.op for call in calls}
        calls += [call for call in calls_of_model(ops, name, changes) if call.op not in known]
    return [case for call in calls for case in cases_of(call, 300)]


@pytest.fixture(scope="module")
def cases():
    return ragged_cases(NativeOps("float32", 1))


def comparer(ops):
    return Comparer(Runner(ops), ReferenceRunner(ops.dtype, 1), replays=1)


@pytest.mark.full
def test_every_build_passes_in_every_type(native_ops):
    compare, cases = comparer(native_ops).compare, ragged_cases(native_ops)
    assert not {str(case): fault for case in cases if (fault := compare(case).fault)}


@pytest.mark.parametrize("op", ["linear_pair", "norm_and_gate"])
def test_the_cpus_fused_ops_pass(cases, op):
    compare = comparer(NativeOps("float32", 1)).compare
    assert {compare(case).fault for case in cases if case.call.op == op} == {None}


def test_processed_logits_pass_with_their_infinities():
    ops = NativeOps("float32", 1)
    (call,) = calls_of_processed_logprobs(ops)
    assert [comparer(ops).compare(case).fault for case in cases_of(call, 0)] == [None]


def test_every_op_is_found_out_if_it_does_nothing(monkeypatch, cases):
    """Inputs that left an op with no work would pass any kernel."""
    ops = NativeOps("float32", 1)
    assert {case.call.op for case in cases} == COMPUTING_OPS - {"rotate_and_cache"}
    monkeypatch.setattr(ops, "_issue", lambda launch: None)
    monkeypatch.setattr(ops, "reweigh", lambda *arguments: None)
    monkeypatch.setattr(ops, "sample", lambda logits, draws: np.zeros(len(draws), np.int32))
    monkeypatch.setattr(ops, "process_logits", lambda *arguments: None)
    score = ops.score
    monkeypatch.setattr(ops, "score", lambda logits, *rest: score(0 * logits, *rest))
    compare = comparer(ops).compare
    assert not [str(case) for case in cases if not compare(case).fault]


@pytest.mark.gpu
def test_the_triton_kernels_pass_on_add_and_gelu():
    ops = triton_ops("float16")
    calls = at_sizes(calls_of_other_models(ops), {1, 37})
    assert {call.op for call in calls} == {"add", "linear"}
    compare = comparer(ops).compare
    assert not [str(case) for call in calls for case in cases_of(call, 0) if compare(case).fault]


@pytest.mark.parametrize("wrong_glu", [Glu("silu", 1.5), Glu("gelu_tanh")], ids=str)
def test_a_wrong_activation_or_limit_is_noticed(monkeypatch, wrong_glu):
    ops = NativeOps("float32", 1)
    (call,) = [call for call in at_sizes(calls_of_other_models(ops), {37}) if call.op == "linear"]
    (case,) = cases_of(call, 0)
    assert comparer(ops).compare(case).fault is None

    def linear(*arguments):
        NativeOps.linear(ops, *arguments[:-2], glu=wrong_glu)

    monkeypatch.setattr(ops, "linear", linear)
    assert "differs from its reference" in comparer(ops).compare(case).fault


@pytest.mark.parametrize("ignores_adapters", [False, True])
def test_the_cases_of_a_model_with_lora_exercise_its_adapters(monkeypatch, ignores_adapters):
    ops = NativeOps("float32", 1)
    calls = calls_of_model(ops, "tiny-deepseek-v3", {"enable_lora": True, "max_loras": 4})
    cases = [case for call in calls for case in cases_of(call, 0) if "LoRA" in case.description]
    assert {case.call.op for case in cases} == {"embed", "linear", "linear_pair", "moe"}
    if ignores_adapters:
        monkeypatch.setattr(ops, "_native_adapters", lambda adapters: None)
        monkeypatch.setattr(ops, "embed", lambda *given: NativeOps.embed(ops, *given[:-1]))
    compare = comparer(ops).compare
    assert {bool(compare(case).fault) for case in cases} == {ignores_adapters}


def spoil_one_value(out, runs):
    out[-1, -1] += 0.05


def write_past_the_end(out, runs):
    np.lib.stride_tricks.as_strided(out, (len(out) + 1, 1), out.strides)[-1] = 0


def give_nan(out, runs):
    out[0, 0] = np.nan


def vary_the_last_bit(out, runs):
    out.view(np.int32)[0, 0] ^= runs % 2


@pytest.mark.parametrize(
    "spoil, fault",
    [
        (spoil_one_value, "differs from its reference"),
        (write_past_the_end, "differs from its reference"),
        (give_nan, "differs from its reference"),
        (vary_the_last_bit, "other bits"),
    ],
)
def test_a_small_fault_is_noticed(monkeypatch, cases, spoil, fault):
    ops, runs = NativeOps("float32", 1), []
    case = next(case for case in cases if case.call.op == "linear")
    assert comparer(ops).compare(case).fault is None

    def linear(out, *rest):
        NativeOps.linear(ops, out, *rest)
        runs.append(spoil(out, len(runs)))

    monkeypatch.setattr(ops, "linear", linear)
    assert fault in comparer(ops).compare(case).fault


def test_a_first_start_notices_wrong_scores_in_an_indexer_of_the_real_budget(monkeypatch, tmp_path):
    config = json.loads((CONFIGS / "tiny-glm5-next.json").read_text())
    config["text_config"] |= {"index_topk": 2048, "max_position_embeddings": 32_768}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sizes = SIZES | {"max_model_len": 32_768, "language_model_only": True}
    ops = NativeOps("float32", 1)
    calls = trace(ops, declare_without_weights(Settings(model=str(tmp_path), **sizes), 0))
    (call,) = [call for call in at_sizes(calls, {37}) if call.op == "select_tokens"]
    (case,) = cases_of(call, CONTEXT_TOKENS)
    assert comparer(ops).compare(case).fault is None

    def select_tokens(out, queries, weights, *rest):
        NativeOps.select_tokens(ops, out, queries, -weights, *rest)

    monkeypatch.setattr(ops, "select_tokens", select_tokens)
    assert "differs from its reference" in comparer(ops).compare(case).fault


@pytest.mark.parametrize("max_num_seqs", [1, 4])
def test_a_first_start_tries_both_decodes_and_prompts(max_num_seqs):
    sizes = SIZES | {"max_num_seqs": max_num_seqs}
    settings = Settings(model=CONFIGS / "tiny-qwen3-next.json", **sizes)
    ops = TritonOps("float32", 1, DryRunDevice(Hardware(GPUTarget("cuda", 90, 32), 132, 227 << 10)))
    calls = trace(ops, declare_without_weights(settings, 0))
    chosen = for_a_first_start(calls, VariantFinder(ops).variants_of)
    for op in ("attention", "delta_rule"):
        cases = [case for call in chosen if call.op == op for case in cases_of(call, 0)]
        lengths = [tokens for case in cases for tokens in case.mix]
        assert min(lengths) == 1 and max(lengths) >= 16, op


class EveryGraph(DryRunDevice):
    """Launches each bucket's step, as capturing on a card does."""

    def graphs(self, runs):
        for run in runs:
            run()
        return runs


@pytest.mark.parametrize(
    "name, card, layers",
    [("dense-8b", "sm_90", 1)]
    + [
        full(name, card, None)
        for name in ("glm-5.3-flash", "qwen3-next-80b", "dense-8b")
        for card in ("sm_90", "sm_120", "gfx1201")
    ],
)
def test_every_variant_that_a_real_model_launches_is_compared(monkeypatch, name, card, layers):
    """The model's side comes from a server's own capture, and the other from placing each case."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from deployments import deployment
    from variants import CARDS

    settings = deployment(name)
    config = read_config(folder := ROOT / "benchmarks/configs" / name, settings.max_model_len)
    config.num_hidden_layers = layers or config.num_hidden_layers
    checkpoint = dummy_checkpoint(config, folder)
    for rank in range(settings.ranks):
        declaration = declare(settings, checkpoint, rank)
        ops = TritonOps("bfloat16", 1, device := EveryGraph(CARDS[card]))
        dry_run(ops, declaration)
        launched = set(device.variants)
        assert len(launched) > 20

        calls = trace(ops, declaration)
        doctor = TritonExamination(ops, calls, settings, threads=1)
        first_start = for_a_first_start(calls, doctor.variants_of)
        for compared in ([case.call for case in doctor.cases], first_start):
            assert launched == {each for call in compared for each in doctor.variants_of(call)}
