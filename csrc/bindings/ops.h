// One function for each op. It checks the shapes and returns a `Launch`, whose closure keeps the
// arrays alive. stoker/ops/interface.py says what the ops compute.
#pragma once

#include "bindings/adapters.h"
#include "bindings/storage.h"
#include "kernels/exchange.h"
#include "kernels/gated_streams.h"
#include "kernels/matmul/embed.h"
#include "kernels/matmul/moe.h"
#include "kernels/mixers/attention.h"
#include "kernels/mixers/averaged_keys.h"
#include "kernels/mixers/indexer.h"
#include "kernels/mixers/latent_attention.h"
#include "kernels/mixers/recurrence.h"
#include "kernels/mixers/scan.h"
#include "kernels/mixers/visibility.h"
#include "kernels/sampling.h"
#include "kernels/streams.h"
#include "tape.h"

namespace STOKER_MODULE::ops {

using Packed = std::shared_ptr<const PackedWeights>;

Launch embed(Out out, Ids tokens, Packed table, float scale, int first) {
  require(width(out) == table->inputs && table->experts.at(0).size() == 1);
  require(
      table->experts[0][0].matrix.dtype != Dtype::kTrellis && !table->experts[0][0].matrix.order,
      "a rotated or reordered matrix cannot be an embedding table");
  return {min_rows(out, tokens), [=](Pool& pool, int rows) {
            embed(pool, rows, view(out), tokens.data(), table->experts[0][0].matrix, scale, first);
          }};
}

void check_glu(const Glu& glu, const Weights& weights) {
  require(!weights.gated || glu.is_gated(), "this activation takes no gate");
}

Launch linear(Out out, In x, Packed weights, std::optional<Floats> bias, float scale,
              bool accumulate, Glu glu, MaybeAdapters adapters) {
  check_adapters(adapters, *weights, min_rows(out, x));
  check_glu(glu, *weights);
  const int heads = int(weights->experts.size());
  require(width(out) == heads * weights->outputs && width(x) == heads * weights->inputs);
  require(!bias || int(bias->size()) == weights->outputs << weights->gated);
  require(!accumulate || weights->experts[0][0].role == Role::kWhole,
          "a matrix with separate gate and up parts cannot accumulate");
  return {min_rows(out, x), [=](Pool& pool, int rows) {
            linear(pool, *weights,
                   {.out = view(out),
                    .x = view(x),
                    .rows = rows,
                    .bias = bias ? bias->data() : nullptr,
                    .scale = scale,
                    .accumulate = accumulate,
                    .glu = glu},
                   view(adapters));
          }};
}

Launch route(Table<int32_t> experts, Out weights, In logits, bool renormalise,
             std::optional<Floats> bias, std::optional<Floats> scales, int num_groups,
             int top_groups, float eps, float soft_cap) {
  require(width(experts) == width(weights) && width(experts) <= width(logits));
  require(!bias || int(bias->size()) == width(logits));
  require(!scales || int(scales->size()) == width(logits));
  if (top_groups < num_groups) {
    require(top_groups > 0 && width(logits) % num_groups == 0 && width(logits) >= 2 * num_groups &&
                width(experts) <= width(logits) / num_groups * top_groups,
            "the groups do not suit the experts");
  }
  return {min_rows(experts, weights, logits), [=](Pool& pool, int rows) {
            const Route args = {.experts = view(experts),
                                .weights = view(weights),
                                .logits = view(logits),
                                .renormalise = renormalise,
                                .scales = scales ? scales->data() : nullptr,
                                .bias = bias ? bias->data() : nullptr,
                                .num_groups = num_groups,
                                .top_groups = top_groups,
                                .eps = eps,
                                .soft_cap = soft_cap};
            if (bias) {
              route_sigmoid(pool, rows, args);
            } else {
              route_softmax(pool, rows, args);
            }
          }};
}

Launch moe(Out out, In x, Table<const int32_t> experts, In weights, Packed gate_up,
           std::optional<Floats> gate_up_bias, Glu glu, Packed down,
           std::optional<Floats> down_bias, DenseTable<float> workspace, float scale, int first,
           MaybeAdapters gate_up_adapters, MaybeAdapters down_adapters) {
  check_adapters(gate_up_adapters, *gate_up, min_rows(out, x));
  check_adapters(down_adapters, *down, min_rows(out, x));
  check_glu(glu, *gate_up);
  const size_t count = down->experts.size();
  require(!gate_up_bias || gate_up_bias->size() == count * (gate_up->outputs << gate_up->gated));
  require(!down_bias || down_bias->size() == count * down->outputs);
  require(width(x) == gate_up->inputs && gate_up->outputs == down->inputs &&
          down->outputs == width(out));
  require(gate_up->experts.size() == down->experts.size() && width(weights) == width(experts));
  require(width(workspace) >= width(experts) * (down->inputs + down->outputs));
  return {min_rows(out, x, experts, weights, workspace), [=](Pool& pool, int rows) {
            moe(pool, rows,
                {.out = view(out),
                 .x = view(x),
                 .experts = view(experts),
                 .weights = view(weights),
                 .gate_up = *gate_up,
                 .down = *down,
                 .scale = scale,
                 .workspace = workspace.data(),
                 .first = first,
                 .glu = glu,
                 .gate_up_bias = gate_up_bias ? gate_up_bias->data() : nullptr,
                 .down_bias = down_bias ? down_bias->data() : nullptr,
                 .gate_up_adapters = view(gate_up_adapters),
                 .down_adapters = view(down_adapters)});
          }};
}

Launch rms_norm(Out out, In x, Floats weight, float eps) {
  require(width(out) == width(x) && weight.size() && width(x) % weight.size() == 0);
  return {min_rows(out, x), [=](Pool& pool, int rows) {
            rms_norm(pool, rows, view(out), view(x), weight.data(), int(weight.size()), eps);
          }};
}

Launch layer_norm(Out out, In x, Floats weight, Floats bias, float eps) {
  require(width(out) == width(x) && width(x) == int(weight.size()) && bias.size() == weight.size());
  return {min_rows(out, x), [=](Pool& pool, int rows) {
            layer_norm(pool, rows, view(out), view(x), weight.data(), bias.data(), eps);
          }};
}

Launch activate(Out x, Activation kind, std::optional<In> gate) {
  require(!gate || (width(*gate) && width(x) % width(*gate) == 0));
  return {gate ? min_rows(x, *gate) : min_rows(x),
          [=](Pool& pool, int rows) { activate(pool, rows, view(x), kind, view(gate)); }};
}

Launch soft_cap(Out x, float cap) {
  require(cap > 0, "a soft cap must be positive");
  return {min_rows(x), [=](Pool& pool, int rows) { soft_cap(pool, rows, view(x), cap); }};
}

Launch scale_by_position(Out x, Ids positions, float beta, int period) {
  require(period > 0, "a period must be positive");
  return {min_rows(x, positions), [=](Pool& pool, int rows) {
            scale_by_position(pool, rows, view(x), positions.data(), beta, period);
          }};
}

Launch add(Out x, In y) {
  require(width(x) == width(y));
  return {min_rows(x, y), [=](Pool& pool, int rows) { add(pool, rows, view(x), view(y)); }};
}

Launch rescale(Out x, Floats scales, std::optional<Floats> centres) {
  const int count = int(scales.size());
  require((count == 1 || count == width(x)) && (!centres || int(centres->size()) == count));
  return {min_rows(x), [=](Pool& pool, int rows) {
            rescale(pool, rows, view(x), scales.data(), centres ? centres->data() : nullptr, count);
          }};
}

Launch clamp(Out out, In x, Floats bounds) {
  require(width(out) == width(x) && bounds.size() == 2);
  return {min_rows(out, x),
          [=](Pool& pool, int rows) { clamp(pool, rows, view(out), view(x), bounds.data()); }};
}

Launch multiply(Out x, In y) {
  require(width(x) == width(y));
  return {min_rows(x, y), [=](Pool& pool, int rows) { multiply(pool, rows, view(x), view(y)); }};
}

Launch clear(Out x) {
  return {min_rows(x), [=](Pool& pool, int rows) { clear(pool, rows, view(x)); }};
}

Launch gather(Out out, In x, Ids sources) {
  require(width(out) == width(x));
  return {min_rows(out, sources),
          [=](Pool& pool, int rows) { gather(pool, rows, view(out), view(x), sources.data()); }};
}

Launch rope_angles(Out out, Ids positions, Floats frequencies, float scale) {
  require(width(out) == 2 * int(frequencies.size()));
  return {min_rows(out, positions), [=](Pool& pool, int rows) {
            rope_angles(pool, rows, view(out), positions.data(), frequencies.data(), scale);
          }};
}

Launch rope(Out x, In angles, int head_dim, bool interleaved) {
  require(head_dim > 0 && width(angles) <= head_dim && width(x) % head_dim == 0);
  return {min_rows(x, angles), [=](Pool& pool, int rows) {
            if (interleaved) {
              interleaved_rope(pool, rows, view(x), view(angles), head_dim);
            } else {
              rope(pool, rows, view(x), view(angles), head_dim);
            }
          }};
}

Launch write_cache(PagedCache cache, In keys, In values, Ids slots) {
  require(width(keys) == cache.heads * cache.head_dim);
  require(width(values) == cache.heads * cache.value_dim);
  return {min_rows(keys, values, slots), [=](Pool& pool, int rows) {
            write_cache(pool, rows, cache, view(keys), view(values), slots.data());
          }};
}

Launch attention(Out out, In queries, PagedCache cache, BatchArrays batch, float scale,
                 std::optional<Out> log_sums, int window, std::optional<Ids> look_ahead,
                 std::optional<Floats> sinks, float soft_cap, int rank, int ranks) {
  const int heads = width(queries) / cache.head_dim;
  require(width(queries) % (cache.heads * cache.head_dim) == 0);
  require(width(out) == heads * cache.value_dim);
  require((!log_sums || width(*log_sums) == heads) && (!sinks || int(sinks->size()) == heads));
  require(window >= 0 && soft_cap >= 0 && rank >= 0 && rank < ranks, "an option is out of range");
  const Ids row_input = look_ahead.value_or(batch.positions_array);
  return {min_rows(out, queries, batch.positions_array, log_sums.value_or(out), row_input),
          [=](Pool& pool, int rows) {
            const int32_t* ahead = look_ahead ? look_ahead->data() : nullptr;
            const Visibility visibility{window, ahead, rank, ranks};
            std::optional<VisibleTokens> tokens;
            if (!visibility.is_causal()) {
              tokens.emplace(visibility, batch, rows);
            }
            attention(pool, rows,
                      {.out = view(out),
                       .queries = view(queries),
                       .cache = cache,
                       .batch = batch,
                       .lasts = tokens ? tokens->lasts.data() : batch.positions,
                       .scale = scale,
                       .log_sums = view(log_sums),
                       .firsts = tokens ? tokens->firsts.data() : nullptr,
                       .sinks = sinks ? sinks->data() : nullptr,
                       .soft_cap = soft_cap});
          }};
}

Launch write_rows(PagedRows cache, In x, Ids slots) {
  require(width(x) == cache.width && cache.page_rows == kPageTokens);
  return {min_rows(x, slots),
          [=](Pool& pool, int rows) { write_rows(pool, rows, cache, view(x), slots.data()); }};
}

Launch pool_keys(PagedRows cache, In keys, In gates, In biases, Out tails, BatchArrays batch,
                 Ids slots) {
  const int size = kPageTokens / cache.page_rows;
  require(width(keys) == cache.width && width(gates) == cache.width);
  require(width(biases) == cache.width && min_rows(biases) == size);
  require(width(tails) == 2 * size * cache.width);
  return {min_rows(keys, gates, batch.positions_array, slots), [=](Pool& pool, int rows) {
            pool_keys(pool, rows,
                      {.cache = cache,
                       .keys = view(keys),
                       .gates = view(gates),
                       .biases = view(biases),
                       .tails = view(tails),
                       .batch = batch,
                       .slots = slots.data()});
          }};
}

Launch average_keys(PagedRows cache, In keys, In angles, Floats weight, float eps, Out tails,
                    BatchArrays batch, Ids slots) {
  require(width(keys) == cache.width && int(weight.size()) == cache.width);
  require(width(angles) <= cache.width && width(angles) % 2 == 0);
  require(width(tails) == cache.width + width(angles));
  return {min_rows(keys, angles, batch.positions_array, slots), [=](Pool& pool, int rows) {
            average_keys(pool, rows,
                         {.cache = cache,
                          .keys = view(keys),
                          .angles = view(angles),
                          .weight = weight.data(),
                          .eps = eps,
                          .tails = view(tails),
                          .batch = batch,
                          .slots = slots.data()});
          }};
}

Launch select_tokens(Table<int32_t> selected, DenseTable<int32_t> lasts, In queries,
                     std::optional<In> weights, PagedRows cache, BatchArrays batch,
                     std::optional<Out> candidates) {
  const int size = kPageTokens / cache.page_rows;
  require(width(queries) % cache.width == 0 && width(lasts) == 1);
  require(!weights || width(queries) == width(*weights) * cache.width);
  require(width(selected) >= size && width(selected) % size == size - 1);
  require(!candidates || (width(*candidates) == width(selected) / size * 2 &&
                          min_rows(*candidates) >= min_rows(selected)));
  return {min_rows(selected, lasts, queries, weights.value_or(queries), batch.positions_array),
          [=](Pool& pool, int rows) {
            select_tokens(pool, rows,
                          {.selected = view(selected),
                           .lasts = lasts.data(),
                           .queries = view(queries),
                           .weights = view(weights),
                           .cache = cache,
                           .batch = batch,
                           .candidates = view(candidates)});
          }};
}

Launch narrow_selection(Table<int32_t> selected, DenseTable<int32_t> lasts, In candidates, int size,
                        int rank) {
  require(size > 0 && kPageTokens % size == 0 && width(selected) >= size && width(lasts) == 1);
  const int columns_per_rank = width(selected) / size * 2;
  require(width(candidates) % columns_per_rank == 0 && rank >= 0 &&
          rank < width(candidates) / columns_per_rank);
  return {min_rows(selected, lasts, candidates), [=](Pool& pool, int rows) {
            narrow_selection(pool, rows, view(selected), lasts.data(), view(candidates), size,
                             rank);
          }};
}

Launch merge_attention(Out out, In parts, In log_sums, int heads, int first) {
  require(heads > 0 && width(out) % heads == 0 && width(parts) % width(out) == 0);
  require(first >= 0 && (first + width(parts) / width(out)) * heads <= width(log_sums));
  return {min_rows(out, parts, log_sums), [=](Pool& pool, int rows) {
            merge_attention(pool, rows, view(out), view(parts), view(log_sums), heads, first);
          }};
}

Launch exchange(std::shared_ptr<Mailboxes> mail, Out out, In x, bool scatter, bool summed) {
  require(width(out) * (scatter ? mail->size : 1) == width(x) * (summed ? 1 : mail->size));
  require(width(x) <= Mailboxes::kBufferFloats, "a row is too wide to exchange");
  return {min_rows(out, x), [=](Pool& pool, int rows) {
            exchange(pool, rows, *mail, view(out), view(x), scatter, summed);
          }};
}

Launch indexed_attention(Out out, In queries, PagedCache cache, Table<const int32_t> selected,
                         DenseTable<const int32_t> lasts, BatchArrays batch, float scale,
                         std::optional<Out> log_sums) {
  const int heads = width(queries) / cache.head_dim;
  require(width(queries) % (cache.heads * cache.head_dim) == 0 && width(lasts) == 1);
  require(width(out) == heads * cache.value_dim && (!log_sums || width(*log_sums) == heads));
  return {min_rows(out, queries, selected, lasts, log_sums.value_or(out)),
          [=](Pool& pool, int rows) {
            attention(pool, rows,
                      {.out = view(out),
                       .queries = view(queries),
                       .cache = cache,
                       .batch = batch,
                       .lasts = lasts.data(),
                       .scale = scale,
                       .log_sums = view(log_sums),
                       .selected = view(selected)});
          }};
}

Launch sparse_attention(Out out, In queries, PagedRows cache, Table<const int32_t> selected,
                        DenseTable<const int32_t> lasts, BatchArrays batch, float scale,
                        std::optional<Out> log_sums) {
  require(width(out) == width(queries) && width(out) % cache.width == 0 && width(lasts) == 1);
  require(!log_sums || width(*log_sums) * cache.width == width(out));
  return {min_rows(out, queries, selected, lasts, log_sums.value_or(out)),
          [=](Pool& pool, int rows) {
            const KvCache gathered{nullptr, cache.dtype, 1, cache.width};
            attention(pool, rows,
                      {.out = view(out),
                       .queries = view(queries),
                       .cache = gathered,
                       .batch = batch,
                       .lasts = lasts.data(),
                       .scale = scale,
                       .log_sums = view(log_sums),
                       .latents = &cache,
                       .selected = view(selected)});
          }};
}

Launch latent_attention(Out out, In queries, PagedRows cache, In rotary_queries,
                        PagedRows rotary_cache, BatchArrays batch, float scale,
                        std::optional<Table<const int32_t>> selected,
                        std::optional<DenseTable<const int32_t>> lasts,
                        std::optional<Out> log_sums) {
  const int heads = width(queries) / cache.width;
  require(width(queries) == heads * cache.width && width(out) == width(queries));
  require(width(rotary_queries) == heads * rotary_cache.width);
  require(cache.page_rows == kPageTokens && rotary_cache.page_rows == kPageTokens);
  require(rotary_cache.dtype == cache.dtype && !rotary_cache.fp8, "rotary keys of the wrong type");
  require(bool(selected) == bool(lasts) && (!lasts || width(*lasts) == 1));
  require(!log_sums || width(*log_sums) == heads);
  const int max_rows =
      min_rows(out, queries, rotary_queries, batch.positions_array, log_sums.value_or(out));
  return {selected ? std::min(max_rows, min_rows(*selected, *lasts)) : max_rows,
          [=](Pool& pool, int rows) {
            latent_attention(pool, rows,
                             {.out = view(out),
                              .queries = view(queries),
                              .rotary_queries = view(rotary_queries),
                              .latents = cache,
                              .rotary_keys = rotary_cache,
                              .batch = batch,
                              .lasts = lasts ? lasts->data() : batch.positions,
                              .selected = view(selected),
                              .scale = scale,
                              .log_sums = view(log_sums)});
          }};
}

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

Launch weigh_streams(Out mix, In streams, Floats base, Floats scales, float norm_eps, float eps,
                     int rounds) {
  // With n streams, `mix` has n * (n + 2) columns.
  const int count = int(std::sqrt(width(mix) + 1)) - 1;
  require(width(mix) == count * (count + 2) && int(base.size()) == width(mix) &&
          scales.size() == 3);
  return {min_rows(mix, streams), [=](Pool& pool, int rows) {
            weigh_streams(pool, rows, view(mix), view(streams), count,
                          {base.data(), scales.data(), norm_eps, eps, rounds});
          }};
}

Launch read_streams(Out out, In streams, std::optional<In> mix) {
  require(width(streams) % width(out) == 0 && (!mix || width(*mix) * width(out) > width(streams)));
  return {min_rows(out, streams, mix.value_or(streams)), [=](Pool& pool, int rows) {
            read_streams(pool, rows, view(out), view(streams), view(mix));
          }};
}

Launch write_streams(Out streams, In y, In mix) {
  const int count = width(streams) / width(y);
  require(count * width(y) == width(streams) && count <= kMaxStreams &&
          width(mix) == count * (count + 2));
  return {min_rows(streams, y, mix), [=](Pool& pool, int rows) {
            write_streams(pool, rows, view(streams), view(y), view(mix));
          }};
}

Launch norm_streams(Out out, In streams, Floats weight, int count, float eps) {
  require(width(out) == width(streams) && int(weight.size()) == width(streams));
  require(count > 0 && width(streams) % count == 0);
  return {min_rows(out, streams), [=](Pool& pool, int rows) {
            norm_streams(pool, rows, view(out), view(streams), weight.data(), width(out) / count,
                         eps);
          }};
}

Launch gate_streams(Out out, In streams, In gates, std::optional<Out> zeros) {
  require(width(out) && width(streams) % width(out) == 0 && width(gates) == width(streams));
  require(!zeros || width(*zeros) == width(out));
  return {min_rows(out, streams, gates, zeros.value_or(out)), [=](Pool& pool, int rows) {
            gate_streams(pool, rows, view(out), view(streams), view(gates), view(zeros));
          }};
}

Launch add_to_streams(Out streams, In y, In logits) {
  require(width(streams) == width(logits) * width(y));
  return {min_rows(streams, y, logits), [=](Pool& pool, int rows) {
            add_to_streams(pool, rows, view(streams), view(y), view(logits));
          }};
}

Launch match_streams(Out queries, In keys, In values) {
  require(width(values) && width(queries) % width(values) == 0 && width(keys) == width(queries));
  return {min_rows(queries, keys, values), [=](Pool& pool, int rows) {
            match_streams(pool, rows, view(queries), view(keys), view(values));
          }};
}

Launch sample(List<int32_t> tokens, In logits, DenseTable<const double> draws) {
  require(width(draws) * sizeof(double) == sizeof(Draw));
  return {min_rows(tokens, logits, draws), [=](Pool& pool, int rows) {
            sample(pool, rows, tokens.data(), view(logits),
                   reinterpret_cast<const Draw*>(draws.data()));
          }};
}

Launch score(Table<int32_t> tokens, Out logprobs, List<int32_t> ranks, In logits) {
  require(width(tokens) == width(logprobs) && width(tokens) - 1 <= width(logits));
  return {min_rows(tokens, logprobs, ranks, logits), [=](Pool& pool, int rows) {
            score(pool, rows, view(tokens), view(logprobs), ranks.data(), view(logits));
          }};
}

}  // namespace STOKER_MODULE::ops
