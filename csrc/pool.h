// The thread pool. The calling thread publishes a job and works on it too; the others claim tasks
// from one atomic word, spin briefly when there are none, and then sleep. A job ends when its
// tasks are done, not when every thread has shown up, so a thread that the system has set aside
// holds nobody back unless it is inside a task.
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
  explicit Pool(int threads) {
    for (int helper = 1; helper < threads; ++helper) helpers_.emplace_back([this] { serve(); });
  }

  ~Pool() {
    stopping_ = true;
    wake();
    for (std::thread& helper : helpers_) helper.join();
  }

  int threads() const { return int(helpers_.size()) + 1; }

  // Calls work(task) for tasks of uneven cost, which are claimed one at a time, in order.
  template <class Work>
  void for_each(int tasks, const Work& work) {
    run(tasks, false, [&](int begin, int end) {
      for (int task = begin; task < end; ++task) work(task);
    });
  }

  // Calls work(begin, end) for tasks of like cost. Ranges start long, so that memory streams, and
  // shrink to single tasks, so that the threads finish together.
  template <class Work>
  void for_ranges(int tasks, const Work& work) {
    run(tasks, true, work);
  }

 private:
  template <class Work>
  void run(int tasks, bool in_ranges, const Work& work) {
    if (tasks <= 1 || helpers_.empty()) {
      if (tasks > 0) work(0, tasks);
      return;
    }
    work_ = &work;
    call_ = [](const void* job, int begin, int end) {
      (*static_cast<const Work*>(job))(begin, end);
    };
    tasks_ = tasks;
    unfinished_.store(tasks, std::memory_order_relaxed);
    offer_ = int64_t(tasks) << 1 | in_ranges;
    if (sleepers_) wake();
    work_on_offer();
    for (int spins = 1; unfinished_.load(std::memory_order_acquire); ++spins) relax(spins);
  }

  // A claim's size follows from the claimed word alone, and the job is read only after the claim.
  // So a thread that last looked during an earlier job still makes a valid claim on this one.
  void work_on_offer() {
    for (int64_t offer = offer_.load(std::memory_order_relaxed); offer >> 1;) {
      int left = int(offer >> 1), taken = offer & 1 ? ceil_div(left, 2 * threads()) : 1;
      if (!offer_.compare_exchange_weak(offer, offer - 2 * int64_t(taken))) continue;
      call_(work_, tasks_ - left, tasks_ - left + taken);
      unfinished_.fetch_sub(taken, std::memory_order_release);
      offer = offer_.load(std::memory_order_relaxed);
    }
  }

  void serve() {
    auto called = [this] { return offer_ >> 1 || stopping_; };
    while (!stopping_) {
      work_on_offer();
      auto give_up = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 1; !called(); ++spins) {
        if (!relax(spins) || std::chrono::steady_clock::now() < give_up) continue;
        std::unique_lock lock(mutex_);
        ++sleepers_;
        alarm_.wait(lock, called);
        --sleepers_;
        break;
      }
    }
  }

  void wake() {
    std::lock_guard lock(mutex_);
    alarm_.notify_all();
  }

  alignas(64) std::atomic<int64_t> offer_ = 0;  // unclaimed tasks * 2 + in_ranges
  const void* work_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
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
