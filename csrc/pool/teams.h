// Groups a pool's threads into teams of neighbours, which steal from each other first and count
// their finished tasks together.
#pragma once

#include <algorithm>
#include <vector>

#include "pool/shares.h"

namespace STOKER_MODULE {

// A run of threads on cores that are alike and near each other, such as those round one L3 cache.
struct Cluster {
  int threads, node = 0, speed = kFullSpeed;
};

struct Team {
  int first_thread, size, node;
  std::vector<int> others;  // the other teams, nearest first
};

// The members of a team update one counter in turn, and the caller reads every team's. Eight makes
// both chains short at 64 threads, and is the number of cores that share an L3 cache on an EPYC.
constexpr int kMaxTeamSize = 8;

inline std::vector<Team> form_teams(const std::vector<Cluster>& clusters) {
  std::vector<Team> teams;
  int first_thread = 0;
  for (const Cluster& cluster : clusters) {
    int left = cluster.threads;
    for (int count = (left + kMaxTeamSize - 1) / kMaxTeamSize; count > 0; --count) {
      const int size = (left + count - 1) / count;
      teams.push_back({first_thread, size, cluster.node, {}});
      first_thread += size;
      left -= size;
    }
  }
  // Each team starts with the one after it, so that thieves do not all meet at the same share.
  const int count = int(teams.size());
  for (int own = 0; own < count; ++own) {
    std::vector<int>& others = teams[own].others;
    for (int step = 1; step < count; ++step) {
      others.push_back((own + step) % count);
    }
    std::stable_partition(others.begin(), others.end(),
                          [&](int other) { return teams[other].node == teams[own].node; });
  }
  return teams;
}

// The clusters of a node are next to each other.
inline int count_nodes(const std::vector<Cluster>& clusters) {
  int nodes = 1;
  for (size_t index = 1; index < clusters.size(); ++index) {
    nodes += clusters[index].node != clusters[index - 1].node;
  }
  return nodes;
}

inline std::vector<int> thread_speeds(const std::vector<Cluster>& clusters) {
  std::vector<int> speeds;
  for (const Cluster& cluster : clusters) {
    speeds.insert(speeds.end(), cluster.threads, cluster.speed);
  }
  return speeds;
}

}  // namespace STOKER_MODULE
