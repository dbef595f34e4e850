// Finds which builds of the kernels this processor can run. CMakeLists.txt has their flags.
#pragma once

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace STOKER_MODULE {

// Returns the builds' names, fastest first. Not all of them need be installed.
inline std::vector<const char*> instruction_sets() {
  std::vector<const char*> names;
  auto offer = [&](const char* name, bool runs) {
    if (runs) {
      names.push_back(name);
    }
  };
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool avx512_bf16 = avx512_vnni && __builtin_cpu_supports("avx512bf16");
  // Older compilers have no names for the later features, so those are read from CPUID's leaf 7.
  constexpr unsigned kAmx = 1 << 22 | 1 << 24 | 1 << 25;  // BF16, TILE and INT8, in EDX
  constexpr unsigned kAvxVnni = 1 << 4;                   // in EAX of subleaf 1
  unsigned eax, ebx, ecx, edx;
  const bool amx = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmx) == kAmx;
  const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnni);
  offer("amx", avx512_bf16 && amx);
  offer("avx512_bf16", avx512_bf16);
  offer("avx512_vnni", avx512_vnni);
  offer("avx512", avx512);
  offer("avx_vnni", avx2 && avx_vnni);
  offer("avx2", avx2);
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM and HWCAP2_BF16, which older headers lack
  constexpr unsigned long kBf16 = 1 << 14;
  const bool dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  const bool i8mm = dot && (getauxval(AT_HWCAP2) & kI8mm);
  const bool bf16 = dot && (getauxval(AT_HWCAP2) & kBf16);
  offer("neon_i8mm_bf16", i8mm && bf16);
  offer("neon_bf16", bf16);
  offer("neon_i8mm", i8mm);
  offer("neon_dot", dot);
#endif
  offer("portable", true);
  return names;
}

}  // namespace STOKER_MODULE
