// The element formats of weights and of the KV cache.
//
// Every matrix, the KV cache included, is stored as blocks of 16 inputs by 16 outputs. The outputs
// lie side by side, so each SIMD lane owns one output and adds its terms in input order. A turn is
// one multiply instruction's share of a block: one input, or two with a bfloat16 dot product.
//
// A format says how one block is stored and multiplied, through these members:
//
//   Stored, index(input, output)   the element type, and an element's place in the block
//   encode, decode                 conversion of one element from and to float
//   Operand, store_operand         the type in which activations are multiplied
//   kTurns                         the turns in a block
//   weights, operand, madd         the two registers of one turn, and their multiply-add
//   kGain                          the factor that `weights` leaves out (see Float8)
#pragma once

#include "simd/vec.h"

namespace STOKER_MODULE {

constexpr int kSide = 16;                  // inputs, and outputs, in a block
constexpr int kSideVecs = kSide / kLanes;  // registers that hold a block's 16 outputs

// The first three are "plain": they need no scales. Matrices of the others are described in
// kernels/layouts/scaled.h and trellis.h. A KV cache is plain or Float8.
enum class Dtype {
  kFloat32,
  kBfloat16,
  kFloat16,
  kFloat8,
  kInt8,
  kInt6,
  kInt5,
  kInt4,
  kInt3,
  kInt2,
  kFp4,  // This and the next are indices of 4 bits into a table.
  kIq4,
  kTrellis
};

constexpr bool is_plain(Dtype dtype) { return dtype < Dtype::kFloat8; }
constexpr int element_bytes(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : is_plain(dtype) ? 2 : 1;
}

// The base of the formats that multiply in fp32.
struct FloatOperands {
  using Operand = float;
  static constexpr int kTurns = kSide;
  static constexpr float kGain = 1;
  static STOKER_INLINE void store_operand(float* to, Vec value) { store(to, value); }
  static float operand_value(float operand) { return operand; }
  static STOKER_INLINE Vec operand(const float* row, int turn) { return splat(row[turn]); }
  static STOKER_INLINE Vec madd(Vec a, Vec w, Vec sum) { return fma(a, w, sum); }
};

struct Float32 : FloatOperands {
  using Stored = float;
  static constexpr int index(int input, int output) { return input * kSide + output; }
  static float encode(float value) { return value; }
  static float decode(float value) { return value; }
  static STOKER_INLINE Vec weights(const float* block, int turn, int vec) {
    return load(block + index(turn, vec * kLanes));
  }
};

struct Float16 : FloatOperands {
  using Stored = uint16_t;
  static constexpr int index(int input, int output) { return input * kSide + output; }

  static uint16_t encode(float value) {
    uint32_t bits = std::bit_cast<uint32_t>(value);
    uint32_t sign = bits >> 16 & 0x8000;
    float size = std::fabs(value);
    if (!(size < 65520)) {
      return sign | (std::isnan(value) ? 0x7E00 : 0x7C00);
    }
    if (size < 0x1p-14f) {
      return sign | uint32_t(std::nearbyint(size * 0x1p24f));
    }
    bits = (bits & 0x7FFFFFFF) - (112u << 23);
    return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
  }

  // Scaling by 2^112 rebiases the exponent and normalises subnormals in one step.
  template <class Floats, class Bits>
  static STOKER_INLINE Floats widen(Bits half) {
    Bits size = (half & 0x7FFF) << 13;
    Bits finite = std::bit_cast<Bits>(std::bit_cast<Floats>(size) * 0x1p112f);
    Bits wide = size >= 0x0F800000 ? size | 0x7F800000 : finite;
    return std::bit_cast<Floats>(wide | (half & 0x8000) << 16);
  }
  static float decode(uint16_t half) { return widen<float, uint32_t>(half); }

  static STOKER_INLINE Vec decode(Halves halves) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(__m128i(halves));
#elif defined(__aarch64__)
    return vcvt_f32_f16(float16x4_t(halves));
#else
    return widen<Vec>(__builtin_convertvector(halves, Words));
#endif
  }

  static STOKER_INLINE Vec weights(const uint16_t* block, int turn, int vec) {
    return decode(load<Halves>(block + index(turn, vec * kLanes)));
  }
};

// FP8 (e4m3). Shifted left by seven bits, a byte is a float16 of 1/256 its value, subnormals
// included. `read` returns that smaller value, and its caller multiplies by `kGain` once.
struct Float8 : FloatOperands {
  using Stored = uint8_t;
  static constexpr float kGain = 256;
  static constexpr float kLargest = 448;
  static constexpr int index(int input, int output) { return input * kSide + output; }

  // Saturates, where a cast would give NaN.
  static uint8_t encode(float value) {
    uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 0x80;
    float size = std::min(kLargest, std::fabs(value));
    uint32_t bits = std::bit_cast<uint32_t>(size) - (120u << 23);
    uint32_t subnormal = std::bit_cast<uint32_t>(size + 0x1p14f) & 15;  // in units of 2^-9
    return sign | (size < 0x1p-6f ? subnormal : (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20);
  }

  static STOKER_INLINE Vec read(const uint8_t* bytes) {
#if defined(__AVX512F__)
    Halves wide = Halves(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#elif defined(__AVX2__)
    Halves wide = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(bytes))));
#else
    using Signed = int8_t __attribute__((vector_size(kLanes)));
    Halves wide = __builtin_convertvector(load<Signed>(bytes), Halves);
#endif
    return Float16::decode(wide << 7 & 0xBF80);
  }

  static STOKER_INLINE Vec weights(const uint8_t* block, int turn, int vec) {
    return read(block + index(turn, vec * kLanes));
  }
};

// The storage of bfloat16. Two neighbouring inputs share a 32-bit word. A dot-product instruction
// takes that shape directly, and elsewhere a shift and a mask widen it to fp32.
struct Bfloat16Pairs {
  using Stored = uint16_t;
  static constexpr int index(int input, int output) {
    return (input / 2 * kSide + output) * 2 + input % 2;
  }
  static uint16_t encode(float value) {
    uint32_t bits = std::bit_cast<uint32_t>(value);
    return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  static float decode(uint16_t value) { return std::bit_cast<float>(uint32_t(value) << 16); }
  static STOKER_INLINE Words pairs(const uint16_t* block, int pair, int vec) {
    return load<Words>(block + index(2 * pair, vec * kLanes));
  }
};

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
struct Bfloat16 : Bfloat16Pairs {
  using Operand = uint16_t;
  static constexpr int kTurns = kSide / 2;
  static constexpr float kGain = 1;
  static STOKER_INLINE void store_operand(uint16_t* to, Vec value) {
#if defined(__AVX512BF16__)
    store(to, _mm512_cvtneps_pbh(value));
#else
    store(to, vcvt_bf16_f32(value));
#endif
  }
  static float operand_value(uint16_t operand) { return decode(operand); }
  static STOKER_INLINE Words widen(Words pairs, int) { return pairs; }
  static STOKER_INLINE Words operand(const uint16_t* row, int turn) {
    return Words{} + load<uint32_t>(row + 2 * turn);
  }
  static STOKER_INLINE Words weights(const uint16_t* block, int turn, int vec) {
    return pairs(block, turn, vec);
  }
  static STOKER_INLINE Vec madd(Words a, Words w, Vec sum) {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(a));
#else
    return vbfdotq_f32(sum, vreinterpretq_bf16_u32(w), vreinterpretq_bf16_u32(a));
#endif
  }
};
#else
struct Bfloat16 : Bfloat16Pairs, FloatOperands {
  static STOKER_INLINE Vec widen(Words pairs, int turn) {
    return Vec(turn % 2 ? pairs & 0xFFFF0000 : pairs << 16);
  }
  static STOKER_INLINE Vec weights(const uint16_t* block, int turn, int vec) {
    return widen(pairs(block, turn / 2, vec), turn);
  }
};
#endif

constexpr int kBlockSize = kSide * kSide;  // elements

// Calls `work` with a value of the format that `dtype` names.
template <class Work>
STOKER_INLINE auto with_format(Dtype dtype, Work work) {
  if (dtype == Dtype::kBfloat16) {
    return work(Bfloat16{});
  }
  if (dtype == Dtype::kFloat16) {
    return work(Float16{});
  }
  return work(Float32{});
}

// Does what `with_format` does, and also accepts Float8.
template <class Work>
STOKER_INLINE auto with_cache_format(Dtype dtype, Work work) {
  return dtype == Dtype::kFloat8 ? work(Float8{}) : with_format(dtype, work);
}

inline size_t block_bytes(Dtype dtype) { return kBlockSize * element_bytes(dtype); }

}  // namespace STOKER_MODULE
