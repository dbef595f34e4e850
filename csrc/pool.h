// The thread pool as the kernels see it, and scratch memory for its threads.
//
// A job is one parallel loop, and its iterations are tasks. pool/thread_pool.h runs the jobs.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "simd/vec.h"

namespace STOKER_MODULE {

// One thread at a time may give a pool jobs, and a task may not start a job of its own.
class Pool {
 public:
  struct Job {
    int tasks;
    bool in_ranges;  // whether a thread may claim several tasks at once
    const void* work;
    void (*call)(const void* work, int begin, int end);
  };

  // While jobs are recorded, one thread stands in for all (see pool/recording.h), and this says for
  // which. A kernel that keeps results for each thread includes it in their key. It is otherwise 0.
  static inline int pretended_thread = 0;

  virtual ~Pool() = default;

  int threads() const { return threads_; }

  // Calls work(task) for tasks of uneven cost, which are claimed one at a time, roughly in order.
  template <class Work>
  void for_each(int tasks, const Work& work) {
    run({tasks, false, &work, [](const void* erased, int begin, int end) {
           for (int task = begin; task < end; ++task) {
             (*static_cast<const Work*>(erased))(task);
           }
         }});
  }

  // Calls work(begin, end) for tasks of similar cost. A thread's ranges are consecutive, so that it
  // reads memory sequentially, and shrink to single tasks, so that the threads finish together.
  template <class Work>
  void for_ranges(int tasks, const Work& work) {
    run({tasks, true, &work, [](const void* erased, int begin, int end) {
           (*static_cast<const Work*>(erased))(begin, end);
         }});
  }

  // These mark where a launch (see tape.h) begins and ends, for a pool that records its jobs.
  virtual void begin_launch() {}
  virtual void end_launch() {}

 protected:
  explicit Pool(int threads) : threads_(threads) {}

  // Returns when every task is done.
  virtual void run(const Job& job) = 0;

  int threads_;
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
