#include "search.h"

#include <algorithm>

#include "field.h"
#include "plan.h"

namespace hlopass {
namespace {

// The fractions are of the stake: the cost, less the work that every plan has.
constexpr int kMaxSweeps = 200;
constexpr int kSweepsPerProposal = 3;
constexpr double kTight = 2e-3;      // a gap to the bound that is not worth closing
constexpr double kFreeWork = 1.5e6;  // labels x sweeps. Messages are slow to settle around a loop, so wait that long.
constexpr int kPatience = 3;         // after that: proposals in a row that make no progress
constexpr double kProgress = 3e-4;   // a saving that counts
constexpr double kRise = 0.02;       // a rise of the bound that counts
constexpr int kFewLabels = 500;      // in the whole graph: each then gets a proposal of its own

}  // namespace

Found Search(Problem& problem, const Ints& start, size_t favourites) {
  Plan best(problem, start);
  Field field(problem);
  double labels = 0, bound = 0, unavoidable = 0;
  for (int node = 0; node < problem.graph.nodes(); ++node) {
    const Doubles& seconds = problem.menu(node).seconds;
    labels += seconds.size();
    unavoidable += problem.node_trips[node] * *std::min_element(seconds.begin(), seconds.end());
  }
  auto stake = [&] { return best.Seconds() - unavoidable; };
  auto is_tight = [&] { return best.Seconds() - bound <= kTight * stake(); };
  for (int sweeps = 0, idle = 0; sweeps < kMaxSweeps && (idle < kPatience || sweeps * labels < kFreeWork);) {
    double before = bound;
    do bound = field.Sweep();
    while (++sweeps % kSweepsPerProposal);
    double saved = best.Fuse(field.Propose()), seconds = stake();
    if (is_tight()) break;
    idle = saved > kProgress * seconds || bound - before > kRise * seconds ? 0 : idle + 1;
  }
  std::vector<Ints> ranked = favourites ? field.Favourites(favourites) : std::vector<Ints>();
  for (int node = 0; node < problem.graph.nodes() && labels <= kFewLabels && !is_tight(); ++node) {
    for (int label = 0; label < problem.labels(node); ++label) {
      Plan other(problem, field.ProposeWith(node, label, best.Seconds()));
      other.Polish();
      best.Fuse(other.labels());
    }
  }
  best.Polish();
  return {best.labels(), bound, ranked};
}

}  // namespace hlopass
