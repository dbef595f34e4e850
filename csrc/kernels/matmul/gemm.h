// The GEMM, for every weight layout. layouts/matrix.h defines its words, job.h shares it among the
// threads, and decoders.h has what differs among the layouts.
#pragma once

#include "kernels/matmul/job.h"
#include "kernels/matmul/narrow.h"

namespace STOKER_MODULE {

// A grouped GEMM. It collects products, such as the parts of a matrix or the experts in use, and
// runs them as one job of the thread pool. A thread may have only one at a time, since they reuse
// the same lists, so that a launch allocates nothing.
class Gemm {
 public:
  explicit Gemm(Pool& pool) : pool_(pool), jobs_(thread_jobs()) {
    jobs_.first.clear();
    jobs_.up.clear();
  }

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
      if (is_narrow(part.matrix) && part.role != Role::kUp && weights.experts.size() == 1) {
        multiply_narrow(pool_, product);
      } else {
        (part.role == Role::kUp ? jobs_.up : jobs_.first).add(product);
      }
    }
  }

  // Adds a dense layer. A matrix of several experts is block diagonal here: each expert ("head")
  // takes its own run of the columns of `x` and of `out`, and its own run of the rows of `lora`.
  void add_dense(const Weights& weights, Product product) {
    for (int head = 0; head < int(weights.experts.size()); ++head) {
      add(weights, head, product);
      product.x = product.x.from(0, weights.inputs);
      product.out = product.out.from(0, weights.outputs);
      product.lora = product.lora.from(product.rows);
    }
  }

  // An up projection that is separate from its gate runs second, once the gate is in the output.
  void run() const {
    jobs_.first.run(pool_);
    jobs_.up.run(pool_);
  }

 private:
  struct Jobs {
    GemmJob first, up;
  };

  static Jobs& thread_jobs() {
    thread_local Jobs jobs;
    return jobs;
  }

  Pool& pool_;
  Jobs& jobs_;
};

// Runs a dense layer.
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
  product.lora = shrink.expansion();
  Gemm gemm(pool);
  gemm.add_dense(weights, product);
  gemm.run();
}

}  // namespace STOKER_MODULE
