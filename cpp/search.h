// Finds cheap plans by taking the best parts of a `Field`'s proposals.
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

Found Search(Problem& problem, const Ints& start, size_t favourites);

}  // namespace hlopass
