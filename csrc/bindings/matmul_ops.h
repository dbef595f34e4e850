// The ops that read a packed matrix, and the experts' routing.
#pragma once

#include "bindings/adapters.h"
#include "bindings/define.h"
#include "bindings/matrices.h"
#include "kernels/matmul/embed.h"
#include "kernels/matmul/moe.h"
#include "kernels/routing.h"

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

// The checked arguments of a dense layer. A launch runs with cold caches, so the arrays are viewed
// here, and it need not follow the pointers to their shapes.
struct Dense {
  Dense(Out out, In x, Packed weights, std::optional<Floats> bias, float scale, bool accumulate,
        Glu glu)
      : weights(weights),
        all_rows{.out = view(out),
                 .x = view(x),
                 .rows = min_rows(out, x),
                 .bias = bias ? bias->data() : nullptr,
                 .scale = scale,
                 .accumulate = accumulate,
                 .glu = glu},
        kept_alive(out, x, bias) {
    check_glu(glu, *weights);
    const int heads = int(weights->experts.size());
    require(width(out) == heads * weights->outputs && width(x) == heads * weights->inputs);
    require(!bias || int(bias->size()) == weights->outputs << weights->gated);
    require(!accumulate || weights->experts[0][0].role == Role::kWhole,
            "a matrix with separate gate and up parts cannot accumulate");
  }

  Product product(int rows) const {
    Product product = all_rows;
    product.rows = rows;
    return product;
  }

  Packed weights;
  Product all_rows;
  std::tuple<Out, In, std::optional<Floats>> kept_alive;
};

Launch linear(Out out, In x, Packed weights, std::optional<Floats> bias, float scale,
              bool accumulate, Glu glu, MaybeAdapters adapters) {
  check_adapters(adapters, *weights, min_rows(out, x));
  const Dense dense(out, x, weights, bias, scale, accumulate, glu);
  return {min_rows(out, x), [=](Pool& pool, int rows) {
            linear(pool, *dense.weights, dense.product(rows), view(adapters));
          }};
}

Launch linear_pair(Out out, In x, Packed weights, std::optional<Floats> bias, Glu glu,
                   Out other_out, In other_x, Packed other_weights,
                   std::optional<Floats> other_bias, Glu other_glu) {
  const Dense first(out, x, weights, bias, 1, false, glu);
  const Dense second(other_out, other_x, other_weights, other_bias, 1, false, other_glu);
  return {min_rows(out, x, other_out, other_x), [=](Pool& pool, int rows) {
            Gemm gemm(pool);
            gemm.add_dense(*first.weights, first.product(rows));
            gemm.add_dense(*second.weights, second.product(rows));
            gemm.run();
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

void bind_matmul_ops(nb::module_& module) {
  nb::enum_<GluActivation>(module, "GluActivation")
      .value("silu", GluActivation::kSilu)
      .value("gelu_tanh", GluActivation::kGeluTanh)
      .value("gelu", GluActivation::kGelu)
      .value("relu2", GluActivation::kRelu2)
      .value("plain_gelu", GluActivation::kPlainGelu)
      .value("plain_gelu_tanh", GluActivation::kPlainGeluTanh);
  nb::class_<Glu>(module, "Glu")
      .def("__init__", [](Glu* self, GluActivation kind, float limit, float slope, float offset) {
        new (self) Glu{kind, limit, slope, offset};
      });
  define(module, "embed", embed);
  define(module, "linear", linear);
  define(module, "linear_pair", linear_pair);
  define(module, "route", route);
  define(module, "moe", moe);
  define(module, "adapt_embeddings", adapt_embeddings);
}

}  // namespace STOKER_MODULE::ops
