// Numbers shardings, and prices the routes between them.
#pragma once

#include <tuple>
#include <unordered_map>

#include "routes.h"

namespace hlopass {

// No tile on a route is larger than both the first and the last.
class Router {
 public:
  // Each sub-axis has a size, a latency and a bandwidth. A slice or a mask takes `local_seconds`.
  Router(Ints primes, Doubles latencies, Doubles bandwidths, double local_seconds);

  // Returns the sharding's number. Routes between even tilings are the same for all shapes, so
  // `sizes` is empty for those.
  int Add(Sharding sharding, Sizes sizes);

  // The fraction of the array in a tile.
  double Share(int sharding) const { return shares_[sharding]; }

  // The time and the steps of the cheapest route for an array of so many bytes.
  double Seconds(double bytes, int from, int to);
  Steps Plan(double bytes, int from, int to) const;

 private:
  struct Price {
    double latency = 0, per_byte = 0;  // a byte of the whole array
    double Seconds(double bytes) const { return latency + per_byte * bytes; }
  };

  std::string Likeness(int from, int to) const;
  std::vector<Price> Prices(int from, int to, std::vector<Steps>* routes) const;
  bool Charge(const Sizes& sizes, const Layout& before, const Step& step, Price& price) const;
  int64_t Count(const AxisList& axes) const;
  int64_t Tile(int64_t size, const AxisList& axes) const { return (size + Count(axes) - 1) / Count(axes); }
  double Volume(const Sizes& sizes, const Layout& dims) const;

  const Ints primes_;
  const Doubles latencies_, bandwidths_;
  const double local_seconds_, devices_;
  std::vector<Sharding> shardings_;
  std::vector<Sizes> sizes_;
  Doubles shares_;
  std::unordered_map<std::string, std::vector<Price>> by_likeness_;
  std::unordered_map<uint64_t, const std::vector<Price>*> by_numbers_;
};

}  // namespace hlopass
