// Collectives among the ranks of one machine, through shared memory.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "kernels/rows.h"
#include "pool/spin.h"

namespace STOKER_MODULE {

// One rank's view of the shared memory, which starts as zeros. In each round, every rank writes
// some rows to its own mailbox and then reads all the mailboxes. A mailbox alternates between two
// buffers. By the time that a rank reuses one, all the others have posted the round in between, and
// so have finished reading it.
class Mailboxes {
 public:
  static constexpr int kBufferFloats = 1 << 19;

  // `asleep` points to a byte that is 1 while this rank sleeps in wait for another. The front
  // reads it to tell a rank that hangs from one that waits.
  Mailboxes(void* memory, int rank, int size, uint8_t* asleep)
      : rank(rank), size(size), mailboxes_(static_cast<Mailbox*>(memory)), asleep_(asleep) {}

  static size_t bytes(int size) { return size * sizeof(Mailbox); }
  float* buffer(int owner, int rounds_ahead = 0) const {
    return mailboxes_[owner].buffers[(round_ + rounds_ahead) % 2];
  }

  // Publishes this rank's next buffer, and waits until every rank has done the same.
  void post_and_wait() {
    Mailbox& own = mailboxes_[rank];
    own.posted = ++round_;
    if (own.sleepers) {
      futex(own.posted, FUTEX_WAKE, INT_MAX);
    }
    for (int peer = 0; peer < size; ++peer) {
      wait_for(mailboxes_[peer]);
    }
  }

  const int rank, size;

 private:
  struct Mailbox {
    // The owner's latest round, and the number of ranks that sleep until it advances.
    alignas(64) std::atomic<uint32_t> posted, sleepers;
    alignas(64) float buffers[2][kBufferFloats];
  };

  static void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
    syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
  }

  void wait_for(Mailbox& peer) const {
    const uint32_t previous_round = round_ - 1;
    const auto sleep_time = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; peer.posted == previous_round; ++spins) {
      if (!spin_pause(spins) || std::chrono::steady_clock::now() < sleep_time) {
        continue;
      }
      ++peer.sleepers;
      *asleep_ = 1;
      futex(peer.posted, FUTEX_WAIT, previous_round);
      --peer.sleepers;
      *asleep_ = 0;
    }
  }

  Mailbox* mailboxes_;
  uint8_t* asleep_;
  uint32_t round_ = 0;
};

// Runs an all-gather, all-reduce, all-to-all or reduce-scatter. `Group` in stoker/parallel/group.py
// says how `scatter` and `summed` choose among them.
inline void exchange(Pool& pool, int rows, Mailboxes& mail, Rows<float> out, Rows<const float> x,
                     bool scatter, bool summed) {
  const int width = scatter ? x.width / mail.size : x.width;
  const int first_column = scatter ? mail.rank * width : 0;
  const int rows_per_round = Mailboxes::kBufferFloats / x.width;
  for (int first = 0; first < rows; first += rows_per_round) {
    const int count = std::min(rows_per_round, rows - first);
    for_rows(pool, count, x.width, [&](int row) {
      std::copy_n(x[first + row], x.width, mail.buffer(mail.rank, 1) + row * x.width);
    });
    mail.post_and_wait();
    for_rows(pool, count, mail.size * width, [&](int row) {
      for (int peer = 0; peer < mail.size; ++peer) {
        const float* __restrict from = mail.buffer(peer) + row * x.width + first_column;
        float* __restrict to = out[first + row] + (summed ? 0 : peer * width);
        if (summed && peer) {
          for (int at = 0; at < width; ++at) {
            to[at] += from[at];
          }
        } else {
          std::copy_n(from, width, to);
        }
      }
    });
  }
}

}  // namespace STOKER_MODULE
