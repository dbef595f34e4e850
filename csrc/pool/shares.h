// How a job's tasks are divided among the threads, before any are stolen.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace STOKER_MODULE {

// The speed of the machine's fastest cores, on the scale of Linux's `cpu_capacity`.
constexpr int kFullSpeed = 1024;

// One thread's tasks: `size` of them, from `first` on, that are `stride` apart.
struct Share {
  int first, stride, size;

  int task(int index) const { return first + index * stride; }
};

class Shares {
 public:
  explicit Shares(const std::vector<int>& speeds) : speed_before_{0} {
    for (int speed : speeds) {
      speed_before_.push_back(speed_before_.back() + speed);
    }
  }

  int threads() const { return int(speed_before_.size()) - 1; }

  // Tasks that are claimed one at a time are dealt out in turn, and so are those of a job that has
  // too few for all the threads. Ranges are cut in proportion to the threads' speeds. The threads
  // of a NUMA node thus get the same fraction of every matrix, which can lie in their own memory.
  Share of(int thread, int tasks, bool in_ranges) const {
    if (!in_ranges || tasks <= threads()) {
      return {thread, threads(), thread < tasks ? (tasks - 1 - thread) / threads() + 1 : 0};
    }
    const int first = cut(thread, tasks);
    return {first, 1, cut(thread + 1, tasks) - first};
  }

  // Returns how many of the tasks that are `left` in a share this thread claims at once. That is
  // half of them on a fast core, and on a slow one as many as it can do in the same time.
  int claim_size(int thread, int left, bool in_ranges) const {
    const int64_t speed = speed_before_[thread + 1] - speed_before_[thread];
    return in_ranges ? int((left * speed + 2 * kFullSpeed - 1) / (2 * kFullSpeed)) : 1;
  }

  // Returns where a thread's part begins, if `count` things are cut in proportion to speed.
  int cut(int thread, int count) const {
    const int64_t total = speed_before_.back();
    return int((count * speed_before_[thread] + total - 1) / total);
  }

 private:
  std::vector<int64_t> speed_before_;  // the sum of the speeds of all earlier threads
};

}  // namespace STOKER_MODULE
