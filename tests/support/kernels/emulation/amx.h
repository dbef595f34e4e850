// The AMX instructions that the kernels use, after the operations and exceptions that Intel's
// Software Developer's Manual gives for them. It is included in front of the kernels, and lies on
// AVX-512, whether real or emulated. Whatever would fault on hardware aborts with a message.
#pragma once

#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

namespace emulated_amx {

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// Each thread has its own registers, and starts without a configuration.
struct State {
  Config config;
  Words tiles[8][16];
};
inline thread_local State state = {};
inline std::atomic<bool> is_permitted = false;

inline void require(bool condition, const char* fault) {
  if (!condition) {
    std::fprintf(stderr, "AMX would fault: %s\n", fault);
    std::abort();
  }
}

// Stands in for Linux, which gives the permission to the whole process and to its forks.
template <class... Arguments>
long system_call(long number, Arguments... arguments) {
  if (number != SYS_arch_prctl) {
    return syscall(number, arguments...);
  }
  if constexpr (sizeof...(arguments) == 2) {
    const long words[] = {long(arguments)...};
    is_permitted = is_permitted || (words[0] == 0x1023 && words[1] == 18);
  }
  return 0;
}

// LDTILECFG. It zeroes every tile.
inline void load_config(const void* from) {
  Config config;
  std::memcpy(&config, from, sizeof config);
  require(config.palette <= 1, "there is no such palette");
  state = {};
  if (config.palette == 0) {
    return;
  }
  for (uint8_t byte : config.reserved) {
    require(byte == 0, "a reserved byte is set");
  }
  for (int tile = 0; tile < 16; ++tile) {
    require(config.rows[tile] <= (tile < 8 ? 16 : 0), "a tile has too many rows");
    require(config.row_bytes[tile] <= (tile < 8 ? 64 : 0), "a tile's rows are too long");
    require(!config.rows[tile] == !config.row_bytes[tile], "only one side of a tile is zero");
  }
  state.config = config;
}

// STTILECFG. Without a configuration it gives zeros.
inline void store_config(void* to) { std::memcpy(to, &state.config, sizeof(Config)); }

struct Tile {
  Words* data;
  int rows, words;  // `words` is the length of a row
};

inline Tile use(int tile) {
  State& own = state;
  require(is_permitted, "Linux was not asked for permission");
  require(own.config.palette == 1, "this thread has not configured its tiles");
  require(tile < 8 && own.config.rows[tile], "the tile is not configured");
  require(own.config.row_bytes[tile] % 4 == 0, "a row is not whole words");
  require(own.config.start_row == 0, "the configuration resumes an instruction");
  return {own.tiles[tile], own.config.rows[tile], own.config.row_bytes[tile] / 4};
}

// TILEZERO
inline void zero(int tile) { std::memset(use(tile).data, 0, sizeof(Words[16])); }

// TILELOADD and TILELOADDT1. They touch only the configured bytes, and zero the rest of the tile.
inline void load(int number, const void* from, long stride) {
  zero(number);
  const Tile tile = use(number);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data + row, static_cast<const char*>(from) + row * stride, 4 * tile.words);
  }
}

// TILESTORED
inline void store(int number, void* to, long stride) {
  const Tile tile = use(number);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tile.data + row, 4 * tile.words);
  }
}

// Checks the three tiles of a product, and sets each row of sums to add_row(sums, left's row).
template <class AddRow>
void multiply(int to, int left, int right, AddRow add_row) {
  const Tile sums = use(to), a = use(left), b = use(right);
  require(to != left && to != right && left != right, "a product names one tile twice");
  require(sums.rows == a.rows, "the sums and the left tile differ in rows");
  require(sums.words == b.words, "the sums and the right tile differ in columns");
  require(a.words == b.rows, "the left and right tiles differ in depth");
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  for (int row = 0; row < sums.rows; ++row) {
    sums.data[row] = add_row(sums.data[row], a.data[row], b) & Words(lanes < sums.words);
  }
}

inline Floats flushed(Words bits) {
  return Floats(bits & (Words((bits & 0x7F800000) != 0) | 0x80000000));
}

// TDPBF16PS. The even and the odd inputs each make a chain of fused multiply-adds from zero. The
// two are added together, and then to the sum. Every subnormal, in or out, counts as zero.
inline void dot_bfloat16(int to, int left, int right) {
  multiply(to, left, right, [](Words sums, Words a, const Tile& b) {
    Floats even = {}, odd = {};
    for (int k = 0; k < b.rows; ++k) {
      const Words x = Words{} + a[k], w = b.data[k];
      even = flushed(Words(_mm512_fmadd_ps(flushed(x << 16), flushed(w << 16), even)));
      odd = flushed(Words(_mm512_fmadd_ps(flushed(x & 0xFFFF0000), flushed(w & 0xFFFF0000), odd)));
    }
    return Words(flushed(Words(flushed(sums) + flushed(Words(even + odd)))));
  });
}

// TDPBSUD and TDPBUUD. `Left` is the type of the left tile's bytes, and the right's are unsigned.
template <class Left>
void dot_bytes(int to, int left, int right) {
  multiply(to, left, right, [](Words sums, Words a, const Tile& b) {
    for (int k = 0; k < b.rows; ++k) {
      for (int shift = 0; shift < 32; shift += 8) {
        sums += (b.data[k] >> shift & 0xFF) * uint32_t(Left(a[k] >> shift));
      }
    }
    return sums;
  });
}

}  // namespace emulated_amx

#define __AMX_TILE__ 1
#define __AMX_INT8__ 1
#define __AMX_BF16__ 1
#define syscall emulated_amx::system_call
#define _tile_loadconfig emulated_amx::load_config
#define _tile_storeconfig emulated_amx::store_config
#undef _tile_zero
#define _tile_zero emulated_amx::zero
#undef _tile_loadd
#define _tile_loadd emulated_amx::load
#undef _tile_stream_loadd
#define _tile_stream_loadd emulated_amx::load
#undef _tile_stored
#define _tile_stored emulated_amx::store
#undef _tile_dpbf16ps
#define _tile_dpbf16ps emulated_amx::dot_bfloat16
#undef _tile_dpbsud
#define _tile_dpbsud emulated_amx::dot_bytes<int8_t>
#undef _tile_dpbuud
#define _tile_dpbuud emulated_amx::dot_bytes<uint8_t>
