// A KV cache of 16-bit integers, which stands in for bf16 on a processor that has no bf16 dot
// product. Products of such integers have twice the peak rate of fp32, and need no widening.
//
// Its pages have the size and the layout of bf16's. In each head, a token's key is its integers
// times a power of two, which is called its unit, and so is its value. The two units' exponents
// take the lowest two bits of the key's first eight dimensions: the key's are in the even ones, low
// bits first.
#pragma once

#include "simd/formats.h"

// AVX-512 without VNNI would need both of its ports for a multiply and an add, and gain nothing.
#if defined(__AVX512F__) ? defined(__AVX512VNNI__) && !defined(__AVX512BF16__) : defined(__AVX2__)
#define STOKER_INTEGER_CACHE 1
#else
#define STOKER_INTEGER_CACHE 0
#endif

namespace STOKER_MODULE {

// These sizes are as large as they can be without attention's sums overflowing 32 bits.
constexpr float kIntegerLength = 32700;  // the most that a key's Euclidean length can be
constexpr int kIntegerValueBits = 14;    // beside the sign
constexpr int kUnitDims = 8;             // the dimensions that hold the units' exponents

// Returns words whose low halves are the integers nearest to the products.
STOKER_INLINE Words nearest_int16(Vec values, Vec scales) {
  return Words(fma(values, scales, splat(0x1.8p23f)));
}

STOKER_INLINE float sum_of_squares(const float* values, int count) {
  Vec squares = {};
  for (int at = 0; at < count; at += kLanes) {
    const Vec value = load_first(values + at, count - at);
    squares = fma(value, value, squares);
  }
  return sum_of(squares);
}

// Returns the biased exponent of the unit in which `size` has so many bits. That of NaN is 255.
inline uint32_t unit_exponent(float size, int bits) {
  constexpr int kSmallest = 127 - 42;  // a softmax weight times a unit must stay a normal float
  const int exponent = std::bit_cast<uint32_t>(size) >> 23 & 255;
  return exponent == 255 ? 255 : std::max(kSmallest, exponent + 1 - bits);
}

// Writes one token of one head's page. `keys` and `values` are the first blocks of each.
inline void write_integer_token(uint16_t* keys, uint16_t* values, int token, const float* key,
                                int head_dim, const float* value, int value_dim) {
  uint32_t largest = 0;  // Sizes are in the order of their bits, with NaN last.
  for (int dim = 0; dim < value_dim; ++dim) {
    largest = std::max(largest, std::bit_cast<uint32_t>(value[dim]) & 0x7FFFFFFF);
  }
  const float length = std::sqrt(sum_of_squares(key, head_dim)) * (32768 / kIntegerLength);
  const uint32_t exponents[2] = {unit_exponent(length, 15),
                                 unit_exponent(std::bit_cast<float>(largest), kIntegerValueBits)};
  const Vec key_scale = splat(std::bit_cast<float>((254 - exponents[0]) << 23));
  const Vec value_scale = splat(std::bit_cast<float>((254 - exponents[1]) << 23));

  uint16_t line[kSide];
  auto round_line = [&](const float* from, int count, Vec scale) {
    UNROLLED_FOR (int at = 0; at < kSide; at += kLanes) {
      store_narrowed<uint16_t>(line + at,
                               Ints(nearest_int16(load_first(from + at, count - at), scale)));
    }
  };
  for (int at = 0; at < head_dim; at += kSide, keys += kBlockSize) {
    round_line(key + at, head_dim - at, key_scale);
    for (int dim = 0; at == 0 && dim < kUnitDims; ++dim) {
      const int bits = exponents[dim % 2] >> (dim / 2 * 2) & 3;
      const float exact = dim < head_dim ? key[dim] * key_scale[0] : 0;
      line[dim] = std::bit_cast<uint32_t>((exact - bits) / 4 + 0x1.8p23f) * 4 + bits;
    }
    UNROLLED_FOR (int dim = 0; dim < kSide; dim += 2) {
      store(keys + Bfloat16::index(dim, token), load<uint32_t>(line + dim));
    }
  }
  for (int at = 0; at < value_dim; at += kSide, values += kBlockSize) {
    round_line(value + at, value_dim - at, value_scale);
    UNROLLED_FOR (int dim = 0; dim < kSide; ++dim) {
      values[Bfloat16::index(token, dim)] = line[dim];
    }
  }
}

// Reads the units of a page's 16 keys and 16 values.
STOKER_INLINE void read_units(float* key_units, float* value_units, const uint16_t* keys) {
  auto unit = [](Words exponents) STOKER_INLINE_LAMBDA {
    const Vec power = Vec(exponents << 23);
    return fma(power, Vec{}, power);  // turns infinity into NaN
  };
  UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
    Words exponents = {};
    UNROLLED_FOR (int pair = 0; pair < kUnitDims / 2; ++pair) {
      exponents |= (Bfloat16::pairs(keys, pair, vec) & 0x30003) << 2 * pair;
    }
    store(key_units + vec * kLanes, unit(exponents));
    store(value_units + vec * kLanes, unit(exponents >> 16));
  }
}

}  // namespace STOKER_MODULE
