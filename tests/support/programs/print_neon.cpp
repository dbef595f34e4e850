// Prints what NEON's arithmetic intrinsics give for random finite operands. It is compiled both for
// Arm and against the emulation, and the two must print the same.
#include <arm_neon.h>

#include <cstdio>
#include <random>

std::mt19937 generator;

uint32x4_t any_words() {
  return uint32x4_t{uint32_t(generator()), uint32_t(generator()), uint32_t(generator()),
                    uint32_t(generator())};
}

// Each word is a float, and also a pair of bfloat16, of either sign. They are near one, or else so
// small that they or their products are subnormal.
uint32x4_t any_floats(int round) {
  const uint32_t exponents[] = {0x3C003C00, 0x1E001E00, 0};
  return (any_words() & 0x83FF83FF) | exponents[round % 3];
}

template <class V>
void print(const char* name, V value) {
  std::printf("%s ", name);
  for (size_t at = 0; at < sizeof value; ++at) {
    std::printf("%02x", reinterpret_cast<const uint8_t*>(&value)[at]);
  }
  std::printf("\n");
}

int main() {
  for (int round = 0; round < 900; ++round) {
    const uint32x4_t a = any_words(), b = any_words(), c = any_words() >> 2;
    print("sdot", vdotq_s32(int32x4_t(c), int8x16_t(a), int8x16_t(b)));
    print("smmla", vmmlaq_s32(int32x4_t(c), int8x16_t(a), int8x16_t(b)));
    print("ummla", vmmlaq_u32(c, uint8x16_t(a), uint8x16_t(b)));
    print("usmmla", vusmmlaq_s32(int32x4_t(c), uint8x16_t(a), int8x16_t(b)));
    print("smlal", vmlal_s16(int32x4_t(c), vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b))));
    print("smlal2", vmlal_high_s16(int32x4_t(c), int16x8_t(a), int16x8_t(b)));
    print("addp", vpaddq_s32(int32x4_t(c), int32x4_t(a >> 2)));
    print("tbl", vqtbl1q_u8(uint8x16_t(a), uint8x16_t(b) & 31));
    const uint32x4_t x = any_floats(round), y = any_floats(round / 3), z = any_floats(round / 9);
    print("fmla", vfmaq_f32(float32x4_t(z), float32x4_t(x), float32x4_t(y)));
    print("bfcvtn", vcvt_bf16_f32(float32x4_t(x)));
    print("bfdot",
          vbfdotq_f32(float32x4_t(z), vreinterpretq_bf16_u32(x), vreinterpretq_bf16_u32(y)));
  }
}
