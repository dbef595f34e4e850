// The outer loops of the GEMM, for every weight layout. layouts/matrix.h defines panel, strip and
// tile, and decoders.h has what differs among the layouts.
//
// The rows are cut into bands, whose activations fit in the L2 cache. A thread's task is one band
// times one strip. There is no split-K: the thread that begins a sum also finishes it.
#pragma once

#include "kernels/matmul/adapters.h"
#include "kernels/matmul/decoders.h"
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

// A product over a run of rows, and its place among a job's tasks.
struct Band {
  Product product;
  int first_task, panels_per_task;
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

// Runs the epilogue for EXL3. Its outputs need a Hadamard transform of 128 at a time, so the sums
// wait in this thread's scratch memory until a whole run of them is done.
inline void finish_rotated_tile(const Product& product, const float* sums, int first_row,
                                int height, const Strip& strip) {
  thread_local Scratch scratch;
  const Matrix& matrix = product.part->matrix;
  const int first = strip.first_panel * kSide / kHadamardSize * kHadamardSize;
  const int skipped = matrix.trellis.skipped;
  const int place = strip.first_panel * kSide - first;
  float* run = scratch.reserve<float>(product.rows * kHadamardSize) + first_row * kHadamardSize;
  for (int row = 0; row < height; ++row, run += kHadamardSize) {
    for (int panel = 0; panel < strip.panels; ++panel) {
      std::copy_n(sums + (panel * height + row) * kSide, kSide, run + place + panel * kSide);
    }
    if (place + strip.panels * kSide < kHadamardSize) {
      continue;
    }
    hadamard(run);
    const int begin = std::max(first, skipped);
    const int end = std::min(first + kHadamardSize, skipped + matrix.outputs);
    for (int at = begin; at < end; at += kLanes) {
      Vec scales = load_first(matrix.trellis.output_scales + at, end - at);
      store_first(run + at - first, load_first(run + at - first, end - at) * scales, end - at);
    }
    for (int at = begin; product.lora && at < end; at += kSide) {
      const Expansion lora = product.lora.from(first_row + row);
      const int output = product.adapted_output(at - skipped);
      lora.apply(run + at - first, 1, output, std::min(kSide, end - at));
    }
    for (int at = begin; at < end; at += kLanes) {
      const Vec sum = load_first(run + at - first, end - at);
      finish(product, first_row + row, at - skipped, end - at, sum, Vec{});
    }
  }
}

// Returns a row of activations as the stored blocks expect it: reordered, rotated or padded.
inline std::span<const float> stored_inputs(const Matrix& matrix, const float* x) {
  const float* scales = matrix.trellis.input_scales;
  const int width = matrix.padded_inputs();
  if (!matrix.order && !scales && width < matrix.inputs + kSide) {
    return {x, size_t(matrix.inputs)};
  }
  thread_local Scratch scratch;
  float* row = scratch.reserve<float>(width);
  std::fill(row + matrix.inputs, row + width, 0.f);
  if (matrix.order) {
    for (int at = 0; at < matrix.inputs; ++at) {
      row[at] = x[matrix.order[at]];
    }
  } else if (scales) {
    for (int at = 0; at < matrix.inputs; ++at) {
      row[at] = x[at] * scales[at];
    }
    for (int at = 0; at < width; at += kHadamardSize) {
      hadamard(row + at);
    }
  } else {
    std::copy_n(x, matrix.inputs, row);
  }
  return {row, size_t(width)};
}

// Returns the band's rows as operands, tile after tile, in this thread's scratch memory. They are
// converted once for all of a thread's consecutive tasks on the same band of one `job`.
template <class Decoder>
const auto* band_operands(const Decoder& decoder, const Product& product, uint64_t job) {
  thread_local Scratch scratch;
  thread_local std::pair<uint64_t, const Product*> cached_band;
  const size_t row_size = decoder.row_size();
  auto* operands = scratch.reserve<typename Decoder::Operand>(product.rows * row_size);
  if (cached_band == std::pair{job, &product}) {
    return operands;
  }
  cached_band = {job, &product};
  for (int tile = 0; tile < decoder.tiling.tiles; ++tile) {
    int first = decoder.tiling.first(tile);
    int height = decoder.tiling.height(tile);
    for (int row = 0; row < height; ++row) {
      int source = product.sources ? product.sources[first + row] : first + row;
      auto inputs = stored_inputs(decoder.matrix, product.x[source]);
      decoder.put(operands + first * row_size, height, row, inputs.data(), int(inputs.size()));
    }
  }
  return operands;
}

// Multiplies one band by panels [begin, end).
template <class Decoder>
void multiply_band(const Product& shared, uint64_t job, int begin, int end) {
  const Matrix& matrix = shared.part->matrix;
  Decoder decoder(matrix, shared.rows);
  const auto* operands = band_operands(decoder, shared, job);
  const Product product = shared;  // a copy, which no store to an output can alias
  const bool expands = product.lora && matrix.dtype != Dtype::kTrellis;  // EXL3's sums must wait.
  alignas(64) float sums[kMaxPanels * kTileRows * kSide];
  for (int panel = begin; panel < end; panel += decoder.width) {
    const Strip strip = matrix.strip(panel, std::min(decoder.width, end - panel));
    decoder.open(strip);
    for (int tile = 0; tile < decoder.tiling.tiles; ++tile) {
      const int first = decoder.tiling.first(tile);
      const int height = decoder.tiling.height(tile);
      if (decoder.tiling.tiles > 1) {
        prefetch_outputs(product, first, height, strip);
      }
      if (expands) {
        prefetch_adapters(shared, first, height, strip);
      }
      decoder.multiply(sums, operands + first * decoder.row_size(), tile, strip);
      if (expands) {
        adapt_tile(shared, sums, first, height, strip);
      }
      if (matrix.dtype == Dtype::kTrellis) {
        finish_rotated_tile(product, sums, first, height, strip);
      } else {
        finish_tile(product, sums, first, height, strip);
      }
    }
  }
}

// A grouped GEMM. It collects products, such as the parts of a matrix or the experts in use, and
// runs them as one job of the thread pool.
class Gemm {
 public:
  explicit Gemm(Pool& pool) : pool_(pool) {}

  void add(const Weights& weights, int expert, const Product& whole) {
    for (const Weights::Part& part : weights.experts[expert]) {
      Product product = whole;
      product.weights = &weights;
      product.part = &part;
      product.out = whole.out.from(0, part.column);
      if (whole.bias) {
        product.bias += part.column + (part.role == Role::kUp ? weights.outputs : 0);
      }
      if (part.role == Role::kGate) {
        product.scale = 1;
      }
      (part.role == Role::kUp ? up_job_ : first_job_).add(product);
    }
  }

  // An up projection that is separate from its gate runs second, once the gate is in the output.
  void run() const {
    first_job_.run(pool_);
    up_job_.run(pool_);
  }

 private:
  struct Job {
    std::vector<Band> bands;
    int tasks = 0;

    void add(const Product& product) {
      // A band takes half of a small L2 cache. Each band reads all the weights again, so one of
      // under 48 rows would cost more than it saves.
      constexpr int kBandBytes = 256 << 10;
      constexpr int kMinRows = 48;
      const Matrix& matrix = product.part->matrix;
      const int rows = product.rows;
      int size = rows;
      if (rows > kMinRows) {
        int row_bytes = with_decoder(matrix, [&]<class Decoder>(std::type_identity<Decoder>) {
          return int(Decoder(matrix, 1).row_size() * sizeof(typename Decoder::Operand));
        });
        int max_rows = std::max(kMinRows, kBandBytes / row_bytes);
        size = round_up(ceil_div(rows, ceil_div(rows, max_rows)), kTileRows);
      }
      for (int row = 0; row < rows; row += size) {
        Product band = product;
        band.rows = std::min(size, rows - row);
        band.out = product.out.from(row);
        band.lora = product.lora.from(row);
        if (product.sources) {
          band.sources += row;
        } else {
          band.x = product.x.from(row);
        }
        // A task is one strip, or for EXL3 the outputs that one Hadamard transform spans.
        const int panels = with_decoder(matrix, [&]<class Decoder>(std::type_identity<Decoder>) {
          return matrix.dtype == Dtype::kTrellis ? kHadamardSize / kSide
                                                 : Decoder(matrix, band.rows).width;
        });
        bands.push_back({band, tasks, panels});
        tasks += ceil_div(matrix.panels(), panels);
      }
    }

    void run(Pool& pool) const {
      static std::atomic<uint64_t> jobs = 0;
      const uint64_t job = ++jobs;
      pool.for_ranges(tasks, [&](int begin, int end) {
        auto band = std::partition_point(
            bands.begin(), bands.end(), [&](const Band& each) { return each.first_task <= begin; });
        for (--band; band != bands.end() && band->first_task < end; ++band) {
          const Matrix& matrix = band->product.part->matrix;
          int low = std::max(0, begin - band->first_task) * band->panels_per_task;
          int high = std::min(matrix.panels(), (end - band->first_task) * band->panels_per_task);
          with_decoder(matrix, [&]<class Decoder>(std::type_identity<Decoder>) {
            multiply_band<Decoder>(band->product, job, low, high);
          });
        }
      });
    }
  };

  Pool& pool_;
  Job first_job_, up_job_;
};

// Runs a dense layer. A matrix of several experts is block diagonal here: each expert ("head")
// takes its own run of the columns of `x` and of `out`.
inline void linear(Pool& pool, const Weights& weights, Product product,
                   const Adapters& adapters = {}) {
  const int heads = int(weights.experts.size());
  Shrink shrink(adapters, heads * product.rows);
  for (int head = 0; adapters.weights && head < heads; ++head) {
    for (int row = 0; row < product.rows; ++row) {
      shrink.add(head * product.rows + row, row, head, product.x[row] + head * weights.inputs);
    }
  }
  shrink.run(pool);
  Gemm gemm(pool);
  for (int head = 0; head < heads; ++head) {
    product.lora = shrink.expansion().from(head * product.rows);
    gemm.add(weights, head, product);
    product.x = product.x.from(0, weights.inputs);
    product.out = product.out.from(0, weights.outputs);
  }
  gemm.run();
}

}  // namespace STOKER_MODULE
