// The ops of models that have several residual streams.
#pragma once

#include "bindings/define.h"
#include "kernels/gated_streams.h"
#include "kernels/streams.h"

namespace STOKER_MODULE::ops {

Launch weigh_streams(Out mix, In streams, Floats base, Floats scales, float norm_eps, float eps,
                     int rounds) {
  // With n streams, `mix` has n * (n + 2) columns.
  const int count = int(std::sqrt(width(mix) + 1)) - 1;
  require(width(mix) == count * (count + 2) && int(base.size()) == width(mix) &&
          scales.size() == 3 && count <= kMaxStreams);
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

Launch enter_streams(Out out, Out zeros, Out mix, In streams, Floats base, Floats scales,
                     float norm_eps, float eps, int rounds) {
  const int count = width(streams) / std::max(1, width(out));
  require(count * width(out) == width(streams) && count <= kMaxStreams);
  require(width(mix) == count * (count + 2) && int(base.size()) == width(mix) &&
          scales.size() == 3);
  return {min_rows(out, zeros, mix, streams), [=](Pool& pool, int rows) {
            enter_streams(pool, rows, view(out), view(zeros), view(mix), view(streams),
                          {base.data(), scales.data(), norm_eps, eps, rounds});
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

void bind_stream_ops(nb::module_& module) {
  define(module, "weigh_streams", weigh_streams);
  define(module, "read_streams", read_streams);
  define(module, "enter_streams", enter_streams);
  define(module, "write_streams", write_streams);
  define(module, "norm_streams", norm_streams);
  define(module, "gate_streams", gate_streams);
  define(module, "add_to_streams", add_to_streams);
  define(module, "match_streams", match_streams);
}

}  // namespace STOKER_MODULE::ops
