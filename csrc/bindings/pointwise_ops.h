// The ops that work on each row alone: norms, activations and RoPE.
#pragma once

#include "bindings/define.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE::ops {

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

void bind_pointwise_ops(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("sigmoid", Activation::kSigmoid)
      .value("silu", Activation::kSilu)
      .value("softplus", Activation::kSoftplus)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh);
  define(module, "rms_norm", rms_norm);
  define(module, "layer_norm", layer_norm);
  define(module, "activate", activate);
  define(module, "soft_cap", soft_cap);
  define(module, "scale_by_position", scale_by_position);
  define(module, "add", add);
  define(module, "rescale", rescale);
  define(module, "clamp", clamp);
  define(module, "multiply", multiply);
  define(module, "clear", clear);
  define(module, "gather", gather);
  define(module, "rope_angles", rope_angles);
  define(module, "rope", rope);
}

}  // namespace STOKER_MODULE::ops
