// The choice of one placement for each node, and what a choice costs.
#pragma once

#include "router.h"

namespace hlopass {

// The placements that a node may take. A "label" is an index into them.
struct Menu {
  Doubles seconds;              // by label: the op itself
  std::vector<Ints> shardings;  // by label and slot
};

class Problem {
 public:
  Problem(const Graph& graph, std::vector<Menu> menus, Ints node_menus, Doubles node_trips, Doubles value_bytes,
          Doubles value_trips, Router& router);

  const Menu& menu(int node) const { return menus[node_menus[node]]; }
  int labels(int node) const { return static_cast<int>(menu(node).seconds.size()); }
  int sharding(const Port& port, int label) const { return menu(port.node).shardings[label][port.slot]; }

  // One reshard of an array, once.
  double Reshard(double bytes, int from, int to) { return from == to ? 0 : router_.Seconds(bytes, from, to); }

  // The price of memory: for a value's tile in some sharding, and for a resharded copy of it.
  double Rent(int value, int sharding) const { return rents.empty() ? 0 : rents[value] * router_.Share(sharding); }
  double CopyRent(int value) const { return rents.empty() ? 0 : copy_rents[value]; }
  double CopyRent(int value, int sharding) const { return CopyRent(value) * router_.Share(sharding); }

  // All reshards of a value, once. Each target is made from the source or from another target;
  // `parents`, if given, receives which.
  double Tree(int value, int source, const Ints& targets, Ints* parents = nullptr);

  // For each node, the label that is cheapest if each value has the sharding in `around`.
  Ints CheapestAround(const Ints& around);

  const Graph& graph;
  const std::vector<Menu> menus;
  const Ints node_menus;
  const Doubles node_trips, value_bytes, value_trips;
  Doubles rents, copy_rents;  // by value, for the whole array; empty if memory is free

 private:
  Router& router_;
};

}  // namespace hlopass
