#include "plugin/csrc/bind.hpp"
#include "plugin/csrc/fsdp_unit.hpp"

namespace fp8comm::plugin {
namespace {

/// pybind11 holds no pointer to const.
struct HeldScales {
  detail::Snapshot snapshot;
};

}  // namespace

void bind_fsdp(py::module_& module) {
  using Parameters = std::vector<FsdpParameter>;
  using Peers = std::vector<SharedCommunicator>;
  py::class_<FsdpParameter>(module, "Parameter", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<std::string, Shape, int, at::ScalarType, at::ScalarType, bool, bool, Peers>(),
           py::arg("name"), py::arg("shape"), py::arg("dim"), py::arg("shard_dtype"),
           py::arg("dtype"), py::kw_only(), py::arg("exempt") = false, py::arg("keep_fp8") = false,
           py::arg("amax_peers") = py::tuple());

  py::class_<detail::Route>(module, "Route")
      .def_readonly("fallback", &detail::Route::fallback)
      .def_readonly("original_bytes", &detail::Route::original_bytes)
      .def_readonly("wire_bytes", &detail::Route::wire_bytes);
  module.def("weight_route", [](const FsdpParameter& parameter, const Recipe& recipe) {
    return detail::weight_route(parameter.core, recipe);
  });
  module.def("gradient_route",
             [](const FsdpParameter& parameter, at::ScalarType dtype, const Recipe& recipe) {
               return detail::gradient_route(parameter.core, carrier_of(dtype), recipe);
             });

  const py::class_<HeldScales> scales_class(module, "Scales");
  py::class_<detail::Message>(module, "Message")
      .def_property_readonly(
          "scales", [](const detail::Message& message) { return HeldScales{message.scales}; });

  py::class_<WeightGather>(module, "WeightGather", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<SharedCommunicator, std::string, Parameters, const Recipe&>())
      .def(
          "start",
          [](const WeightGather& gather, const std::vector<at::Tensor>& shards,
             const HeldScales* scales, std::optional<c10::Stream> stream,
             const std::vector<at::Tensor>& outputs) {
            return gather.start(shards, scales != nullptr ? scales->snapshot : nullptr, stream,
                                outputs);
          },
          WithoutGil())
      .def("finish", &WeightGather::finish, WithoutGil())
      .def("magnitudes", &WeightGather::magnitudes, WithoutGil())
      .def("magnitude_index", &WeightGather::magnitude_index);

  py::class_<GradientScatter>(module, "GradientScatter", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<SharedCommunicator, std::string, Parameters, const Recipe&>())
      .def("run", &GradientScatter::run, WithoutGil());
}

}  // namespace fp8comm::plugin
