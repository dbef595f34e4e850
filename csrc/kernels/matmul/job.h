// Shares a list of products among the threads. layouts/matrix.h defines band, strip and panel.
//
// The rows are cut into bands, whose activations fit in the L2 cache. The bands' panels are laid
// end to end, and each thread gets a run of equal estimated cost, which is cut at any panel. Within
// that share, a task is about one strip. The thread that begins a sum also finishes it, so no bit
// depends on the cuts.
#pragma once

#include <atomic>
#include <tuple>
#include <vector>

#include "kernels/matmul/band.h"
#include "kernels/matmul/decoders.h"
#include "pool/nodes.h"

namespace STOKER_MODULE {

// Returns whether two matrices have one decoder, which treats their inputs alike.
inline bool have_one_layout(const Matrix& a, const Matrix& b) {
  auto layout = [](const Matrix& matrix) {
    const Scaling& scaling = matrix.scaling;
    return std::tuple(matrix.dtype, matrix.inputs, bool(matrix.squeeze), matrix.trellis.bits,
                      matrix.trellis.codebook, scaling.group, scaling.super_group, scaling.dtype,
                      scaling.has_zeros, scaling.has_minimums, scaling.integer);
  };
  return layout(a) == layout(b);
}

// How a decoder takes a band of so many rows, and what that costs.
struct Cut {
  int strip_panels;
  int fewest_panels;  // that a thread may take
  int tile_rows, tiles;
  size_t row_bytes;   // of operands
  size_t band_bytes;  // the most operands that a band should have
  double panel_cost;  // in bytes of weights times rows

  // Reading a weight from memory takes about as long as multiplying it by this many rows.
  static constexpr int kRowsPerRead = 8;

  static Cut of(const Matrix& matrix, int rows) {
    Cut cut = with_decoder(matrix, [&]<class Decoder>(std::type_identity<Decoder>) {
      const Decoder decoder(matrix, rows);
      size_t band_bytes = 256 << 10;  // half of a small L2 cache
      if constexpr (requires { Decoder::kBandBytes; }) {
        band_bytes = Decoder::kBandBytes;
      }
      return Cut{.strip_panels = decoder.width,
                 // A tall band is bound by arithmetic, which is slower in a part of a strip.
                 .fewest_panels = decoder.tiling.tiles > 2 ? decoder.width : 1 + matrix.gated,
                 .tile_rows = decoder.tiling.most_rows,
                 .tiles = decoder.tiling.tiles,
                 .row_bytes = decoder.row_size() * sizeof(typename Decoder::Operand),
                 .band_bytes = band_bytes,
                 .panel_cost = double(matrix.panel_bytes()) * (kRowsPerRead + rows)};
    });
    if (matrix.dtype == Dtype::kTrellis) {  // One Hadamard transform spans these outputs.
      cut.strip_panels = cut.fewest_panels = kHadamardSize / kSide;
    }
    return cut;
  }
};

// Products that do not depend on one another, and run as one job of the thread pool.
class GemmJob {
 public:
  // Forgets the products, and keeps the memory that held them.
  void clear() {
    bands_.clear();
    inputs_.clear();
    cost_ = 0;
    panels_ = strips_ = smallest_tasks_ = 0;
  }

  void add(const Product& product) {
    // Each band reads all the weights again, so a smaller one would cost more than it saves.
    constexpr int kMinRows = 48;
    const int rows = product.rows;
    int size = rows;
    if (rows > kMinRows) {
      const Cut cut = cut_for(product.part->matrix, rows);
      const int max_rows = std::max(kMinRows, int(cut.band_bytes / cut.row_bytes));
      size = round_up(ceil_div(rows, ceil_div(rows, max_rows)), cut.tile_rows);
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
      add_band(band);
    }
  }

  void run(Pool& pool) {
    if (bands_.empty()) {
      return;
    }
    static std::atomic<uint64_t> jobs = 0;
    const uint64_t job = ++jobs;
    convert_shared_inputs(pool);
    order_by_node(pool);
    constexpr double kLowestCost = 8192 * Cut::kRowsPerRead;  // that is worth another thread
    const int most_shares = std::min(pool.threads(), smallest_tasks_);
    shares_ = int(std::clamp<double>(cost_ / kLowestCost, 1, most_shares));
    tasks_per_share_ = std::max(1, strips_ / shares_);
    task_cost_ = cost_ / (shares_ * tasks_per_share_);
    pool.for_ranges(shares_ * tasks_per_share_, [&](int first_task, int last_task) {
      const int begin = first_panel_of(first_task);
      const int end = first_panel_of(last_task);
      auto band = std::ranges::upper_bound(bands_, begin, {}, &Band::first_panel) - 1;
      for (; begin < end && band != bands_.end() && band->first_panel < end; ++band) {
        const Operands operands{job, band->input, inputs_[band->input].converted};
        with_decoder(band->matrix(), [&]<class Decoder>(std::type_identity<Decoder>) {
          multiply_band<Decoder>(band->product, operands,
                                 band->skipped + std::max(0, begin - band->first_panel),
                                 band->skipped + std::min(band->panels, end - band->first_panel));
        });
      }
    });
  }

 private:
  // A product over a run of rows, and its place among the job's panels and costs.
  struct Band {
    Product product;
    Cut cut;
    int input;  // an index into `inputs_`
    int first_panel, panels;
    double first_cost;
    int skipped = 0;  // leading panels of the matrix that other bands have

    const Matrix& matrix() const { return product.part->matrix; }
  };

  // The operands of a band, and of the following ones that read the same rows in the same form.
  struct Input {
    int band, first_tile;
    std::byte* converted = nullptr;  // null if each thread converts them for itself
  };

  // Neighbouring experts are mostly alike, which spares the making of a decoder for each.
  Cut cut_for(const Matrix& matrix, int rows) const {
    if (!bands_.empty()) {
      const Band& last = bands_.back();
      if (last.product.rows == rows && last.matrix().gated == matrix.gated &&
          have_one_layout(last.matrix(), matrix)) {
        return last.cut;
      }
    }
    return Cut::of(matrix, rows);
  }

  static bool have_same_operands(const Band& a, const Band& b) {
    auto is_as_stored = [](const Matrix& matrix) {
      return !matrix.order && matrix.dtype != Dtype::kTrellis;
    };
    const int rows = a.product.rows;
    bool is_same = rows == b.product.rows && a.cut.tile_rows == b.cut.tile_rows;
    for (int row = 0; is_same && row < rows; ++row) {
      is_same = input_row(a.product, row) == input_row(b.product, row);
    }
    return is_same && is_as_stored(a.matrix()) && is_as_stored(b.matrix()) &&
           have_one_layout(a.matrix(), b.matrix());
  }

  void add_band(const Product& product) {
    const Matrix& matrix = product.part->matrix;
    const Cut cut = cut_for(matrix, product.rows);
    const int index = int(bands_.size());
    const int panels = matrix.panels();
    Band& band = bands_.emplace_back(Band{product, cut, 0, panels_, panels, cost_});
    if (index == 0 || !have_same_operands(bands_[index - 1], band)) {
      inputs_.push_back({index, index ? end_tile(inputs_.back()) : 0});
    }
    band.input = int(inputs_.size()) - 1;
    cost_ += panels * cut.panel_cost;
    panels_ += panels;
    strips_ += ceil_div(panels, cut.strip_panels);
    smallest_tasks_ += ceil_div(panels, cut.fewest_panels);
  }

  int end_tile(const Input& input) const { return input.first_tile + bands_[input.band].cut.tiles; }

  // If several threads would convert the same rows, a job of its own does so once. Its tasks are
  // whole tiles, since the rows of a tile share cache lines.
  void convert_shared_inputs(Pool& pool) {
    constexpr size_t kFewestFloats = 12288;  // that the job must spare a thread, to repay its start
    const size_t count = inputs_.size();
    const int tiles = end_tile(inputs_.back());
    if (count >= size_t(pool.threads()) || size_t(tiles) < 2 * count) {
      return;
    }
    auto size_of = [](const Band& band) {  // in whole cache lines
      return (band.product.rows * band.cut.row_bytes + 63) / 64 * 64;
    };
    size_t floats = 0, bytes = 0;
    for (const Input& input : inputs_) {
      const Band& band = bands_[input.band];
      floats += size_t(band.product.rows) * band.matrix().inputs;
      bytes += size_of(band);
    }
    if (floats / count - floats / std::min(tiles, pool.threads()) < kFewestFloats) {
      return;
    }
    std::byte* memory = converted_.reserve<std::byte>(bytes);
    for (Input& input : inputs_) {
      input.converted = memory;
      memory += size_of(bands_[input.band]);
    }
    pool.for_ranges(tiles, [&](int begin, int end) {
      for (int tile = begin; tile < end; ++tile) {
        const Input& input = std::ranges::upper_bound(inputs_, tile, {}, &Input::first_tile)[-1];
        const Band& band = bands_[input.band];
        with_decoder(band.matrix(), [&]<class Decoder>(std::type_identity<Decoder>) {
          convert_tile(reinterpret_cast<typename Decoder::Operand*>(input.converted),
                       Decoder(band.matrix(), band.product.rows), band.product,
                       tile - input.first_tile);
        });
      }
    });
  }

  // Each NUMA node holds a part of every expert. This cuts the bands there, and puts all of a
  // node's parts together, so that they fall to its own threads. Tall bands stay whole, since they
  // are bound by arithmetic, and each node would have to convert their operands.
  void order_by_node(const Pool& pool) {
    const bool has_experts = bands_[0].product.weights->experts.size() > 1;
    const int nodes = has_experts ? nodes_of(pool) : 1;
    if (nodes == 1 || size_t(end_tile(inputs_.back())) > 2 * inputs_.size()) {
      return;
    }
    whole_bands_.swap(bands_);
    bands_.clear();
    int first_panel = 0;
    double first_cost = 0;
    for (int node = 0; node < nodes; ++node) {
      for (Band band : whole_bands_) {
        const int unit = band.cut.strip_panels;
        auto start_of = [&, all = band.panels](int part) {
          return std::min(all, ceil_div(all, unit) * part / nodes * unit);
        };
        band.skipped = start_of(node);
        band.panels = start_of(node + 1) - band.skipped;
        band.first_panel = first_panel;
        band.first_cost = first_cost;
        if (band.panels) {
          bands_.push_back(band);
          first_panel += band.panels;
          first_cost += band.panels * band.cut.panel_cost;
        }
      }
    }
  }

  // Returns where a task begins. A share begins at any panel, and a task within it at a strip.
  int first_panel_of(int task) const {
    const int first = task - task % tasks_per_share_;
    const int lowest = nearest_panel(first, &Cut::fewest_panels);
    if (task == first) {
      return lowest;
    }
    const int highest = nearest_panel(first + tasks_per_share_, &Cut::fewest_panels);
    return std::clamp(nearest_panel(task, &Cut::strip_panels), lowest, highest);
  }

  // Returns the panel with about the cost of `tasks` before it, at a multiple of its band's `unit`.
  int nearest_panel(int tasks, int Cut::* unit) const {
    if (tasks == shares_ * tasks_per_share_) {
      return panels_;
    }
    const double cost = tasks * task_cost_;
    const Band& band = std::ranges::upper_bound(bands_, cost, {}, &Band::first_cost)[-1];
    const int size = band.cut.*unit;
    const int units = int((cost - band.first_cost) / (band.cut.panel_cost * size) + 0.5);
    return band.first_panel + std::min(band.panels, units * size);
  }

  std::vector<Band> bands_, whole_bands_;  // `order_by_node` keeps the second for its memory
  std::vector<Input> inputs_;
  Scratch converted_;
  double cost_ = 0;
  int panels_ = 0, strips_ = 0, smallest_tasks_ = 0;

  // These are set by `run`.
  int shares_ = 0, tasks_per_share_ = 0;
  double task_cost_ = 0;
};

}  // namespace STOKER_MODULE
