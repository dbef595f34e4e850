// The GEMM skeleton, for every layout. Rows are cut into bands that fit the L2 cache; a task is one
// band times a few panels. A sum is never split, so it is finished by the thread that began it.
#pragma once

#include "kernels/decoders.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// A gated linear unit: activation(min(gate, limit)) * clamp(up, -limit, limit).
struct Glu {
  Activation activation = Activation::kSilu;  // or kGeluTanh
  float limit = kInfinity;

  STOKER_INLINE Vec operator()(Vec gate, Vec up) const {
    gate = min(splat(limit), gate);
    gate = activation == Activation::kSilu ? silu(gate) : gelu_tanh(gate);
    return gate * max(splat(-limit), min(splat(limit), up));
  }
};

// out = scale * (x @ matrix.T + bias). For a gated matrix, `glu` joins the two halves first.
struct Product {
  Rows<float> out;
  Rows<const float> x;
  int rows;
  const int32_t* sources = nullptr;  // the row of `x` behind each row of `out`, if not the same
  const float* bias = nullptr;
  float scale = 1;
  bool accumulate = false;  // add to `out` instead of replacing it
  Glu glu = {};

  // Set by `Gemm::add`.
  const Weights* weights = nullptr;
  const Weights::Part* part = nullptr;
};

struct Band {
  Product product;
  int first_task, panels_per_task;
};

// Turns sums into the outputs from `column` on. `up` counts only if the matrix is gated.
STOKER_INLINE void finish(const Product& product, int row, int column, int count, Vec sum, Vec up) {
  const Weights::Part& part = *product.part;
  float* to = product.out[row] + column;
  if (product.bias) {
    sum += load_first(product.bias + column, count);
    if (part.matrix.gated)
      up += load_first(product.bias + product.weights->outputs + column, count);
  }
  if (part.matrix.gated) sum = product.glu(sum, up);
  if (part.role == Role::kUp) sum = product.glu(load_first(to, count), sum);
  sum *= product.scale;
  store_first(to, product.accumulate ? sum + load_first(to, count) : sum, count);
}

// `sums` is [panel][height][16].
STOKER_INLINE void finish_tile(const Product& product, const float* sums, int first_row, int height,
                               const Strip& strip) {
  const Matrix& matrix = product.part->matrix;
  const int gated = matrix.gated;
  for (int panel = 0; panel < strip.panels; panel += 1 + gated)
    for (int row = 0; row < height; ++row)
      UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
        int column = ((strip.first_panel + panel) >> gated) * kSide + lane;
        const float* from = sums + (panel * height + row) * kSide + lane;
        finish(product, first_row + row, column, matrix.outputs - column, load(from),
               load(from + gated * height * kSide));
      }
}

// A trellis's sums wait in this thread's memory until their run of 128 is whole.
inline void finish_rotated_tile(const Product& product, const float* sums, int first_row,
                                int height, const Strip& strip) {
  thread_local Scratch scratch;
  const Matrix& matrix = product.part->matrix;
  const int first = strip.first_panel * kSide / kRun * kRun, skipped = matrix.trellis.skipped;
  const int place = strip.first_panel * kSide - first;
  float* run = scratch.reserve<float>(product.rows * kRun) + first_row * kRun;
  for (int row = 0; row < height; ++row, run += kRun) {
    for (int panel = 0; panel < strip.panels; ++panel)
      std::copy_n(sums + (panel * height + row) * kSide, kSide, run + place + panel * kSide);
    if (place + strip.panels * kSide < kRun) continue;
    hadamard(run);
    const int end = std::min(first + kRun, skipped + matrix.outputs);
    for (int at = std::max(first, skipped); at < end; at += kLanes) {
      Vec scales = load_first(matrix.trellis.output_scales + at, end - at);
      finish(product, first_row + row, at - skipped, end - at,
             load_first(run + at - first, end - at) * scales, Vec{});
    }
  }
}

// A row of activations as the stored blocks expect it: reordered, rotated or padded.
inline std::span<const float> stored_inputs(const Matrix& matrix, const float* x) {
  const float* scales = matrix.trellis.input_scales;
  const int width = matrix.padded_inputs();
  if (!matrix.order && !scales && width < matrix.inputs + kSide) return {x, size_t(matrix.inputs)};
  thread_local Scratch scratch;
  float* row = scratch.reserve<float>(width);
  std::fill(row + matrix.inputs, row + width, 0.f);
  if (matrix.order) {
    for (int at = 0; at < matrix.inputs; ++at) row[at] = x[matrix.order[at]];
  } else if (scales) {
    for (int at = 0; at < matrix.inputs; ++at) row[at] = x[at] * scales[at];
    for (int at = 0; at < width; at += kRun) hadamard(row + at);
  } else {
    std::copy_n(x, matrix.inputs, row);
  }
  return {row, size_t(width)};
}

// The band's rows as operands, tile after tile, in this thread's own memory. They are kept between
// the tasks of one `job` on the same band.
template <class Decoder>
const auto* band_operands(const Decoder& decoder, const Product& product, uint64_t job) {
  thread_local Scratch scratch;
  thread_local std::pair<uint64_t, const Product*> held;
  const size_t row_size = decoder.row_size();
  auto* operands = scratch.reserve<typename Decoder::Operand>(product.rows * row_size);
  if (held == std::pair{job, &product}) return operands;
  held = {job, &product};
  for (int tile = 0; tile < decoder.tiling.tiles; ++tile) {
    int first = decoder.tiling.first(tile), height = decoder.tiling.height(tile);
    for (int row = 0; row < height; ++row) {
      int source = product.sources ? product.sources[first + row] : first + row;
      auto inputs = stored_inputs(decoder.matrix, product.x[source]);
      Decoder::put(operands + first * row_size, height, row, inputs.data(), int(inputs.size()));
    }
  }
  return operands;
}

// Runs panels [begin, end) of one band.
template <class Decoder>
void multiply_band(const Product& shared, uint64_t job, int begin, int end) {
  const Matrix& matrix = shared.part->matrix;
  Decoder decoder(matrix, shared.rows);
  const auto* operands = band_operands(decoder, shared, job);
  const Product product = shared;  // a copy, which no store to an output can alias
  alignas(64) float sums[kMostPanels * kTileRows * kSide];
  for (int panel = begin; panel < end; panel += decoder.width) {
    const Strip strip = matrix.strip(panel, std::min(decoder.width, end - panel));
    decoder.open(strip);
    for (int tile = 0; tile < decoder.tiling.tiles; ++tile) {
      const int first = decoder.tiling.first(tile), height = decoder.tiling.height(tile);
      decoder.multiply(sums, operands + first * decoder.row_size(), tile, strip);
      if (matrix.dtype == Dtype::kTrellis)
        finish_rotated_tile(product, sums, first, height, strip);
      else
        finish_tile(product, sums, first, height, strip);
    }
  }
}

// Products that run as one job: the parts of a matrix, its heads, or the experts in use.
class Gemm {
 public:
  explicit Gemm(Pool& pool) : pool_(pool) {}

  void add(const Weights& weights, int expert, const Product& whole) {
    for (const Weights::Part& part : weights.experts[expert]) {
      Product product = whole;
      product.weights = &weights, product.part = &part;
      product.out = whole.out.from(0, part.column);
      if (whole.bias) product.bias += part.column + (part.role == Role::kUp) * weights.outputs;
      if (part.role == Role::kGate) product.scale = 1;
      (part.role == Role::kUp ? later_ : first_).add(product);
    }
  }

  // An up projection that stands apart runs once its gate is in the output.
  void run() const { first_.run(pool_), later_.run(pool_); }

 private:
  struct Job {
    std::vector<Band> bands;
    int tasks = 0;

    void add(const Product& product) {
      // Half of a small L2 cache. Under 48 rows, reading the weights again costs more than it
      // saves.
      constexpr int kBandBytes = 256 << 10, kFewestRows = 48;
      const Matrix& matrix = product.part->matrix;
      const int rows = product.rows;
      int size = rows;
      if (rows > kFewestRows) {
        int row_bytes = with_decoder(matrix, [&]<class Decoder>(std::type_identity<Decoder>) {
          return int(Decoder(matrix, 1).row_size() * sizeof(typename Decoder::Operand));
        });
        int most = std::max(kFewestRows, kBandBytes / row_bytes);
        size = round_up(ceil_div(rows, ceil_div(rows, most)), kTileRows);
      }
      for (int row = 0; row < rows; row += size) {
        Product band = product;
        band.rows = std::min(size, rows - row);
        band.out = product.out.from(row);
        if (product.sources)
          band.sources += row;
        else
          band.x = product.x.from(row);
        // A task is a strip, or the run of outputs that a trellis rotates together.
        const int panels = with_decoder(matrix, [&]<class Decoder>(std::type_identity<Decoder>) {
          return matrix.dtype == Dtype::kTrellis ? kRun / kSide : Decoder(matrix, band.rows).width;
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
  Job first_, later_;
};

// With several experts, each takes its own run of the columns of `x` and of `out`.
inline void linear(Pool& pool, const Weights& weights, Product product) {
  Gemm gemm(pool);
  for (int head = 0; head < int(weights.experts.size()); ++head) {
    gemm.add(weights, head, product);
    product.x = product.x.from(0, weights.inputs);
    product.out = product.out.from(0, weights.outputs);
  }
  gemm.run();
}

}  // namespace STOKER_MODULE
