"""The C++ kernels cut their work for many threads, and no bit depends on the cuts.

A recording pool has kernels cut as for any number of threads, and runs all the tasks on one.
"""

import numpy as np
import pytest

from stoker.ops.interface import Ops, Projection, StreamMixing
from stoker.ops.native import NativeOps
from support.kernels.cases import convolve, recur
from support.kernels.comparison import matrix, normal, put
from support.kernels.shared_prefixes import Member, attend_to_family

THREAD_COUNTS = [2, 7, 64]


def cut_for(threads, ops, run):
    """Returns what `run(ops)` does, and the number of tasks in each of its jobs."""
    ops._pool.start_recording(threads)
    try:
        result = run(ops)
    finally:
        launches = ops._pool.stop_recording()
    return result, [tasks for _, jobs in launches for tasks, *_ in jobs]


def assert_same_bits_on_any_threads(ops, run):
    """Returns the tasks in each job on 64 threads."""
    want, _ = cut_for(1, ops, run)
    assert np.array_equal(run(ops), want)
    for threads in THREAD_COUNTS:
        got, tasks = cut_for(threads, ops, run)
        assert np.array_equal(got, want)
    return tasks


def product(packed, x, outputs):
    def run(ops):
        out = ops.buffer((len(x), outputs))
        ops.linear(out, x, packed)
        return out

    return run


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [1, 13])
def test_a_matrix_of_few_strips_is_cut_at_single_panels(native_ops, rows, gated):
    outputs = 65 * 16 - 3
    packed = matrix(native_ops, normal(1, outputs << gated, 400), gated=gated)
    run = product(packed, normal(rows, 400), outputs)
    assert assert_same_bits_on_any_threads(native_ops, run)[-1] >= 64


def test_many_threads_convert_a_prefills_rows_once(native_ops):
    run = product(matrix(native_ops, normal(1, 70, 1500)), normal(130, 1500), 70)
    assert len(assert_same_bits_on_any_threads(native_ops, run)) == 2
    assert len(cut_for(1, native_ops, run)[1]) == 1


@pytest.mark.parametrize(("outputs", "inputs"), [(24, 16384), (3, 8201)])
def test_a_narrow_matrix_is_shared_by_inputs(native_ops, outputs, inputs):
    """Small whole numbers make the sums exact in every dtype."""
    weights, x = (3 * normal(1, outputs, inputs)).round(), (3 * normal(19, inputs)).round()
    packed, bias = matrix(native_ops, weights), normal(outputs).round()
    for rows in (1, 2, 19):
        out = put(native_ops, np.ones((rows, outputs)))
        native_ops.linear(out, x[:rows], packed, bias, scale=2, accumulate=True)
        assert np.array_equal(out, 1 + 2 * (x[:rows] @ weights[0].T + bias))

    packed, x = matrix(native_ops, normal(1, outputs, inputs)), normal(19, inputs)
    run = product(packed, x, outputs)
    assert assert_same_bits_on_any_threads(native_ops, run)[0] >= inputs // 256
    assert np.array_equal(product(packed, x[9:10], outputs)(native_ops), run(native_ops)[9:10])


@pytest.mark.parametrize("rows", [1, 30])
def test_a_pair_of_products_is_one_job_with_the_bits_of_two(native_ops, rows):
    ops, x = native_ops, normal(rows, 200)
    router, gate_up = matrix(ops, normal(1, 33, 200)), matrix(ops, normal(1, 140, 200), gated=True)
    bias = normal(140)
    want = ops.buffer((rows, 103))
    ops.linear(want[:, :33], x, router)
    ops.linear(want[:, 33:], x, gate_up, bias)

    def run(ops):
        out = ops.buffer((rows, 103))
        ops.linear_pair(
            Projection(out[:, :33], x, router), Projection(out[:, 33:], x, gate_up, bias)
        )
        return out

    assert np.array_equal(run(ops), want)
    assert len(assert_same_bits_on_any_threads(ops, run)) == 1


@pytest.mark.parametrize("rows", [1, 60])
def test_experts_have_the_same_bits_on_any_threads(native_ops, rows):
    gate_up = matrix(native_ops, normal(5, 80, 2100), gated=True)
    down = matrix(native_ops, normal(5, 2100, 40))
    x, weights = normal(rows, 2100), normal(rows, 4)
    experts = normal(rows, 7).argsort()[:, :4].astype(np.int32)  # Two are on other ranks.

    def run(ops):
        out, workspace = put(ops, x), ops.buffer((rows, 4 * 2140))
        ops.moe(out, x, experts, weights, gate_up, down, workspace, 0.5, first=1)
        return out

    assert_same_bits_on_any_threads(native_ops, run)


@pytest.mark.parametrize("lengths", [[3], [40, 2]])
def test_a_recurrence_of_few_heads_is_cut_by_value_columns(kernels, lengths):
    ops = NativeOps("float32", 2, kernels)
    tasks = assert_same_bits_on_any_threads(
        ops, lambda ops: recur(ops, 1, 2, 12, 120, True, -5.0, 40, lengths=lengths)
    )
    assert min(tasks) >= 2 * 4
    tasks = assert_same_bits_on_any_threads(
        ops, lambda ops: convolve(ops, 1100, 4, 40, lengths=lengths)
    )
    assert min(tasks) >= 9


def test_one_row_of_streams_is_cut_by_columns(kernels):
    width = 4100
    mixing = StreamMixing(normal(24), normal(3), 1e-5, 1e-6, 20)

    def run(ops):
        streams, mix = put(ops, normal(1, 4 * width)), put(ops, normal(1, 24))
        x = ops.buffer((1, width))
        ops.weigh_streams(mix, streams, mixing)
        ops.read_streams(x, streams, mix)
        ops.write_streams(streams, x, mix)
        return streams

    assert min(assert_same_bits_on_any_threads(NativeOps("float32", 2, kernels), run)[2:]) > 1


@pytest.mark.parametrize(("count", "width"), [(4, 4100), (3, 21)])
def test_entering_streams_has_the_bits_of_its_three_ops(plain_native_ops, count, width):
    ops, size = plain_native_ops, count * (count + 2)
    mixing = StreamMixing(normal(size), normal(3), 1e-5, 1e-6, 20)

    def run(enter):
        outputs = [put(ops, normal(5, each)) for each in (width, width, size)]
        enter(ops, *outputs, normal(5, count * width), mixing)
        return np.hstack(outputs)

    assert np.array_equal(run(NativeOps.enter_streams), run(Ops.enter_streams))


@pytest.mark.parametrize("kind", ["silu", "sigmoid"])
@pytest.mark.parametrize(("heads", "width"), [(64, 128), (3, 21)])
def test_a_norm_and_gate_has_the_bits_of_its_two_ops(plain_native_ops, heads, width, kind):
    def run(ops, norm_and_gate=NativeOps.norm_and_gate):
        x = put(ops, normal(2, heads * width))
        norm_and_gate(ops, x, normal(width), 1e-5, kind, put(ops, normal(*x.shape, seed=1)))
        return x

    assert np.array_equal(run(plain_native_ops), run(plain_native_ops, Ops.norm_and_gate))
    assert_same_bits_on_any_threads(plain_native_ops, run)


def test_a_large_copy_is_shared_and_stops_at_the_shorter_side(kernels):
    x = normal(3, 300_001)

    def run(ops):
        out = put(ops, np.zeros((3, 300_002)))
        ops.copy(out[:2, :-1], x)
        return out

    ops = NativeOps("float32", 2, kernels)
    assert assert_same_bits_on_any_threads(ops, run)[0] >= 64
    assert np.array_equal(run(ops), np.pad(x[:2], [(0, 1), (0, 1)]))


@pytest.mark.parametrize(("num_experts", "top_k"), [(32, 8), (33, 16), (288, 8), (512, 10)])
def test_routing_agrees_with_a_stable_sort_whatever_the_ties(kernels, num_experts, top_k):
    ops = NativeOps("float32", 1, kernels)
    logits = normal(60, num_experts)
    logits[10:] = (logits[10:] * np.geomspace(0.01, 50, 50)[:, None]).round()
    logits[0, 5:] = -np.inf
    logits[1, ::32] += 10  # The best are all in one group.
    logits[2, 1:] = np.nan
    experts, weights = ops.buffer((60, top_k), "int32"), ops.buffer((60, top_k))
    ops.route(experts, weights, logits, True)
    assert np.array_equal(experts, (-logits).argsort(kind="stable")[:, :top_k])


@pytest.mark.parametrize(
    "members",
    [
        [Member(4100)],
        [Member(5000, 4), Member(4900, 4, shared=200), Member(700, 4), Member(9, 4)],
        [Member(700, 512)],
    ],
    ids=["decode", "drafts", "prefill"],
)
def test_attention_has_a_task_for_every_thread(kernels, members):
    """Its first job writes the cache."""
    ops = NativeOps("bfloat16", 2, kernels)
    tasks = assert_same_bits_on_any_threads(ops, lambda ops: attend_to_family(ops, members))
    assert tasks[1] >= 64
