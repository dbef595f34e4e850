// The thread pool. The calling thread publishes a job and works on it too. Each thread has a share
// of the tasks, and takes from the others' when its own is done; with none left it spins briefly,
// and then sleeps. A job ends when its tasks are done, not when every thread has shown up, so a
// thread that the system has set aside holds nobody back unless it is inside a task.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd/vec.h"

namespace STOKER_MODULE {

// Longer than the Python work between two steps, so that a busy server never pays for a wake-up.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Pauses, and now and then lets another process, such as the HTTP front, have the core.
inline bool relax(int spins) {
#if defined(__SSE2__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  if (spins % 512) return false;
  std::this_thread::yield();
  return true;
}

class Pool {
 public:
  explicit Pool(int threads) : shares_(std::max(1, threads)) {
    for (int helper = 1; helper < threads; ++helper)
      helpers_.emplace_back([this, helper] { serve(helper); });
  }

  ~Pool() {
    stopping_ = true;
    wake();
    for (std::thread& helper : helpers_) helper.join();
  }

  int threads() const { return int(shares_.size()); }

  // Calls work(task) for tasks of uneven cost, which are claimed one at a time, roughly in order.
  template <class Work>
  void for_each(int tasks, const Work& work) {
    run(tasks, false, [&](int share, int begin, int end) {
      for (int at = begin; at < end; ++at) work(share + at * sharers(tasks));
    });
  }

  // Calls work(begin, end) for tasks of like cost. A thread's ranges follow one another, so that
  // memory streams, and shrink to single tasks, so that the threads finish together.
  template <class Work>
  void for_ranges(int tasks, const Work& work) {
    run(tasks, true, [&](int share, int begin, int end) {
      const int count = sharers(tasks);
      const int first = share * (tasks / count) + std::min(share, tasks % count);
      work(first + begin, first + end);
    });
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> offer = 0;  // unclaimed tasks * 2 + in_ranges
  };

  int sharers(int tasks) const { return std::min(tasks, threads()); }
  int share_size(int share) const { return ceil_div(tasks_ - share, threads()); }

  // Calls work(share, begin, end), where tasks are counted within their share.
  template <class Work>
  void run(int tasks, bool in_ranges, const Work& work) {
    if (sharers(tasks) <= 1) {
      if (tasks > 0) work(0, 0, tasks);
      return;
    }
    work_ = &work;
    call_ = [](const void* job, int share, int begin, int end) {
      (*static_cast<const Work*>(job))(share, begin, end);
    };
    tasks_ = tasks;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int share = 0; share < sharers(tasks); ++share)
      shares_[share].offer.store(int64_t(share_size(share)) << 1 | in_ranges,
                                 std::memory_order_release);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // a sleeper sees its offer, or is seen
    if (sleepers_) wake();
    work_on_offers(0);
    for (int spins = 1; unfinished_.load(std::memory_order_acquire); ++spins) relax(spins);
  }

  // A claim's size follows from the claimed word alone, and the job is read only after the claim.
  // So a thread that last looked during an earlier job still makes a valid claim on this one.
  void work_on_offers(int own) {
    int done = 0;
    for (int turn = 0; turn < threads(); ++turn) {
      const int share = (own + turn) % threads();
      std::atomic<int64_t>& word = shares_[share].offer;
      for (int64_t offer = word.load(std::memory_order_relaxed); offer >> 1;) {
        int left = int(offer >> 1), taken = offer & 1 ? ceil_div(left, 2) : 1;
        if (!word.compare_exchange_weak(offer, offer - 2 * int64_t(taken))) continue;
        const int begin = share_size(share) - left;
        call_(work_, share, begin, begin + taken);
        done += taken;
        offer = word.load(std::memory_order_relaxed);
      }
    }
    if (done) unfinished_.fetch_sub(done, std::memory_order_release);
  }

  void serve(int own) {
    auto called = [&] { return shares_[own].offer >> 1 || stopping_; };
    while (!stopping_) {
      work_on_offers(own);
      auto give_up = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 1; !called(); ++spins) {
        if (!relax(spins) || std::chrono::steady_clock::now() < give_up) continue;
        std::unique_lock lock(mutex_);
        ++sleepers_;
        if (!called()) alarm_.wait(lock);  // any wake-up ends it, or each small job would wake it
        --sleepers_;
        break;
      }
    }
  }

  void wake() {
    std::lock_guard lock(mutex_);
    alarm_.notify_all();
  }

  std::vector<Share> shares_;
  alignas(64) const void* work_ = nullptr;
  void (*call_)(const void*, int, int, int) = nullptr;
  int tasks_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::vector<std::thread> helpers_;
};

// Cache-line aligned working memory that only grows. Contents last until it has to grow.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace STOKER_MODULE
