#include "router.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace hlopass {

// Each round of an exchange lists every device in the module. One that lists very many is a last resort.
constexpr double kManyPairs = 1024, kLastResort = 100;

// The most tiles of size `other` that one of size `own` meets.
static int64_t Overlaps(int64_t own, int64_t other) {
  return own && other ? (own + other - 1) / other + (own % other && other % own) : 1;
}

Router::Router(Ints primes, Doubles latencies, Doubles bandwidths, double local_seconds)
    : primes_(std::move(primes)),
      latencies_(std::move(latencies)),
      bandwidths_(std::move(bandwidths)),
      local_seconds_(local_seconds),
      devices_(std::accumulate(primes_.begin(), primes_.end(), 1.0, std::multiplies<>())) {}

int Router::Add(Sharding sharding, Sizes sizes) {
  std::vector<bool> is_used(primes_.size());
  for (char axis : std::accumulate(sharding.dims.begin(), sharding.dims.end(), sharding.partial)) {
    if (is_used.at(axis)) throw std::invalid_argument("a sharding uses a mesh axis twice");
    is_used[axis] = true;
  }
  shares_.push_back(1.0 / Count(std::accumulate(sharding.dims.begin(), sharding.dims.end(), AxisList())));
  shardings_.push_back(std::move(sharding)), sizes_.push_back(std::move(sizes));
  return static_cast<int>(shardings_.size()) - 1;
}

double Router::Seconds(double bytes, int from, int to) {
  if (from == to || bytes == 0) return 0;
  const std::vector<Price>*& prices = by_numbers_[static_cast<uint64_t>(from) << 32 | static_cast<uint32_t>(to)];
  if (!prices) {
    std::vector<Price>& shared = by_likeness_[Likeness(from, to)];
    if (shared.empty()) shared = Prices(from, to, nullptr);
    prices = &shared;
  }
  double least = kNever;
  for (const Price& price : *prices) least = std::min(least, price.Seconds(bytes));
  return least;
}

Steps Router::Plan(double bytes, int from, int to) const {
  std::vector<Steps> routes;
  std::vector<Price> prices = Prices(from, to, &routes);
  auto is_cheaper = [&](const Price& a, const Price& b) { return a.Seconds(bytes) < b.Seconds(bytes); };
  return routes.at(std::min_element(prices.begin(), prices.end(), is_cheaper) - prices.begin());
}

// Equal for pairs with equal prices. A dimension that neither side cuts changes no price.
std::string Router::Likeness(int from, int to) const {
  constexpr char kEnd = 127;
  const Sharding &source = shardings_.at(from), &target = shardings_.at(to);
  if (source.dims.size() != target.dims.size()) throw std::invalid_argument("two shardings differ in rank");
  const Sizes& sizes = sizes_[sizes_[from].empty() ? to : from];
  std::string key{sizes.empty(), source.combiner == target.combiner};
  auto add = [&](const AxisList& axes) {
    for (char axis : axes) key.push_back(axis);
    key.push_back(kEnd);
  };
  add(source.partial), add(target.partial);
  for (size_t dim = 0; dim < source.dims.size(); ++dim) {
    if (source.dims[dim].empty() && target.dims[dim].empty()) continue;
    add(source.dims[dim]), add(target.dims[dim]);
    if (!sizes.empty()) key.append(reinterpret_cast<const char*>(&sizes[dim]), sizeof(sizes[dim]));
  }
  return key;
}

std::vector<Router::Price> Router::Prices(int from, int to, std::vector<Steps>* routes) const {
  const Sharding &source = shardings_.at(from), &target = shardings_.at(to);
  if (source.dims.size() != target.dims.size()) throw std::invalid_argument("two shardings differ in rank");
  Sizes sizes = sizes_[sizes_[from].empty() ? to : from];
  for (size_t dim = sizes.size(); dim < source.dims.size(); ++dim) {
    sizes.push_back(std::lcm(Count(source.dims[dim]), Count(target.dims[dim])));
  }
  double whole = std::max(Volume(sizes, Layout(sizes.size())), 1.0);
  double limit = std::max(Volume(sizes, source.dims), Volume(sizes, target.dims));
  std::vector<Price> prices;
  auto offer = [&](const Steps& steps) {
    Price price;
    const Layout* before = &source.dims;
    for (const Step& step : steps) {
      if (Volume(sizes, step.after) > limit || !Charge(sizes, *before, step, price)) return false;
      before = &step.after;
    }
    prices.push_back({price.latency, price.per_byte / whole});
    if (routes) routes->push_back(steps);
    return true;
  };
  Steps direct = DirectRoute(source, target);
  // One collective, with nothing thrown away after it, cannot be beaten.
  auto moving = std::find_if(direct.begin(), direct.end(), [](const Step& step) { return step.kind > kMask; });
  bool is_best = moving == direct.end() || moving + 1 == direct.end() || moving[1].kind == kMask;
  if (offer(direct) && is_best) return prices;
  if (std::optional<Steps> shuffling = ShufflingRoute(source, target)) offer(*shuffling);
  if (!prices.empty() && devices_ > kManyPairs) return prices;
  for (const Steps& steps : ExchangingRoutes(source, target, primes_)) offer(steps);
  return prices;
}

// Adds a step to `price`, by elements. False if it cannot be taken: rounded-up tiles need not nest, as 10
// in halves is 5 + 5, but in quarters 3 + 3 + 3 + 1.
bool Router::Charge(const Sizes& sizes, const Layout& before, const Step& step, Price& price) const {
  int64_t group = Count(step.axes);
  for (size_t dim = 0; dim < sizes.size() && step.kind != kExchange; ++dim) {
    auto [coarse, fine] = std::minmax(before[dim], step.after[dim]);
    if (!coarse.empty() && Tile(sizes[dim], coarse) % (Count(fine) / Count(coarse))) return false;
  }
  if (step.kind <= kMask) return price.latency += local_seconds_, true;
  double received = 1, collectives = 1;
  if (step.kind == kExchange) {
    // A round for each old tile that a new one overlaps, or for each device that a holder serves if those are more.
    // For uneven tiles that is an estimate, and seldom too low.
    double served = 1;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (before[dim] == step.after[dim]) {
        received *= Tile(sizes[dim], before[dim]);
        continue;
      }
      int64_t old_tile = Tile(sizes[dim], before[dim]), tile = Tile(sizes[dim], step.after[dim]);
      int64_t old_count = Count(before[dim]), count = Count(step.after[dim]);
      collectives *= std::min(Overlaps(tile, old_tile), old_count), received *= std::min(tile, old_tile);
      served = served * std::min(Overlaps(old_tile, tile), count) * old_count / count;
    }
    collectives = std::max(collectives, std::ceil(served - 1e-9)), received *= collectives;
    if (collectives * devices_ > kManyPairs) received *= kLastResort;
  } else {
    double growth = 1;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const AxisList& fine = std::max(before[dim], step.after[dim]);
      received *= Tile(sizes[dim], fine) * (Count(fine) / Count(before[dim]));
      growth = growth * Count(before[dim]) / Count(step.after[dim]);
    }
    if (step.kind == kAllToAll && growth > 1.5) received *= growth, collectives = 2;  // it gathers too
    received *= step.kind == kAllGather ? group - 1 : (1 - 1.0 / group) * (step.kind == kAllReduce ? 2 : 1);
  }
  double latency = 0, bandwidth = kNever;
  for (char axis : step.axes)
    latency = std::max(latency, latencies_[axis]), bandwidth = std::min(bandwidth, bandwidths_[axis]);
  price.latency += latency * collectives, price.per_byte += received / bandwidth;
  return true;
}

int64_t Router::Count(const AxisList& axes) const {
  int64_t count = 1;
  for (char axis : axes) count *= primes_[axis];
  return count;
}

double Router::Volume(const Sizes& sizes, const Layout& dims) const {
  double volume = 1;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    volume *= dims[dim].empty() ? sizes[dim] : Tile(sizes[dim], dims[dim]);
  return volume;
}

}  // namespace hlopass
