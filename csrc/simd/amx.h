// Intel's AMX has eight tile registers, each of up to 16 rows of 64 bytes. One instruction adds the
// product of two of them to a third. Every kernel gives the registers the same roles:
//
//   0 to 3   sums       [rows][16 outputs], of 32 bits each
//   4, 5     operands   [rows][inputs]
//   6, 7     weights    [turns][16 outputs], each a word of 2 or 4 neighbouring inputs
//
// The last is how blocks and unpacked levels lie in memory anyway. Registers are named by literal
// numbers, because GCC's intrinsics paste them into the assembly.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "simd/vec.h"

namespace STOKER_MODULE {

constexpr int kAmxRows = 16;
constexpr int kAmxRowBytes = 64;
constexpr int kAmxBytes = kAmxRows * kAmxRowBytes;

// Asks Linux to let this process use the tile registers, which otherwise raise SIGILL. Returns 0 or
// an errno. Linux refuses if a thread's alternate signal stack has no room for them.
inline int request_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) ? errno : 0;
}

// GCC 12's intrinsics do not tell the compiler which memory they read. This must stand between
// ordinary stores and the tile instruction that reads them, and again before they are overwritten.
STOKER_INLINE void amx_fence(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }

// Shapes this thread's registers for `rows` rows, with `depth` bytes of operands in each.
inline void configure_amx(int rows, int depth) {
  struct alignas(64) Config {
    uint8_t palette = 0, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };
  Config wanted{.palette = 1}, current;
  for (int tile = 0; tile < 8; ++tile) {
    wanted.row_bytes[tile] = tile == 4 || tile == 5 ? depth : kAmxRowBytes;
    wanted.rows[tile] = tile < 6 ? rows : depth / 4;
  }
  // Loading a configuration takes 200 cycles, and reading it a tenth of that. It is read and not
  // remembered, because another library on this thread, such as torch's oneDNN, may change it.
  amx_fence(&current);
  _tile_storeconfig(&current);
  amx_fence(&current);
  if (std::memcmp(&current, &wanted, sizeof wanted)) {
    amx_fence(&wanted);
    _tile_loadconfig(&wanted);
    amx_fence(&wanted);
  }
}

}  // namespace STOKER_MODULE
