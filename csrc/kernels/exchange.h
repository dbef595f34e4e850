// Collectives among the ranks of one machine, through memory that they all map.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// One rank's view of the memory, which starts as zeros. In each round every rank posts some rows to
// a box of its own and reads everyone's. Boxes alternate: by the time that a rank comes back to
// one, all the others have posted the round between, and so have finished reading it.
class Mailboxes {
 public:
  static constexpr int kBoxFloats = 1 << 19;

  // `asleep` is a byte that tells another process when this rank has been waiting for a while.
  Mailboxes(void* memory, int rank, int size, uint8_t* asleep)
      : rank(rank), size(size), desks_(static_cast<Desk*>(memory)), asleep_(asleep) {}

  static size_t bytes(int size) { return size * sizeof(Desk); }
  float* box(int owner, int rounds_ahead = 0) const {
    return desks_[owner].boxes[(round_ + rounds_ahead) % 2];
  }

  // Posts this rank's next box, and waits until all have.
  void meet() {
    Desk& own = desks_[rank];
    own.posted = ++round_;
    if (own.sleepers) futex(own.posted, FUTEX_WAKE, INT_MAX);
    for (int peer = 0; peer < size; ++peer) await(desks_[peer]);
  }

  const int rank, size;

 private:
  struct Desk {
    alignas(64) std::atomic<uint32_t> posted, sleepers;
    alignas(64) float boxes[2][kBoxFloats];
  };

  static void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
    syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
  }

  void await(Desk& peer) const {
    const uint32_t behind = round_ - 1;
    const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; peer.posted == behind; ++spins) {
      if (!relax(spins) || std::chrono::steady_clock::now() < give_up) continue;
      ++peer.sleepers, *asleep_ = 1;
      futex(peer.posted, FUTEX_WAIT, behind);
      --peer.sleepers, *asleep_ = 0;
    }
  }

  Desk* desks_;
  uint8_t* asleep_;
  uint32_t round_ = 0;
};

// stoker/parallel/group.py says what this computes.
inline void exchange(Pool& pool, int rows, Mailboxes& mail, Rows<float> out, Rows<const float> x,
                     bool scatter, bool summed) {
  const int width = scatter ? x.width / mail.size : x.width, skip = scatter ? mail.rank * width : 0;
  const int most = Mailboxes::kBoxFloats / x.width;
  for (int first = 0; first < rows; first += most) {
    const int count = std::min(most, rows - first);
    for_rows(pool, count, x.width, [&](int row) {
      std::copy_n(x[first + row], x.width, mail.box(mail.rank, 1) + row * x.width);
    });
    mail.meet();
    for_rows(pool, count, mail.size * width, [&](int row) {
      for (int peer = 0; peer < mail.size; ++peer) {
        const float* __restrict from = mail.box(peer) + row * x.width + skip;
        float* __restrict to = out[first + row] + (summed ? 0 : peer * width);
        if (summed && peer)
          for (int at = 0; at < width; ++at) to[at] += from[at];
        else
          std::copy_n(from, width, to);
      }
    });
  }
}

}  // namespace STOKER_MODULE
