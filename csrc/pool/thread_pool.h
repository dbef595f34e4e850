// The threads that run the kernels' jobs.
//
// The calling thread publishes a job and works on it too. Each thread runs its own share of the
// tasks, reports them, and then steals from its team. It turns to the other teams only if the job
// goes on. A thread with nothing left spins briefly, and then sleeps. A job ends when its tasks are
// done, not when every thread has arrived, so a thread that the OS has descheduled delays nobody
// unless it is inside a task. If a task throws, as when memory runs out, the other tasks still run,
// and the caller then gets the exception.
//
// A decode runs hundreds of short jobs a token, so what counts is how often a cache line moves
// between cores. Publishing writes one line, whatever the number of threads. Nothing is reset
// between jobs: claims carry their job's number, and the counts of finished tasks only grow.
//
// There are no fences, which ThreadSanitizer does not understand. It checks this file in
// tests/ops/native/test_races.py.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>

#include "pool/nodes.h"
#include "pool/spin.h"
#include "pool/teams.h"

namespace STOKER_MODULE {

class ThreadPool : public NodePool {
 public:
  // The caller is the first thread of the first cluster. Jobs are numbered after `last_job`.
  explicit ThreadPool(const std::vector<Cluster>& clusters, uint32_t last_job = 0)
      : NodePool(int(thread_speeds(clusters).size()), count_nodes(clusters)),
        shares_(thread_speeds(clusters)),
        teams_(form_teams(clusters)),
        claims_(threads()),
        progress_(teams_.size()),
        last_job_(last_job) {
    const Notice none{last_job, 0, false, false};
    notice_ = none;
    for (Claims& claims : claims_) {
      claims.latest = Claimed{last_job, 0};
    }
    for (Progress& progress : progress_) {
      progress.drained_job = last_job;
    }
    try {
      for (int team = 0; team < int(teams_.size()); ++team) {
        const int first = teams_[team].first_thread;
        for (int thread = std::max(1, first); thread < first + teams_[team].size; ++thread) {
          background_threads_.emplace_back([=, this] { thread_loop({thread, team}, none); });
        }
      }
    } catch (...) {  // A container may limit the number of threads.
      stop();
      throw;
    }
  }

  ~ThreadPool() override { stop(); }

  const Shares& shares() const { return shares_; }

  // Calls work(thread) on that very thread, for each of them. The caller is thread 0.
  template <class Work>
  void on_every_thread(const Work& work) {
    const Job job{shares_.threads(), false, &work, [](const void* erased, int thread, int) {
                    (*static_cast<const Work*>(erased))(thread);
                  }};
    drain_share({0, 0}, 0, publish(job, /*allows_stealing=*/false));
    wait_for_tasks();
  }

  // Runs a job of one empty task for each thread, in which the caller steals nothing. It passes
  // through every step of a real job, and so takes as long as a barrier does.
  void call_roll() {
    drain_share({0, 0}, 0,
                publish({shares_.threads(), false, nullptr, [](const void*, int, int) {}}));
    wait_for_tasks();
  }

 protected:
  void run(const Job& job) override {
    if (job.tasks <= 1 || background_threads_.empty()) {
      if (job.tasks > 0) {
        job.call(job.work, 0, job.tasks);
      }
      return;
    }
    if (last_job_ % kJobsPerRefresh == kJobsPerRefresh - 1) {
      call_roll();
    }
    // The other threads read the job's closure from the caller's stack. This gap keeps the frames
    // that the caller writes meanwhile out of its cache lines, which saves a tenth of a barrier.
    volatile char gap[2 * kApart];
    gap[0] = 0;
    share_out(job);
    gap[1] = gap[0];
  }

 private:
  // Job numbers wrap round, so two can be compared only while they are less than 2^31 apart. Once
  // in this many jobs, a roll call brings all the claims up to date.
  static constexpr uint32_t kJobsPerRefresh = 1 << 20;
  // How long a thread waits for the job to end before it looks at other teams. A balanced job ends
  // sooner, and taking a task from afar costs about as much in cache misses.
  static constexpr auto kPatience = std::chrono::microseconds(2);
  // Processors fetch cache lines in pairs, so data of different writers lies two lines apart.
  static constexpr int kApart = 128;

  // What a thread needs to claim tasks. It is one atomic word, so that a thread that was
  // descheduled can never mix one job's number with another's size.
  struct alignas(8) Notice {
    uint32_t job, tasks : 30, in_ranges : 1, allows_stealing : 1;
  };
  // How many of a share's tasks have been claimed. In any later job, that is none yet.
  struct alignas(8) Claimed {
    uint32_t job;
    int tasks;
  };
  struct alignas(kApart) Claims {
    std::atomic<Claimed> latest;
    std::atomic<bool> unread = false;

    // Thieves read this line at the end of every job. Any store returns it to the owner's cache,
    // so that the next job's first claim does not wait for that.
    void take_back() { unread.store(true, std::memory_order_relaxed); }
  };
  struct Progress {
    // The tasks that the team's background threads have finished, in all jobs, modulo 2^32.
    alignas(kApart) std::atomic<uint32_t> finished = 0;
    // A job in which all the team's tasks have been claimed. It saves others from looking.
    alignas(kApart) std::atomic<uint32_t> drained_job;
  };
  struct Member {
    int thread, team;
  };

  __attribute__((noinline)) void share_out(const Job& job) {
    take_part({0, 0}, publish(job), [&] { return is_done(); });
    wait_for_tasks();
  }

  Notice publish(const Job& job, bool allows_stealing = true) {
    const Notice notice{++last_job_, uint32_t(job.tasks), job.in_ranges, allows_stealing};
    tasks_owed_ += job.tasks;
    claims_[0].take_back();
    work_.store(job.work, std::memory_order_relaxed);
    call_ = job.call;
    notice_.store(notice, std::memory_order_release);
    // This is an update, so a thread that is falling asleep either sees the notice or is counted.
    if (sleepers_.fetch_add(0, std::memory_order_acq_rel)) {
      wake();
    }
    return notice;
  }

  bool is_done() const {
    uint32_t finished = 0;
    for (const Progress& progress : progress_) {
      finished += progress.finished.load(std::memory_order_acquire);
    }
    return finished == tasks_owed_;
  }

  void wait_for_tasks() {
    for (int spins = 1; !is_done(); ++spins) {
      claims_[0].take_back();
      spin_pause(spins);
    }
    if (failure_) {
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
  }

  // Runs tasks until all have been claimed, or `is_over()` says that the job has ended.
  void take_part(Member member, Notice notice, const auto& is_over) {
    drain_team(member, member.team, notice);
    const std::vector<int>& others = teams_[member.team].others;
    if (others.empty()) {
      return;
    }
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!is_over() && std::chrono::steady_clock::now() < deadline) {
      spin_pause(1);
    }
    for (int team : others) {
      if (is_over()) {
        return;
      }
      if (teams_[team].first_thread < int(notice.tasks) && !is_drained(team, notice)) {
        drain_team(member, team, notice);
      }
    }
  }

  bool is_drained(int team, Notice notice) const {
    return progress_[team].drained_job.load(std::memory_order_relaxed) == notice.job;
  }

  // Visits each of a team's shares. In its own team, a thread starts with its own.
  void drain_team(Member member, int index, Notice notice) {
    const Team& team = teams_[index];
    const int start = member.thread - teams_[member.team].first_thread;
    auto owner_at = [&](int step) { return team.first_thread + (start + step) % team.size; };
    drain_share(member, owner_at(0), notice);
    // The lines that are read next are in other cores' caches, and this overlaps their misses.
    for (int step = 1; step < team.size; ++step) {
      __builtin_prefetch(&claims_[owner_at(step)]);
    }
    if (!member.thread) {
      __builtin_prefetch(&progress_[0].finished);
    }
    for (int step = 1; step < team.size; ++step) {
      drain_share(member, owner_at(step), notice);
    }
    if (teams_.size() > 1 && team.first_thread < int(notice.tasks) && !is_drained(index, notice)) {
      progress_[index].drained_job.store(notice.job, std::memory_order_relaxed);
    }
  }

  // Claims and runs a share's tasks until it has none left, and reports them.
  //
  // A job cannot end while it has an unclaimed task. So a claim that succeeds proves that the job
  // is still the current one, and only then is its function called.
  void drain_share(Member member, int owner, Notice notice) {
    const Share share = shares_.of(owner, notice.tasks, notice.in_ranges);
    if (!share.size) {
      return;
    }
    std::atomic<Claimed>& latest = claims_[owner].latest;
    uint32_t finished = 0;
    for (Claimed seen = latest.load(std::memory_order_relaxed);;) {
      const int32_t age = int32_t(notice.job - seen.job);
      const int begin = age ? 0 : seen.tasks;
      if (age < 0 || begin == share.size) {
        break;
      }
      const int count = shares_.claim_size(member.thread, share.size - begin, notice.in_ranges);
      const Claimed claimed{notice.job, begin + count};
      if (!latest.compare_exchange_weak(seen, claimed, std::memory_order_relaxed)) {
        continue;
      }
      run_tasks(share.task(begin), count);
      finished += count;
      if (claimed.tasks == share.size) {
        break;
      }
      seen = latest.load(std::memory_order_relaxed);
    }
    if (!member.thread) {
      tasks_owed_ -= finished;
    } else if (finished) {
      progress_[member.team].finished.fetch_add(finished, std::memory_order_release);
    }
  }

  void run_tasks(int first, int count) {
    try {
      call_(work_.load(std::memory_order_relaxed), first, first + count);
    } catch (...) {
      std::lock_guard lock(mutex_);
      failure_ = std::current_exception();
    }
  }

  void thread_loop(Member member, Notice notice) {
    auto has_news = [&] { return notice_.load().job != notice.job || stopping_; };
    while (true) {
      wait_until(has_news, claims_[member.thread]);
      if (stopping_) {
        return;
      }
      notice = notice_;
      if (!notice.allows_stealing) {
        drain_share(member, member.thread, notice);
      } else if (teams_[member.team].first_thread < int(notice.tasks)) {
        // The closure and the claim are both in other cores' caches, and this overlaps the misses.
        __builtin_prefetch(work_.load(std::memory_order_relaxed));
        take_part(member, notice, has_news);
      }
    }
  }

  void wait_until(const auto& has_news, Claims& own) {
    // The clock is first read once the wait has lasted a while, which most do not.
    std::chrono::steady_clock::time_point sleep_time{};
    for (int spins = 1; !has_news(); ++spins) {
      own.take_back();
      if (!spin_pause(spins)) {
        continue;
      }
      const auto now = std::chrono::steady_clock::now();
      if (sleep_time == decltype(sleep_time){}) {
        sleep_time = now + kSpinTime;
      } else if (now >= sleep_time) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        wake_up_.wait(lock, has_news);
        --sleepers_;
      }
    }
  }

  void wake() {
    std::lock_guard lock(mutex_);
    wake_up_.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake();
    for (std::thread& thread : background_threads_) {
      thread.join();
    }
  }

  // These do not change while jobs run.
  const Shares shares_;
  const std::vector<Team> teams_;
  std::vector<Claims> claims_;      // for each thread's share
  std::vector<Progress> progress_;  // for each team
  std::vector<std::thread> background_threads_;
  std::atomic<bool> stopping_ = false;

  // The line that idle threads watch.
  alignas(kApart) std::atomic<Notice> notice_;
  std::atomic<const void*> work_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;

  // Only the caller uses these.
  alignas(kApart) uint32_t last_job_;
  uint32_t tasks_owed_ = 0;  // what the teams' counts will add up to when the job is done

  alignas(kApart) std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_up_;
  std::exception_ptr failure_;  // of a task in the current job
};

}  // namespace STOKER_MODULE
