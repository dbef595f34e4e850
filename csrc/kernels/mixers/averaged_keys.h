// The keys of an indexer (see indexer.h) that gives each pool the mean of its tokens' keys.
#pragma once

#include "kernels/mixers/row_cache.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

struct KeyAveraging {
  RowCache cache;
  Rows<const float> keys, angles;
  const float* weight;  // of the RMSNorm
  float eps;
  Rows<float> tails;  // per slot: the sum of the incomplete pool's keys, and its first angles
  Batch batch;
  const int32_t* slots;  // per row; negative where the pool is another rank's
};

// Turns the sum of a pool's keys into the key that is cached.
inline void finish_key(float* key, const float* sum, const float* angles, int size,
                       const KeyAveraging& args) {
  const int width = args.keys.width;
  for (int at = 0; at < width; at += kLanes) {
    store_first(key + at, load_first(sum + at, width - at) / float(size), width - at);
  }
  normalise_row(key, key, args.weight, width, args.eps);
  rotate_head(key, angles, args.angles.width / 2);
}

// Caches the key of each pool that a row completes. A pool's keys are summed token by token, so a
// chunk may end anywhere.
inline void average_keys(Pool& pool, int rows, const KeyAveraging& args) {
  const Batch& batch = args.batch;
  const int width = args.keys.width;
  const int size = kPageTokens / args.cache.page_rows;
  pool.for_each(batch.sequences(rows), [&](int sequence) {
    thread_local Scratch scratch;
    float* key = scratch.reserve<float>(width);
    float* sum = args.tails[batch.state_slots[sequence]];
    float* first_angles = sum + width;
    for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) {
      const int slot = args.slots[row];
      if (slot < 0) {
        continue;
      }
      if (slot % size == 0) {
        std::fill_n(sum, width, 0.f);
        std::copy_n(args.angles[row], args.angles.width, first_angles);
      }
      for (int at = 0; at < width; at += kLanes) {
        const int left = width - at;
        const Vec added = load_first(args.keys[row] + at, left);
        store_first(sum + at, load_first(sum + at, left) + added, left);
      }
      if (slot % size == size - 1) {
        finish_key(key, sum, first_angles, size, args);
        args.cache.write(args.cache.data + slot / size * args.cache.row_bytes(), key);
      }
    }
  });
}

}  // namespace STOKER_MODULE
