// The thread pool, and scratch memory for its threads.
//
// A job is one parallel loop, and its iterations are tasks. The calling thread publishes a job and
// works on it too. Each thread starts on its own share of the tasks, and then steals from the other
// shares. A thread with nothing left spins briefly, and then sleeps. A job ends when its tasks are
// done, not when every thread has arrived, so a thread that the OS has descheduled delays nobody
// unless it is inside a task.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd/vec.h"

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

class Pool {
 public:
  explicit Pool(int threads) : shares_(std::max(1, threads)) {
    for (int thread = 1; thread < threads; ++thread) {
      background_threads_.emplace_back([this, thread] { thread_loop(thread); });
    }
  }

  ~Pool() {
    stopping_ = true;
    wake();
    for (std::thread& thread : background_threads_) {
      thread.join();
    }
  }

  int threads() const { return int(shares_.size()); }

  // Calls work(task) for tasks of uneven cost, which are claimed one at a time, roughly in order.
  template <class Work>
  void for_each(int tasks, const Work& work) {
    run(tasks, false, [&](int share, int begin, int end) {
      for (int at = begin; at < end; ++at) {
        work(share + at * num_shares(tasks));
      }
    });
  }

  // Calls work(begin, end) for tasks of similar cost. A thread's ranges are consecutive, so that it
  // reads memory sequentially, and shrink to single tasks, so that the threads finish together.
  template <class Work>
  void for_ranges(int tasks, const Work& work) {
    run(tasks, true, [&](int share, int begin, int end) {
      const int count = num_shares(tasks);
      const int first = share * (tasks / count) + std::min(share, tasks % count);
      work(first + begin, first + end);
    });
  }

 private:
  struct alignas(64) Share {
    // Twice the number of unclaimed tasks, plus 1 if they are claimed in ranges.
    std::atomic<int64_t> unclaimed = 0;
  };

  int num_shares(int tasks) const { return std::min(tasks, threads()); }
  int share_size(int share) const { return ceil_div(tasks_ - share, threads()); }

  // Calls work(share, begin, end), where tasks are counted within their share.
  template <class Work>
  void run(int tasks, bool in_ranges, const Work& work) {
    if (num_shares(tasks) <= 1) {
      if (tasks > 0) {
        work(0, 0, tasks);
      }
      return;
    }
    work_ = &work;
    call_ = [](const void* job, int share, int begin, int end) {
      (*static_cast<const Work*>(job))(share, begin, end);
    };
    tasks_ = tasks;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int share = 0; share < num_shares(tasks); ++share) {
      shares_[share].unclaimed.store(int64_t(share_size(share)) << 1 | in_ranges,
                                     std::memory_order_release);
    }
    // After this fence, a thread that is falling asleep either sees its share or is counted in
    // `sleepers_`.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (sleepers_) {
      wake();
    }
    claim_and_run(0);
    for (int spins = 1; unfinished_.load(std::memory_order_acquire); ++spins) {
      spin_pause(spins);
    }
  }

  // Claims and runs tasks until no share has any left.
  //
  // A claim's size follows from the atomic word alone, and the job is read only after the claim. So
  // a thread that last looked during an earlier job still makes a valid claim on this one.
  void claim_and_run(int own) {
    int done = 0;
    for (int visited = 0; visited < threads(); ++visited) {
      const int share = (own + visited) % threads();
      std::atomic<int64_t>& word = shares_[share].unclaimed;
      for (int64_t unclaimed = word.load(std::memory_order_relaxed); unclaimed >> 1;) {
        int left = int(unclaimed >> 1);
        int taken = unclaimed & 1 ? ceil_div(left, 2) : 1;
        if (!word.compare_exchange_weak(unclaimed, unclaimed - 2 * int64_t(taken))) {
          continue;
        }
        const int begin = share_size(share) - left;
        call_(work_, share, begin, begin + taken);
        done += taken;
        unclaimed = word.load(std::memory_order_relaxed);
      }
    }
    if (done) {
      unfinished_.fetch_sub(done, std::memory_order_release);
    }
  }

  void thread_loop(int own) {
    auto should_wake = [&] { return shares_[own].unclaimed >> 1 || stopping_; };
    while (!stopping_) {
      claim_and_run(own);
      auto sleep_time = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 1; !should_wake(); ++spins) {
        if (!spin_pause(spins) || std::chrono::steady_clock::now() < sleep_time) {
          continue;
        }
        std::unique_lock lock(mutex_);
        ++sleepers_;
        // Any wake-up sends the thread back to spinning, even one that brings it no task. Otherwise
        // every small job would pay to wake it.
        if (!should_wake()) {
          wake_up_.wait(lock);
        }
        --sleepers_;
        break;
      }
    }
  }

  void wake() {
    std::lock_guard lock(mutex_);
    wake_up_.notify_all();
  }

  std::vector<Share> shares_;
  alignas(64) const void* work_ = nullptr;
  void (*call_)(const void*, int, int, int) = nullptr;
  int tasks_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable wake_up_;
  std::vector<std::thread> background_threads_;
};

// Working memory that is aligned to a cache line and only grows. Growing discards the contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_.size()) {
      lines_ = std::vector<Line>(lines);
    }
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace STOKER_MODULE
