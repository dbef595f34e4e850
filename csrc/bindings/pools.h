// Offers the thread pool to Python.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "bindings/arrays.h"
#include "pool/recording.h"

namespace STOKER_MODULE {

// Each cluster is given as its threads, its node and its speed.
inline void make_pool(RecordingPool* memory, const std::vector<std::tuple<int, int, int>>& given) {
  require(!given.empty(), "a pool needs a thread");
  std::vector<Cluster> clusters;
  for (auto [threads, node, speed] : given) {
    require(threads > 0, "a cluster needs a thread");
    require(speed > 0 && speed <= kFullSpeed, "a speed must be from 1 to 1024");
    clusters.push_back({threads, node, speed});
  }
  new (memory) RecordingPool(clusters);
}

// Returns the seconds that a barrier takes: a job in which every thread runs one empty task.
inline double time_jobs(RecordingPool& pool, int count) {
  require(count > 0, "at least one job must be timed");
  const auto start = std::chrono::steady_clock::now();
  for (int job = 0; job < count; ++job) {
    pool.call_roll();
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

// Returns the OS's number for each thread, with which it can be pinned.
inline std::vector<long> thread_ids(RecordingPool& pool) {
  std::vector<long> ids(pool.shares().threads());
  pool.on_every_thread([&](int thread) { ids[thread] = syscall(SYS_gettid); });
  return ids;
}

inline nb::list stop_recording(RecordingPool& pool) {
  nb::list launches;
  for (const RecordingPool::LaunchCost& launch : pool.stop_recording()) {
    nb::list jobs;
    for (const RecordingPool::JobCost& job : launch.jobs) {
      nb::list claims;
      for (const RecordingPool::ClaimCost& claim : job.claims) {
        claims.append(nb::make_tuple(claim.share, claim.begin, claim.end, claim.time));
      }
      jobs.append(nb::make_tuple(job.tasks, job.in_ranges, job.serial_time, claims));
    }
    launches.append(nb::make_tuple(launch.time, jobs));
  }
  return launches;
}

inline void bind_pools(nb::module_& module) {
  nb::class_<Pool>(module, "BasePool").def("threads", &Pool::threads);
  nb::class_<RecordingPool, Pool>(module, "Pool")
      .def("__init__", make_pool)
      .def("__init__",
           [](RecordingPool* memory, int threads) {
             make_pool(memory, {{std::max(1, threads), 0, kFullSpeed}});
           })
      .def("thread_ids", thread_ids)
      .def("time_jobs", time_jobs, nb::call_guard<nb::gil_scoped_release>())
      .def("start_recording",
           [](RecordingPool& pool, int threads) {
             require(threads > 0, "a pool needs a thread");
             pool.start_recording(threads);
           })
      .def("stop_recording", stop_recording);
}

}  // namespace STOKER_MODULE
