// A pool that can record what its jobs cost, for the model of scaling in benchmarks/.
#pragma once

#include <optional>
#include <utility>

#include "pool/thread_pool.h"

namespace STOKER_MODULE {

// While it records, the pool tells the kernels that it has any number of threads, so that they cut
// their work as they would on a larger machine. The shares then run one at a time, in the claims
// that their owners would make. All times are in nanoseconds.
//
// In a pool of two, the caller runs only its own share, and the second thread runs all the others.
// So the work between jobs finds its core's caches as it would among many threads: they hold its
// code, and lack the other threads' results.
class RecordingPool final : public ThreadPool {
 public:
  struct ClaimCost {
    int share, begin, end;
    int64_t time;
  };
  struct JobCost {
    int tasks;
    bool in_ranges;
    int64_t serial_time;  // since the launch began, or its previous job ended
    std::vector<ClaimCost> claims;
  };
  struct LaunchCost {
    int64_t time = 0;
    std::vector<JobCost> jobs;
  };

  using ThreadPool::ThreadPool;

  void start_recording(int threads) {
    stop_recording();
    num_recordings_ += threads > 2;
    pretended_shares_.emplace(std::vector<int>(threads, kFullSpeed));
    real_threads_ = std::exchange(threads_, threads);
  }

  std::vector<LaunchCost> stop_recording() {
    if (pretended_shares_) {
      threads_ = real_threads_;
    }
    pretended_shares_.reset();
    is_in_launch_ = false;
    return std::exchange(launches_, {});
  }

  void begin_launch() override {
    if (pretended_shares_) {
      is_in_launch_ = true;
      launches_.emplace_back();
      restart_clock();
    }
  }

  void end_launch() override {
    if (is_in_launch_) {
      count_time();
      is_in_launch_ = false;
    }
  }

 private:
  void run(const Job& job) override {
    if (is_in_launch_) {
      record(job);
    } else {
      ThreadPool::run(job);
    }
  }

  void record(const Job& job) {
    if (job.tasks <= 0) {
      return;
    }
    JobCost cost{job.tasks, job.in_ranges, count_time(), {}};
    record_share(job, 0, cost.claims);
    if (const int others = threads() - 1; others > 0 && job.tasks > 1) {
      // The first of these shares finds the caches cold, so each recording begins with another.
      run_on_other_core([&] {
        for (int step = 0; step < others; ++step) {
          record_share(job, 1 + (num_recordings_ + step) % others, cost.claims);
        }
      });
    }
    pretended_thread = 0;
    std::ranges::stable_sort(cost.claims, {}, &ClaimCost::share);
    for (const ClaimCost& claim : cost.claims) {
      launches_.back().time += claim.time;
    }
    launches_.back().jobs.push_back(std::move(cost));
    restart_clock();
  }

  void record_share(const Job& job, int thread, std::vector<ClaimCost>& claims) {
    pretended_thread = thread;
    const Share share = pretended_shares_->of(thread, job.tasks, job.in_ranges);
    for (int index = 0; index < share.size;) {
      const int begin = share.task(index);
      const int count = pretended_shares_->claim_size(thread, share.size - index, job.in_ranges);
      const auto start = std::chrono::steady_clock::now();
      job.call(job.work, begin, begin + count);
      const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start;
      claims.push_back({thread, begin, begin + count, time.count()});
      index += count;
    }
  }

  // Has the second thread of a pool of two call `work`, and waits. Any other pool calls it itself.
  void run_on_other_core(const auto& work) {
    if (real_threads_ != 2) {
      return work();
    }
    on_every_thread([&](int thread) {
      if (thread == 1) {
        work();
      }
    });
  }

  void restart_clock() { start_ = std::chrono::steady_clock::now(); }

  // Adds the time since the clock was restarted to the launch's, and returns it.
  int64_t count_time() {
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start_;
    launches_.back().time += time.count();
    return time.count();
  }

  std::optional<Shares> pretended_shares_;
  int real_threads_ = 0;
  int num_recordings_ = 0;  // for several threads
  bool is_in_launch_ = false;
  std::chrono::steady_clock::time_point start_;
  std::vector<LaunchCost> launches_;
};

}  // namespace STOKER_MODULE
