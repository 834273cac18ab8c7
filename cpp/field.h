// Sequential tree-reweighted message passing (TRW-S; Kolmogorov, 2006). It proposes plans, and bounds their cost.
//
// It needs costs that each involve two variables. A value with several readers therefore gets a
// variable of its own, a hub: the one sharding that it is brought to, and that each reader starts
// from. That is close to the exact cost, by which `Plan` judges every proposal.
#pragma once

#include <array>
#include <deque>
#include <tuple>

#include "problem.h"

namespace hlopass {

class Field {
 public:
  explicit Field(Problem& problem);

  // Passes messages forward and back. Returns a lower bound on the cost.
  double Sweep();

  // Picks labels in order, each the best given the earlier ones and the messages of the later ones.
  Ints Propose();

  // A proposal in which one node has a given label. That breaks ties which the messages leave standing.
  Ints ProposeWith(int node, int label, double reward);

  // For each node, its `count` most promising labels.
  std::vector<Ints> Favourites(size_t count);

 private:
  // The distinct shardings that one slot of a variable can have, and which of them each label gives.
  struct Domain {
    int shardings;
    Ints index;
  };

  // One end of an edge.
  struct End {
    int variable;
    const Domain* domain;
    Doubles message;  // what the other end last sent here, by sharding
  };

  // For each end of an edge, the costs with a row for each of its shardings.
  using Matrix = std::array<Doubles, 2>;

  struct Edge {
    End ends[2];  // the maker and the reader
    const Matrix* costs;
    double weight;
  };

  struct Variable {
    int node;  // -1 for a hub
    Doubles costs;
    std::vector<std::pair<Edge*, int>> edges;  // and which end is this variable
    double share = 1;                          // of its belief, for each chain through it
    int label = 0;
  };

  int AddVariable(int node, Doubles costs, double trips);
  std::vector<Port> DistinctReaders(const Port& source);
  Domain MakeDomain(const Ints& by_label);
  const Domain* DomainOf(const Port& port);
  const Domain* HubDomain(const Port& source, const std::vector<Port>& readers);
  void AddEdge(End from, End to, int value);
  void Believe(const Variable& variable);
  double Send(int at, bool forward);

  Problem& problem_;
  std::vector<Variable> variables_;
  std::deque<Edge> edges_;
  Numbering<Ints> sharding_sets_;
  std::map<std::pair<int, int>, Domain> domains_;  // by menu and slot; a hub's by -1 and its set
  std::map<std::tuple<int, int, double, double>, Matrix> matrices_;
  Doubles belief_, least_;
};

}  // namespace hlopass
