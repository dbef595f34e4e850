// Runs many small jobs on pools of several shapes, and fails unless each task ran exactly once.
//
// The tasks read and write plain memory that the caller writes and reads between jobs. So under
// ThreadSanitizer any ordering that the pool fails to provide is reported as a race.
//
// Usage: stress_pool JOBS_PER_POOL
#include <cstdio>
#include <cstdlib>
#include <random>

#include "pool/thread_pool.h"

using namespace STOKER_MODULE;

namespace {

void check(bool holds, const char* what) {
  if (!holds) {
    std::fprintf(stderr, "failed: %s\n", what);
    std::_Exit(1);
  }
}

// Returns the number of tasks that threads other than the caller ran.
int run_random_job(Pool& pool, std::minstd_rand& random) {
  const int tasks = int(random() % (random() % 2 ? pool.threads() + 2 : 5 * pool.threads()));
  const int input = int(random() % 1000) + 1;
  const int yields_every = int(random() % 30) + 1;  // so that threads meet even on one core
  const std::thread::id caller = std::this_thread::get_id();
  std::vector<int> sums(tasks), by_others(tasks);
  auto run_task = [&](int task) {
    if (task % yields_every == 0) {
      std::this_thread::yield();
    }
    sums.at(task) += input;
    by_others[task] = std::this_thread::get_id() != caller;
  };
  if (random() % 2) {
    pool.for_each(tasks, run_task);
  } else {
    pool.for_ranges(tasks, [&](int begin, int end) {
      for (int task = begin; task < end; ++task) {
        run_task(task);
      }
    });
  }
  check(std::ranges::count(sums, input) == tasks, "each task runs once");
  return int(std::ranges::count(by_others, 1));
}

void check_every_thread_is_reached(ThreadPool& pool) {
  std::vector<std::thread::id> ids(pool.threads());
  pool.on_every_thread([&](int thread) { ids[thread] = std::this_thread::get_id(); });
  check(ids[0] == std::this_thread::get_id(), "the caller is thread 0");
  std::ranges::sort(ids);
  check(std::ranges::adjacent_find(ids) == ids.end(), "each thread runs its own task");
}

// One task lasts until all the others are done, so the rest of its share has to be stolen.
void check_a_stuck_thread_is_relieved(Pool& pool, int stuck_task) {
  const int tasks = 3 * pool.threads();
  std::atomic<int> done = 0;
  pool.for_each(tasks, [&](int task) {
    while (task == stuck_task && done < tasks - 1) {
      std::this_thread::yield();
    }
    ++done;
  });
}

// The caller hears of a failure on any thread, but only once no task is running.
void check_a_failure_is_passed_on(ThreadPool& pool, int failing_thread) {
  std::vector<int> runs(pool.threads());
  try {
    pool.on_every_thread([&](int thread) {
      ++runs[thread];
      if (thread == failing_thread) {
        throw std::bad_alloc();
      }
    });
    check(false, "a task's exception reaches the caller");
  } catch (const std::bad_alloc&) {
    check(std::ranges::count(runs, 1) == pool.threads(), "the other tasks still run");
  }
}

void stress(const std::vector<Cluster>& clusters, int jobs) {
  // The jobs' numbers wrap round halfway, which is also when the claims are refreshed.
  ThreadPool pool(clusters, uint32_t(-jobs / 2));
  std::minstd_rand random(pool.threads());
  int by_others = 0;
  for (int job = 0; job < jobs; ++job) {
    by_others += run_random_job(pool, random);
    if (job % 16 == 0) {  // The next job finds the threads spinning, falling asleep or asleep.
      std::this_thread::sleep_for(kSpinTime * (random() % 9) / 4);
      check_every_thread_is_reached(pool);
      check_a_stuck_thread_is_relieved(pool, int(random() % pool.threads()));
      check_a_failure_is_passed_on(pool, job / 16 % pool.threads());
    }
  }
  check(by_others > 0, "the other threads take part");
}

}  // namespace

int main(int, char** arguments) {
  const int jobs = std::atoi(arguments[1]);
  stress({{2}}, 10 * jobs);
  stress({{3}}, 4 * jobs);
  stress({{1, 0}, {1, 1}, {1, 0}}, 4 * jobs);  // Every theft is from another team.
  stress({{6, 0}, {9, 0, 512}, {2, 0, 1}}, jobs);
  stress({{32, 0}, {32, 1}}, jobs);
  std::puts("passed");
}
