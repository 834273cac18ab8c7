// The Python module `hlopass._core`. hlopass/_core.pyi documents it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "plan.h"
#include "propagation.h"
#include "search.h"

namespace py = pybind11;
using namespace hlopass;

namespace {

template <typename Struct, typename... Fields>
std::vector<Struct> FromTuples(std::vector<std::tuple<Fields...>> rows) {
  std::vector<Struct> structs;
  for (auto& row : rows)
    structs.push_back(std::apply([](auto&... fields) { return Struct{std::move(fields)...}; }, row));
  return structs;
}

using RuleRows = std::vector<std::tuple<Sizes, std::vector<std::vector<Ints>>, Ints, Ints, bool>>;
using ConstraintRows = std::vector<std::tuple<Cuts, std::vector<bool>, Ints, Axes>>;
using MenuRows = std::vector<std::tuple<Doubles, std::vector<Ints>>>;

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::class_<Graph>(module, "Graph").def(py::init<int, const Ints&, const Ints&>());

  module.def("propagate", [](const Graph& graph, const Ints& primes, RuleRows rules, const Ints& node_rules,
                             ConstraintRows constraints, const Ints& node_constraints, const std::vector<Sizes>& shapes,
                             const Ints& value_shapes) {
    Propagated result =
        Propagate(graph, primes, FromTuples<Rule>(std::move(rules)), node_rules,
                  FromTuples<Constraint>(std::move(constraints)), node_constraints, shapes, value_shapes);
    return std::make_tuple(result.table, result.nodes, result.values);
  });

  py::class_<Router>(module, "Router")
      .def(py::init<Ints, Doubles, Doubles, double>())
      .def("add",
           [](Router& router, const Cuts& dims, const Axes& partial, int combiner, Sizes sizes) {
             Sharding sharding{{}, {partial.begin(), partial.end()}, combiner};
             for (const Axes& axes : dims) sharding.dims.emplace_back(axes.begin(), axes.end());
             return router.Add(std::move(sharding), std::move(sizes));
           })
      .def("seconds", &Router::Seconds)
      .def("plan", [](const Router& router, double bytes, int from, int to) {
        std::vector<std::tuple<int, Cuts, Axes>> rows;
        for (const Step& step : router.Plan(bytes, from, to)) {
          Cuts after;
          for (const AxisList& axes : step.after) after.emplace_back(axes.begin(), axes.end());
          rows.emplace_back(step.kind, after, Axes(step.axes.begin(), step.axes.end()));
        }
        return rows;
      });

  py::class_<Problem>(module, "Problem")
      .def(py::init([](const Graph& graph, MenuRows menus, Ints node_menus, Doubles node_trips, Doubles value_bytes,
                       Doubles value_trips, Router& router) {
             return new Problem(graph, FromTuples<Menu>(std::move(menus)), node_menus, node_trips, value_bytes,
                                value_trips, router);
           }),
           py::keep_alive<1, 2>(), py::keep_alive<1, 8>())
      .def("cheapest_around", &Problem::CheapestAround)
      .def("charge_rent",
           [](Problem& problem, Doubles rents, Doubles copy_rents) {
             if (rents.size() != problem.value_bytes.size() || rents.size() != copy_rents.size()) {
               throw std::invalid_argument("each value needs a rent");
             }
             problem.rents = std::move(rents), problem.copy_rents = std::move(copy_rents);
           })
      .def("search",
           [](Problem& problem, const Ints& start, size_t favourites) {
             Found found = Search(problem, start, favourites);
             return std::make_tuple(found.labels, found.bound, found.favourites);
           })
      .def("seconds", [](Problem& problem, const Ints& labels) { return Plan(problem, labels).Seconds(); })
      .def("detours", [](Problem& problem, const Ints& labels) { return Plan(problem, labels).Detours(); });
}
