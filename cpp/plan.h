// A label for each node, with its exact cost, and the moves that lower it.
#pragma once

#include <tuple>

#include "problem.h"

namespace hlopass {

class Plan {
 public:
  Plan(Problem& problem, Ints labels);

  const Ints& labels() const { return labels_; }
  double Seconds() const;

  // The reshards that start from another reshard's result, as (value, target, parent).
  std::vector<std::tuple<int, int, int>> Detours() const;

  // Takes each connected patch in which `other` differs, if that is cheaper. Returns the seconds saved.
  double Fuse(const Ints& other);

  // Changes one node at a time, for as long as that helps.
  void Polish();

 private:
  Ints Targets(int value) const;
  double Price(int value) const;
  void Relabel(int node, int label);
  double Try(const Ints& nodes, const Ints& labels);

  Problem& problem_;
  const Graph& graph_;
  Ints labels_;
  std::vector<std::vector<std::pair<int, int>>> wanted_;  // by value: each sharding, and how many uses want it
  Doubles prices_;                                        // by value
};

}  // namespace hlopass
