// A product's arguments, and its epilogue: what happens to a tile's sums before they are stored.
#pragma once

#include "kernels/matmul/adapters.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

enum class GluActivation { kSilu, kGeluTanh, kGelu, kRelu2, kPlainGelu, kPlainGeluTanh };

// A gated linear unit: activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
// Those from kRelu2 on are instead the activations of a matrix that has no gate.
struct Glu {
  GluActivation activation = GluActivation::kSilu;
  float limit = kInfinity;
  float slope = 1;  // kSilu is x * sigmoid(slope * x)
  float up_offset = 0;

  bool is_gated() const { return activation < GluActivation::kRelu2; }

  STOKER_INLINE Vec operator()(Vec gate, Vec up) const {
    gate = min(splat(limit), gate);
    if (activation == GluActivation::kSilu) {
      gate = gate / one_plus_exp(gate * -slope);
    } else {
      gate = activation == GluActivation::kGelu ? gelu(gate) : gelu_tanh(gate);
    }
    return gate * (max(splat(-limit), min(splat(limit), up)) + up_offset);
  }

  // Applies an activation that takes no gate.
  STOKER_INLINE Vec operator()(Vec x) const {
    if (activation == GluActivation::kRelu2) {
      x = max(Vec{}, x);
      return x * x;
    }
    return activation == GluActivation::kPlainGelu ? gelu(x) : gelu_tanh(x);
  }
};

// The arguments of out = scale * (x @ matrix.T + bias). `glu` comes before the scale, and joins the
// two halves of a gated matrix.
struct Product {
  Rows<float> out;
  Rows<const float> x;
  int rows;
  // If not null, row i of `out` is computed from row sources[i] of `x`.
  const int32_t* sources = nullptr;
  const float* bias = nullptr;
  float scale = 1;
  bool accumulate = false;  // add to `out` instead of replacing it
  Glu glu = {};
  Expansion lora = {};  // It changes the sums before the epilogue.

  // Set by `Gemm::add`.
  const Weights* weights = nullptr;
  const Weights::Part* part = nullptr;

  // Returns the place of one of the part's columns among the outputs that adapters count.
  int adapted_output(int column, bool is_up = false) const {
    return part->column + column + (is_up || part->role == Role::kUp ? weights->outputs : 0);
  }
};

// The epilogue. It applies the bias, the activation and the scale to `count` sums, and stores them
// from `column` on. `up` is read only if the matrix is gated.
STOKER_INLINE void finish(const Product& product, int row, int column, int count, Vec sum, Vec up) {
  const Weights::Part& part = *product.part;
  float* to = product.out[row] + column;
  if (product.bias) {
    sum += load_first(product.bias + column, count);
    if (part.matrix.gated) {
      up += load_first(product.bias + product.weights->outputs + column, count);
    }
  }
  if (part.matrix.gated) {
    sum = product.glu(sum, up);
  } else if (!product.glu.is_gated()) {
    sum = product.glu(sum);
  }
  if (part.role == Role::kUp) {
    sum = product.glu(load_first(to, count), sum);
  }
  sum *= product.scale;
  store_first(to, product.accumulate ? sum + load_first(to, count) : sum, count);
}

// Does what `finish` does to one vector of a tile's columns, with the choices made outside the loop
// over its rows. `activate` takes a row's gate sums and up sums.
template <class Activate>
STOKER_INLINE void finish_rows(const Product& product, const float* sums, int first_row, int height,
                               int column, Activate activate) {
  const int gated = product.part->matrix.gated;
  const Vec none = splat(-0.f);  // adding it changes no bit
  const float* biases = product.bias;
  const Vec bias = biases ? load(biases + column) : none;
  const Vec up_bias = biases && gated ? load(biases + product.weights->outputs + column) : none;
  float* to = product.out[first_row] + column;
  for (int row = 0; row < height; ++row, sums += kSide, to += product.out.stride) {
    const Vec up = load(sums + gated * height * kSide) + up_bias;
    const Vec sum = activate(load(sums) + bias, up) * product.scale;
    store(to, product.accumulate ? sum + load(to) : sum);
  }
}

// Runs the epilogue on a tile that has no padding, of a matrix whose role is kWhole.
// The branches in `finish` count when a product has as few inputs as a small encoder's.
__attribute__((noinline)) inline void finish_full_tile(const Product& shared, const float* sums,
                                                       int first_row, int height,
                                                       const Strip& strip) {
  const Product product = shared;  // a copy, which no store to an output can alias
  const int gated = product.part->matrix.gated;
  for (int panel = 0; panel < strip.panels; panel += 1 + gated) {
    for (int lane = 0; lane < kSide; lane += kLanes) {
      auto finish_with = [&](auto activate) STOKER_INLINE_LAMBDA {
        finish_rows(product, sums + panel * height * kSide + lane, first_row, height,
                    ((strip.first_panel + panel) >> gated) * kSide + lane, activate);
      };
      if (gated) {
        finish_with([&](Vec gate, Vec up) STOKER_INLINE_LAMBDA { return product.glu(gate, up); });
      } else if (product.glu.is_gated()) {
        finish_with([](Vec sum, Vec) STOKER_INLINE_LAMBDA { return sum; });
      } else {
        finish_with([&](Vec sum, Vec) STOKER_INLINE_LAMBDA { return product.glu(sum); });
      }
    }
  }
}

// Prefetches a tile's outputs, so that the epilogue does not wait for them.
STOKER_INLINE void prefetch_outputs(const Product& product, int first_row, int height,
                                    const Strip& strip) {
  const int gated = product.part->matrix.gated;
  for (int panel = 0; panel < strip.panels; panel += 1 + gated) {
    const float* to = product.out[first_row] + ((strip.first_panel + panel) >> gated) * kSide;
    for (int row = 0; row < height; ++row) {
      __builtin_prefetch(to + row * product.out.stride, 1);
    }
  }
}

// Calls work(panel, output, count) with the outputs of each panel, as adapters count them.
template <class Work>
STOKER_INLINE void for_adapted_panels(const Product& product, const Strip& strip,
                                      const Work& work) {
  const Matrix& matrix = product.part->matrix;
  for (int panel = 0; panel < strip.panels; ++panel) {
    const int index = strip.first_panel + panel;
    const int column = (index >> matrix.gated) * kSide;
    const int output = product.adapted_output(column, matrix.gated && index % 2);
    work(panel, output, std::min(kSide, matrix.outputs - column));
  }
}

// Starts to fetch the adapters' B for a tile, so that it arrives while the base is multiplied.
__attribute__((noinline)) inline void prefetch_adapters(const Product& product, int first_row,
                                                        int height, const Strip& strip) {
  const Expansion lora = product.lora.from(first_row);
  for_adapted_panels(product, strip, [&](int, int output, int) { lora.prefetch(height, output); });
  compiler_barrier();  // Otherwise GCC may drop a call that does nothing but prefetch.
}

// Adds the adapters' deltas to a tile's sums, which are [panel][height][16].
__attribute__((noinline)) inline void adapt_tile(const Product& product, float* sums, int first_row,
                                                 int height, const Strip& strip) {
  const Expansion lora = product.lora.from(first_row);
  for_adapted_panels(product, strip, [&](int panel, int output, int count) {
    lora.apply(sums + panel * height * kSide, height, output, count);
  });
}

// Runs the epilogue on a tile's sums, which are [panel][height][16].
STOKER_INLINE void finish_tile(const Product& product, const float* sums, int first_row, int height,
                               const Strip& strip) {
  const Matrix& matrix = product.part->matrix;
  const int gated = matrix.gated;
  const bool is_full = ((strip.first_panel + strip.panels) >> gated) * kSide <= matrix.outputs;
  if (height > 2 && is_full && product.part->role == Role::kWhole) {
    return finish_full_tile(product, sums, first_row, height, strip);
  }
  for (int panel = 0; panel < strip.panels; panel += 1 + gated) {
    for (int row = 0; row < height; ++row) {
      UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
        int column = ((strip.first_panel + panel) >> gated) * kSide + lane;
        const float* from = sums + (panel * height + row) * kSide + lane;
        finish(product, first_row + row, column, matrix.outputs - column, load(from),
               load(from + gated * height * kSide));
      }
    }
  }
}

}  // namespace STOKER_MODULE
