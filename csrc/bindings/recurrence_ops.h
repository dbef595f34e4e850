// The ops of recurrent layers.
#pragma once

#include "bindings/caches.h"
#include "bindings/define.h"
#include "kernels/mixers/gated_heads.h"
#include "kernels/mixers/recurrence.h"
#include "kernels/mixers/scan.h"

namespace STOKER_MODULE::ops {

Launch convolve(Out x, In taps, Out history, BatchArrays batch, std::optional<Floats> bias,
                bool with_silu) {
  const int length = min_rows(taps);
  require(width(taps) == width(x) && width(history) == length * width(x));
  require(!bias || int(bias->size()) == width(x));
  return {min_rows(x, batch.positions_array), [=](Pool& pool, int rows) {
            convolve(pool, rows, view(x), view(taps), length, view(history), batch,
                     bias ? bias->data() : nullptr, with_silu);
          }};
}

Launch delta_rule(Out out, In qkv, In decays, In strengths, Floats rates, Floats biases,
                  float floor, int key_dim, Out states, BatchArrays batch) {
  const int heads = width(strengths);
  const int keys = (width(qkv) - width(out)) / 2;
  require(key_dim > 0 && keys > 0 && keys % key_dim == 0 && heads % (keys / key_dim) == 0);
  require(width(out) % heads == 0 && (width(decays) == heads || width(decays) == heads * key_dim));
  require(int(rates.size()) == heads && int(biases.size()) == width(decays));
  require(width(states) == heads * key_dim * round_up(width(out) / heads, kStatePadding));
  return {min_rows(out, qkv, decays, strengths, batch.positions_array), [=](Pool& pool, int rows) {
            auto columns = [&](int first, int count) {
              return Rows<const float>{qkv.data() + first, view(qkv).stride, count};
            };
            delta_rule(pool, rows,
                       {.out = view(out),
                        .queries = columns(0, keys),
                        .keys = columns(keys, keys),
                        .values = columns(2 * keys, width(out)),
                        .decays = view(decays),
                        .strengths = view(strengths),
                        .rates = rates.data(),
                        .biases = biases.data(),
                        .floor = floor,
                        .key_dim = key_dim,
                        .states = view(states),
                        .batch = batch});
          }};
}

Launch norm_and_gate(Out x, Floats weight, float eps, Activation kind, In gate) {
  const int head_width = int(weight.size());
  require(head_width > 0 && width(x) % head_width == 0 && width(gate) == width(x));
  return {min_rows(x, gate), [=](Pool& pool, int rows) {
            norm_and_gate(pool, rows, view(x), weight.data(), head_width, eps, kind, view(gate));
          }};
}

Launch selective_scan(Out out, In xbc, In steps, Floats rates, Floats biases, Floats skips,
                      float min_step, float max_step, int state_size, Out states,
                      BatchArrays batch) {
  const int heads = width(steps);
  const int b_width = (width(xbc) - width(out)) / 2;
  require(state_size > 0 && b_width > 0 && b_width % state_size == 0);
  require(heads > 0 && heads % (b_width / state_size) == 0 && width(out) % heads == 0);
  require(int(rates.size()) == heads && int(biases.size()) == heads && int(skips.size()) == heads);
  require(width(states) ==
          heads * round_up(state_size, kSide) * round_up(width(out) / heads, kSide));
  return {min_rows(out, xbc, steps, batch.positions_array), [=](Pool& pool, int rows) {
            auto columns = [&](int first, int count) {
              return Rows<const float>{xbc.data() + first, view(xbc).stride, count};
            };
            selective_scan(pool, rows,
                           {.out = view(out),
                            .x = columns(0, width(out)),
                            .b = columns(width(out), b_width),
                            .c = columns(width(out) + b_width, b_width),
                            .steps = view(steps),
                            .rates = rates.data(),
                            .biases = biases.data(),
                            .skips = skips.data(),
                            .min_step = min_step,
                            .max_step = max_step,
                            .state_size = state_size,
                            .states = view(states),
                            .batch = batch});
          }};
}

Launch gated_mean_square(Out out, In x, In gate) {
  require(width(out) == 1 && width(gate) == width(x));
  return {min_rows(out, x, gate), [=](Pool& pool, int rows) {
            gated_mean_square(pool, rows, view(out), view(x), view(gate));
          }};
}

Launch gated_norm(Out x, In gate, Floats weight, int groups, float eps,
                  std::optional<In> mean_squares) {
  require(width(gate) == width(x) && int(weight.size()) == width(x));
  require(groups > 0 && width(x) % groups == 0 && (!mean_squares || groups == 1));
  return {min_rows(x, gate, mean_squares.value_or(gate)), [=](Pool& pool, int rows) {
            gated_norm(pool, rows, view(x), view(gate), weight.data(), groups, eps,
                       view(mean_squares));
          }};
}

// Speculation copies whole states, and the rows that go into them. `out` may have the fewer rows.
Launch copy(Out out, In x) {
  require(width(out) == width(x));
  return {min_rows(x), [=](Pool& pool, int rows) {
            const Rows<float> to = view(out);
            const Rows<const float> from = view(x);
            for_columns(pool, std::min(rows, min_rows(out)), to.width, 1,
                        [&](int row, int begin, int end) {
                          std::copy(from[row] + begin, from[row] + end, to[row] + begin);
                        });
          }};
}

void bind_recurrence_ops(nb::module_& module) {
  define(module, "copy", copy);
  define(module, "convolve", convolve);
  define(module, "delta_rule", delta_rule);
  define(module, "norm_and_gate", norm_and_gate);
  define(module, "selective_scan", selective_scan);
  define(module, "gated_mean_square", gated_mean_square);
  define(module, "gated_norm", gated_norm);
}

}  // namespace STOKER_MODULE::ops
