// Finds cheap plans by sequential tree-reweighted message passing (TRW-S; Kolmogorov, 2006).
#pragma once

#include "problem.h"

namespace hlopass {

// Labels that cost no more than `start`. Each sweep takes time linear in the graph.
// `bound` is under the cost of all labels, if each array's readers start from one shared reshard.
struct Found {
  Ints labels;
  double bound;
  std::vector<Ints> favourites;  // by node: its most promising labels, as many as were asked for
};

Found Search(Problem& problem, const Ints& start, int max_sweeps, size_t favourites);

}  // namespace hlopass
