// How a thread waits for another without sleeping.
#pragma once

#include <chrono>
#include <thread>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace STOKER_MODULE {

// How long an idle thread spins before it sleeps. This is longer than the Python work between two
// steps, so a busy server never pays for a wake-up.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Pauses within a spin loop. Every 512th spin yields the core to another process, such as the
// front, and returns true.
inline bool spin_pause(int spins) {
#if defined(__SSE2__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (spins % 512) {
    return false;
  }
  std::this_thread::yield();
  return true;
}

}  // namespace STOKER_MODULE
