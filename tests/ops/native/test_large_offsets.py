"""The C++ kernels address pages, states and weights that lie beyond 4 GiB."""

import numpy as np

from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.interface import kv_bytes_per_token
from support.kernels.cases import attend_sparsely, convolve, recur, scan, select, sparse_mapping
from support.kernels.comparison import normal, stored_bytes
from support.kernels.sequences import PagedSequences


class FarPages(PagedSequences):
    """Every page lies beyond 2**32 bytes, and beyond 2**32 elements."""

    def pages(self, ops, page_bytes):
        self.table += 2**34 // page_bytes
        return sparse_mapping(self.table.max() + 1, page_bytes)


def test_pages_beyond_4_gib(native_ops):
    def attend(traffic):
        pages = traffic.pages(native_ops, PAGE_TOKENS * kv_bytes_per_token(2, 24, native_ops.dtype))
        cache, x = native_ops.kv_cache(pages, 2, 24), traffic.inputs(48)

        def step(out, batch, index):
            native_ops.write_cache(cache, x[index], x[index], batch.slot_mapping)
            native_ops.attention(out, x[index], cache, batch, 0.2)

        return traffic.run(native_ops, 50, 48, step)

    def cases(kind):
        selected = select(native_ops, 5, 1024, 4, 8, [90], chunk=37, kind=kind)
        return attend(kind([90])), attend_sparsely(native_ops, 3, 40, 131, kind=kind), selected

    assert all(map(np.array_equal, cases(PagedSequences), cases(FarPages)))


class FarStates(PagedSequences):
    """Each state lies 2**34 bytes after the one before."""

    def states(self, ops, floats):
        return sparse_mapping(len(self.lengths), 2**34).view(np.float32)[:, :floats]


def test_states_beyond_4_gib(plain_native_ops):
    def cases(kind):
        convolved = convolve(plain_native_ops, 40, 4, chunk=9, kind=kind)
        recurred = recur(plain_native_ops, 2, 4, 12, 24, True, -5.0, chunk=9, kind=kind)
        return convolved, recurred, scan(plain_native_ops, 2, 4, 12, 24, chunk=9, kind=kind)

    assert all(map(np.array_equal, cases(PagedSequences), cases(FarStates)))


def test_experts_and_rows_beyond_4_gib(plain_native_ops, kernels):
    dtype, pool, whole = kernels.Dtype.float32, plain_native_ops._pool, kernels.Role.whole
    weights = [normal(3, 48, 40), normal(3, 40, 24)]

    def run(spacing):
        memory, packed = iter(sparse_mapping(6, spacing)), []
        for gated, values in zip((True, False), weights, strict=True):
            outputs, inputs = values.shape[1] // (1 + gated), values.shape[2]
            packed.append(kernels.Weights(outputs, inputs, 3, gated))
            for expert, rows in enumerate(values):
                matrix = kernels.Matrix(dtype, outputs, inputs, gated)
                matrix.place(next(memory))
                for top in range(0, len(rows), outputs):
                    matrix.fill(
                        pool, top, stored_bytes(rows[top:][:outputs], "float32"), dtype, None, None
                    )
                packed[-1].add(expert, matrix, 0, whole)
        out, workspace = np.zeros((2, 40), np.float32), plain_native_ops.buffer((2, 128))
        routing = np.array([[2, 0], [1, 2]], np.int32), normal(2, 2)
        plain_native_ops.moe(out, normal(2, 40), *routing, *packed, workspace, 1.0)
        return out

    assert run(2**16).any() and np.array_equal(run(2**32), run(2**16))

    rows, line = 2**20 + 5, normal(1, 4096)
    table, matrix = (
        kernels.Weights(rows, 4096, 1, False),
        kernels.Matrix(dtype, rows, 4096, False),
    )
    matrix.place(sparse_mapping(1, matrix.bytes)[0])
    matrix.fill(pool, rows - 1, stored_bytes(line, "float32"), dtype, None, None)
    table.add(0, matrix, 0, whole)
    plain_native_ops.embed(out := np.zeros_like(line), np.array([rows - 1], np.int32), table, 1.0)
    assert np.array_equal(out, line)
