#include "plan.h"

#include <algorithm>
#include <stdexcept>

namespace hlopass {
namespace {

constexpr double kNoise = 1e-11;  // a relative saving this small may be rounding error
constexpr int kPolishRounds = 8;

void Count(std::vector<std::pair<int, int>>& counts, int sharding, int change) {
  auto at = std::lower_bound(counts.begin(), counts.end(), std::make_pair(sharding, 0));
  if (at == counts.end() || at->first != sharding) at = counts.insert(at, {sharding, 0});
  if ((at->second += change) == 0) counts.erase(at);
}

}  // namespace

Plan::Plan(Problem& problem, Ints labels)
    : problem_(problem), graph_(problem.graph), labels_(std::move(labels)), wanted_(graph_.values()) {
  for (int node = 0; node < graph_.nodes(); ++node) {
    if (labels_.at(node) < 0 || labels_[node] >= problem_.labels(node)) throw std::out_of_range("no such label");
  }
  for (int value = 0; value < graph_.values(); ++value) {
    for (const Port& use : graph_.readers[value]) Count(wanted_[value], problem_.sharding(use, labels_[use.node]), 1);
    prices_.push_back(Price(value));
  }
}

Ints Plan::Targets(int value) const {
  const Port& source = graph_.source[value];
  int own = problem_.sharding(source, labels_[source.node]);
  Ints targets;
  for (auto [sharding, uses] : wanted_[value]) {
    if (sharding != own) targets.push_back(sharding);
  }
  return targets;
}

double Plan::Price(int value) const {
  const Port& source = graph_.source[value];
  int own = problem_.sharding(source, labels_[source.node]);
  const auto& wanted = wanted_[value];
  double once = wanted.size() == 1 ? problem_.Reshard(problem_.value_bytes[value], own, wanted[0].first)
                                   : problem_.Tree(value, own, Targets(value));
  double rent = problem_.Rent(value, own);
  for (auto [sharding, uses] : wanted) rent += sharding == own ? 0 : problem_.CopyRent(value, sharding);
  return problem_.value_trips[value] * once + rent;
}

double Plan::Seconds() const {
  double total = 0;
  for (int node = 0; node < graph_.nodes(); ++node) {
    total += problem_.node_trips[node] * problem_.menu(node).seconds[labels_[node]];
  }
  for (double price : prices_) total += price;
  return total;
}

std::vector<std::tuple<int, int, int>> Plan::Detours() const {
  std::vector<std::tuple<int, int, int>> detours;
  for (const Port& source : graph_.source) {
    int own = problem_.sharding(source, labels_[source.node]);
    Ints targets = Targets(source.value), parents;
    problem_.Tree(source.value, own, targets, &parents);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (parents[i] != own) detours.emplace_back(source.value, targets[i], parents[i]);
    }
  }
  return detours;
}

void Plan::Relabel(int node, int label) {
  for (const Port& port : graph_.ports[node]) {
    const Port& source = graph_.source[port.value];
    int before = problem_.sharding(port, labels_[node]), after = problem_.sharding(port, label);
    if (before == after || (source.node == node && source.slot == port.slot)) continue;
    Count(wanted_[port.value], before, -1);
    Count(wanted_[port.value], after, 1);
  }
  labels_[node] = label;
}

// Gives `nodes` these labels if that is cheaper, and returns the seconds saved.
double Plan::Try(const Ints& nodes, const Ints& labels) {
  static thread_local Ints old, values;
  static thread_local Doubles prices;
  old.clear(), values.clear(), prices.clear();
  double before = 0, after = 0;
  for (size_t i = 0; i < nodes.size(); ++i) {
    int node = nodes[i];
    before += problem_.node_trips[node] * problem_.menu(node).seconds[labels_[node]];
    after += problem_.node_trips[node] * problem_.menu(node).seconds[labels[i]];
    old.push_back(labels_[node]);
    Relabel(node, labels[i]);
    for (const Port& port : graph_.ports[node]) values.push_back(port.value);
  }
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
  for (int value : values) {
    before += prices_[value];
    after += prices.emplace_back(Price(value));
  }
  if (after < before * (1 - kNoise)) {
    for (size_t i = 0; i < values.size(); ++i) prices_[values[i]] = prices[i];
    return before - after;
  }
  for (size_t i = 0; i < nodes.size(); ++i) Relabel(nodes[i], old[i]);
  return 0;
}

double Plan::Fuse(const Ints& other) {
  std::vector<bool> is_seen(graph_.nodes());
  double saved = 0;
  for (int start = 0; start < graph_.nodes(); ++start) {
    Ints patch, labels;
    auto reach = [&](int node) {
      if (is_seen[node] || other[node] == labels_[node]) return;
      is_seen[node] = true;
      patch.push_back(node), labels.push_back(other[node]);
    };
    reach(start);
    for (size_t at = 0; at < patch.size(); ++at) {
      int node = patch[at];
      for (const Port& port : graph_.ports[node]) {
        int source = graph_.source[port.value].node;
        reach(source);
        // Readers gain together by sharing a reshard. A value with very many would join every patch into one.
        if (source != node && graph_.readers[port.value].size() > 8) continue;
        for (const Port& reader : graph_.readers[port.value]) reach(reader.node);
      }
    }
    if (!patch.empty()) saved += Try(patch, labels);
  }
  return saved;
}

void Plan::Polish() {
  std::vector<bool> is_stale(graph_.nodes(), true);
  Ints node(1), label(1);
  for (int round = 0; round < kPolishRounds; ++round) {
    for (node[0] = 0; node[0] < graph_.nodes(); ++node[0]) {
      if (!is_stale[node[0]]) continue;
      int before = labels_[node[0]];
      for (label[0] = 0; label[0] < problem_.labels(node[0]); ++label[0]) {
        if (label[0] != before) Try(node, label);
      }
      for (const Port& port : graph_.ports[node[0]]) {
        if (labels_[node[0]] == before) break;
        is_stale[graph_.source[port.value].node] = true;
        for (const Port& reader : graph_.readers[port.value]) is_stale[reader.node] = true;
      }
      is_stale[node[0]] = false;
    }
  }
}

}  // namespace hlopass
