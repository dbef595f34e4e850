// Uses the emulated AMX as its argument says: rightly, or in a way that hardware would not allow.
#include <string>
#include <thread>

#include "amx.h"

int main(int, char** words) {
  const std::string how = words[1];
  emulated_amx::Config config = {.palette = 1};
  for (int tile = 0; tile < 3; ++tile) {
    config.rows[tile] = 16;
    config.row_bytes[tile] = 64;
  }
  config.rows[0] += how == "17 rows";
  config.rows[2] -= how == "unequal depths";
  config.reserved[3] = how == "a reserved byte";
  if (how != "no permission") {
    syscall(SYS_arch_prctl, 0x1023, 18);
  }
  _tile_loadconfig(&config);
  if (how == "another thread") {
    std::thread([] { _tile_zero(0); }).join();
  }

  // The products of the first output are 2^24, 1, -2^24 and 1. One chain in that order gives 1.
  // Those of the second are 2^24 times a subnormal, and zeros.
  uint16_t left[16][32] = {{0x4B80, 0x3F80, 0xCB80, 0x3F80}};
  uint16_t right[16][32] = {{0x3F80, 0x3F80, 0x0040}, {0x3F80, 0x3F80}};
  float sums[16][16];
  _tile_loadd(1, left, 64);
  _tile_loadd(2, right, 64);
  _tile_dpbf16ps(0, 1, how == "one tile twice" ? 1 : 2);
  _tile_stored(how == "an unconfigured tile" ? 3 : 0, sums, 64);
  std::printf("%g %g\n", sums[0][0], sums[0][1]);
}
