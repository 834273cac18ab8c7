#include "field.h"

#include <algorithm>
#include <numeric>

namespace hlopass {

constexpr int kSweepsWithLabel = 4;

Field::Field(Problem& problem) : problem_(problem) {
  const Graph& graph = problem.graph;
  std::vector<std::vector<Port>> readers(graph.values());
  Ints variable_of(graph.nodes()), hub_of(graph.values(), -1);
  for (int node = 0; node < graph.nodes(); ++node) {
    variable_of[node] = AddVariable(node, problem.menu(node).seconds, problem.node_trips[node]);
    for (const Port& port : graph.ports[node]) {
      const Port& source = graph.source[port.value];
      if (source.node != node || source.slot != port.slot) continue;
      for (int label = 0; label < problem.labels(node); ++label) {
        variables_[variable_of[node]].costs[label] += problem.Rent(port.value, problem.sharding(port, label));
      }
      readers[port.value] = DistinctReaders(source);
      if (readers[port.value].size() > 1) hub_of[port.value] = AddVariable(-1, {}, 0);
    }
  }
  for (const Port& source : graph.source) {
    End from{variable_of[source.node], DomainOf(source), {}};
    if (int hub = hub_of[source.value]; hub >= 0) {
      End middle{hub, HubDomain(source, readers[source.value]), {}};
      variables_[hub].costs.resize(middle.domain->index.size());
      AddEdge(from, middle, source.value);
      from = middle;
    }
    for (const Port& use : readers[source.value]) AddEdge(from, {variable_of[use.node], DomainOf(use), {}}, use.value);
  }
  for (size_t at = 0; at < variables_.size(); ++at) {
    int later = 0, all = static_cast<int>(variables_[at].edges.size());
    for (auto [edge, side] : variables_[at].edges) later += edge->ends[1 - side].variable > static_cast<int>(at);
    variables_[at].share = 1.0 / std::max({later, all - later, 1});
  }
}

double Field::Sweep() {
  int count = static_cast<int>(variables_.size());
  double bound = 0;
  for (int at = 0; at < count; ++at) Send(at, true);
  for (int at = count - 1; at >= 0; --at) bound += Send(at, false);
  return bound;
}

Ints Field::ProposeWith(int node, int label, double reward) {
  auto variable = std::find_if(variables_.begin(), variables_.end(), [&](const Variable& v) { return v.node == node; });
  double &cost = variable->costs[label], kept = cost;
  cost -= reward;
  for (int sweep = 0; sweep < kSweepsWithLabel; ++sweep) Sweep();
  Ints labels = Propose();
  cost = kept;
  return labels;
}

std::vector<Ints> Field::Favourites(size_t count) {
  std::vector<Ints> favourites;
  for (const Variable& variable : variables_) {
    if (variable.node < 0) continue;
    Believe(variable);
    Ints& labels = favourites.emplace_back(belief_.size());
    std::iota(labels.begin(), labels.end(), 0);
    std::stable_sort(labels.begin(), labels.end(), [&](int a, int b) { return belief_[a] < belief_[b]; });
    labels.resize(std::min(count, labels.size()));
  }
  return favourites;
}

Ints Field::Propose() {
  Ints labels(problem_.graph.nodes());
  for (size_t at = 0; at < variables_.size(); ++at) {
    Variable& variable = variables_[at];
    belief_ = variable.costs;
    for (auto [edge, side] : variable.edges) {
      const End &own = edge->ends[side], &other = edge->ends[1 - side];
      size_t fixed = other.domain->index[variables_[other.variable].label];
      const double* row = &(*edge->costs)[1 - side][fixed * own.message.size()];
      bool is_later = other.variable > static_cast<int>(at);
      for (size_t label = 0; label < belief_.size(); ++label) {
        size_t index = own.domain->index[label];
        belief_[label] += is_later ? own.message[index] : edge->weight * row[index];
      }
    }
    variable.label = static_cast<int>(std::min_element(belief_.begin(), belief_.end()) - belief_.begin());
    if (variable.node >= 0) labels[variable.node] = variable.label;
  }
  return labels;
}

int Field::AddVariable(int node, Doubles costs, double trips) {
  for (double& cost : costs) cost *= trips;
  variables_.push_back({node, std::move(costs), {}});
  return static_cast<int>(variables_.size()) - 1;
}

// Leaves out a loop's state that is passed on unchanged, and the second `x` of `x * x`.
std::vector<Port> Field::DistinctReaders(const Port& source) {
  std::vector<Port> distinct;
  for (const Port& use : problem_.graph.readers[source.value]) {
    bool is_repeat = !distinct.empty() && distinct.back().node == use.node &&
                     DomainOf(use)->shardings == DomainOf(distinct.back())->shardings &&
                     DomainOf(use)->index == DomainOf(distinct.back())->index;
    if (use.node != source.node && !is_repeat) distinct.push_back(use);
  }
  return distinct;
}

Field::Domain Field::MakeDomain(const Ints& by_label) {
  Ints distinct = by_label, index;
  std::sort(distinct.begin(), distinct.end());
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  for (int sharding : by_label) {
    index.push_back(static_cast<int>(std::lower_bound(distinct.begin(), distinct.end(), sharding) - distinct.begin()));
  }
  return {sharding_sets_(distinct), index};
}

const Field::Domain* Field::DomainOf(const Port& port) {
  auto [found, is_new] = domains_.try_emplace({problem_.node_menus[port.node], port.slot});
  if (is_new) {
    Ints by_label;
    for (int label = 0; label < problem_.labels(port.node); ++label) by_label.push_back(problem_.sharding(port, label));
    found->second = MakeDomain(by_label);
  }
  return &found->second;
}

const Field::Domain* Field::HubDomain(const Port& source, const std::vector<Port>& readers) {
  Ints all = sharding_sets_.items[DomainOf(source)->shardings];
  for (const Port& use : readers) {
    int set = DomainOf(use)->shardings;
    all.insert(all.end(), sharding_sets_.items[set].begin(), sharding_sets_.items[set].end());
  }
  std::sort(all.begin(), all.end());
  all.erase(std::unique(all.begin(), all.end()), all.end());
  auto [found, is_new] = domains_.try_emplace({-1, sharding_sets_(all)});
  if (is_new) found->second = MakeDomain(all);
  return &found->second;
}

void Field::AddEdge(End from, End to, int value) {
  const Ints &rows = sharding_sets_.items[from.domain->shardings],
             &columns = sharding_sets_.items[to.domain->shardings];
  double bytes = problem_.value_bytes[value], weight = problem_.value_trips[value];
  Matrix& matrix = matrices_[{from.domain->shardings, to.domain->shardings, bytes, problem_.CopyRent(value) / weight}];
  auto& [costs, transposed] = matrix;
  for (size_t at = costs.size(); at < rows.size() * columns.size(); ++at) {
    int source = rows[at / columns.size()], target = columns[at % columns.size()];
    costs.push_back(
        source == target ? 0 : problem_.Reshard(bytes, source, target) + problem_.CopyRent(value, target) / weight);
  }
  for (size_t at = transposed.size(); at < costs.size(); ++at) {
    transposed.push_back(costs[at % rows.size() * columns.size() + at / rows.size()]);
  }
  if (rows.size() == 1 || columns.size() == 1) {  // one end has no choice, so the cost is the other's alone
    const End& free = rows.size() == 1 ? to : from;
    Doubles& own = variables_[free.variable].costs;
    for (size_t label = 0; label < own.size(); ++label) own[label] += weight * costs[free.domain->index[label]];
    return;
  }
  from.message.resize(rows.size()), to.message.resize(columns.size());
  Edge& edge = edges_.emplace_back(Edge{{from, to}, &matrix, weight});
  variables_[from.variable].edges.emplace_back(&edge, 0);
  variables_[to.variable].edges.emplace_back(&edge, 1);
}

void Field::Believe(const Variable& variable) {
  belief_ = variable.costs;
  for (auto [edge, side] : variable.edges) {
    const End& own = edge->ends[side];
    for (size_t label = 0; label < belief_.size(); ++label) belief_[label] += own.message[own.domain->index[label]];
  }
}

// Returns what was taken off the belief and the messages to make their least entries zero.
double Field::Send(int at, bool forward) {
  const Variable& variable = variables_[at];
  Believe(variable);
  double taken = *std::min_element(belief_.begin(), belief_.end());
  for (double& entry : belief_) entry -= taken;
  for (auto [edge, side] : variable.edges) {
    End &own = edge->ends[side], &other = edge->ends[1 - side];
    if ((other.variable > at) != forward) continue;
    least_.assign(own.message.size(), kNever);
    for (size_t label = 0; label < belief_.size(); ++label) {
      int index = own.domain->index[label];
      least_[index] = std::min(least_[index], variable.share * belief_[label] - own.message[index]);
    }
    Doubles& out = other.message;
    const double *costs = (*edge->costs)[side].data(), weight = edge->weight;
    size_t count = out.size(), best = std::min_element(least_.begin(), least_.end()) - least_.begin();
    for (size_t j = 0; j < count; ++j) out[j] = least_[best] + weight * costs[best * count + j];
    // No cost is negative, so a row that starts above every entry changes none.
    double ceiling = *std::max_element(out.begin(), out.end());
    for (size_t i = 0; i < least_.size(); ++i) {
      const double *row = costs + i * count, base = least_[i];
      if (i == best || base >= ceiling) continue;
      for (size_t j = 0; j < count; ++j) out[j] = std::min(out[j], base + weight * row[j]);
    }
    double floor = *std::min_element(out.begin(), out.end());
    for (double& entry : out) entry -= floor;
    taken += floor;
  }
  return taken;
}

}  // namespace hlopass
