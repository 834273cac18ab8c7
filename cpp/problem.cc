#include "problem.h"

#include <algorithm>
#include <stdexcept>

namespace hlopass {

Problem::Problem(const Graph& graph, std::vector<Menu> menus, Ints node_menus, Doubles node_trips, Doubles value_bytes,
                 Doubles value_trips, Router& router)
    : graph(graph),
      menus(std::move(menus)),
      node_menus(std::move(node_menus)),
      node_trips(std::move(node_trips)),
      value_bytes(std::move(value_bytes)),
      value_trips(std::move(value_trips)),
      router_(router) {
  for (int node = 0; node < graph.nodes(); ++node) {
    const Menu& own = this->menus.at(this->node_menus.at(node));
    for (const Port& port : graph.ports[node]) {
      if (own.shardings.empty() || port.slot >= static_cast<int>(own.shardings[0].size())) {
        throw std::invalid_argument("a rule describes fewer arrays than its op has");
      }
    }
  }
}

// Prim's algorithm would reduce-scatter and then gather where one all-reduce and a slice do, so it is
// run once with each target first.
double Problem::Tree(int value, int source, const Ints& targets, Ints* parents) {
  double bytes = value_bytes[value], least = kNever;
  size_t count = targets.size();
  if (parents) parents->assign(count, source);
  if (count <= 1) return count ? Reshard(bytes, source, targets[0]) : 0;
  for (size_t first = 0; first < count; ++first) {
    Doubles price(count);
    Ints from(count, source);
    std::vector<bool> is_made(count);
    for (size_t i = 0; i < count; ++i) price[i] = Reshard(bytes, source, targets[i]);
    double total = 0;
    for (size_t made = first; made < count;) {
      total += price[made];
      is_made[made] = true;
      size_t next = count;
      for (size_t i = 0; i < count; ++i) {
        if (is_made[i]) continue;
        double onward = Reshard(bytes, targets[made], targets[i]);
        if (onward < price[i]) price[i] = onward, from[i] = targets[made];
        if (next == count || price[i] < price[next]) next = i;
      }
      made = next;
    }
    if (total < least) {
      least = total;
      if (parents) *parents = from;
    }
  }
  return least;
}

Ints Problem::CheapestAround(const Ints& around) {
  Ints chosen(graph.nodes());
  for (int node = 0; node < graph.nodes(); ++node) {
    double least = kNever;
    for (int label = 0; label < labels(node) && labels(node) > 1; ++label) {
      double seconds = node_trips[node] * menu(node).seconds[label];
      for (const Port& port : graph.ports[node]) {
        const Port& source = graph.source[port.value];
        int from = around.at(port.value), to = sharding(port, label);
        if (source.node == node && source.slot == port.slot) std::swap(from, to);
        seconds += value_trips[port.value] * Reshard(value_bytes[port.value], from, to);
      }
      if (seconds < least) least = seconds, chosen[node] = label;
    }
  }
  return chosen;
}

}  // namespace hlopass
