// AVX-VNNI's two dot products in plain C++, for a processor that has only AVX2.
#pragma once

#include <immintrin.h>

#include <cstdint>

template <class A, class B>
__m256i emulated_dot(__m256i sums, __m256i a, __m256i b) {
  typedef A As __attribute__((vector_size(32)));
  typedef B Bs __attribute__((vector_size(32)));
  __v8su out = __v8su(sums);
  for (unsigned at = 0; at < 32 / sizeof(A); ++at) {
    out[at * sizeof(A) / 4] += As(a)[at] * Bs(b)[at];
  }
  return __m256i(out);
}

#define __AVXVNNI__ 1
#define _mm256_dpbusd_avx_epi32 emulated_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated_dot<int16_t, int16_t>
