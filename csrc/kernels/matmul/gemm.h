// The outer loops of the GEMM, for every weight layout. layouts/matrix.h defines panel, strip and
// tile, and decoders.h has what differs among the layouts.
//
// The rows are cut into bands, whose activations fit in the L2 cache. A thread's task is one band
// times one strip. There is no split-K: the thread that begins a sum also finishes it.
#pragma once

#include "kernels/matmul/band.h"
#include "kernels/matmul/decoders.h"

namespace STOKER_MODULE {

// A product over a run of rows, and its place among a job's tasks.
struct Band {
  Product product;
  int first_task, panels_per_task;
};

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
