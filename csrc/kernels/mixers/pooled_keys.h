// The keys of an indexer (see indexer.h) that gives each pool a gated sum of its tokens' keys.
#pragma once

#include "kernels/mixers/row_cache.h"

namespace STOKER_MODULE {

struct Pooling {
  RowCache cache;
  Rows<const float> keys, gates;
  Rows<const float> biases;  // [place in the pool, width]
  Rows<float> tails;         // per slot, [place in the pool][key, gate][width]
  Batch batch;
  const int32_t* slots;  // per row; negative where the pool is another rank's
};

// Caches the key of each pool that a row completes. The tokens of an incomplete pool wait in the
// sequence's `tails` state.
inline void pool_keys(Pool& pool, int rows, const Pooling& args) {
  const Batch& batch = args.batch;
  const int width = args.cache.width;
  const int size = kPageTokens / args.cache.page_rows;
  pool.for_each(batch.sequences(rows), [&](int sequence) {
    thread_local Scratch scratch;
    float* tail = args.tails[batch.state_slots[sequence]];
    float* pooled = scratch.reserve<float>(width);
    for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) {
      if (args.slots[row] < 0) {
        continue;
      }
      const int position = batch.positions[row];
      const int place = position % size;
      float* held = tail + 2 * place * width;
      for (int at = 0; at < width; ++at) {
        held[at] = args.keys[row][at];
        held[width + at] = args.gates[row][at] + args.biases[place][at];
      }
      if (place + 1 < size) {
        continue;
      }
      for (int at = 0; at < width; at += kLanes) {
        auto part = [&](int index) { return load_first(tail + index * width + at, width - at); };
        Vec top = splat(-kInfinity);
        Vec sum = {};
        Vec total = {};
        for (int token = 0; token < size; ++token) {
          top = max(top, part(2 * token + 1));
        }
        for (int token = 0; token < size; ++token) {
          Vec weight = exp2((part(2 * token + 1) - top) * kLog2E);
          sum = fma(weight, part(2 * token), sum);
          total += weight;
        }
        store_first(pooled + at, sum / total, width - at);
      }
      args.cache.write(args.cache.row(batch.page_table[sequence], position / size), pooled);
    }
  });
}

}  // namespace STOKER_MODULE
