#include "plugin/csrc/backend.hpp"
#include "plugin/csrc/bind.hpp"
#include "plugin/csrc/compression.hpp"
#include "plugin/csrc/fsdp_unit.hpp"
#include "src/fsdp/traffic.hpp"

namespace fp8comm::plugin {
namespace {

using Parameters = std::vector<FsdpParameter>;

/// What enable asks before anything is sent.
void bind_planning(py::module_& module) {
  module.def("fallback", [](const FsdpParameter& parameter, const Recipe& recipe) {
    return detail::weight_route(parameter.core, recipe).fallback;
  });
  module.def("unshard_bytes", [](const Parameters& parameters, int ranks, const Recipe& recipe,
                                 const std::optional<Recipe>& kept) {
    return detail::unshard_bytes(cores_of(parameters), ranks, {recipe, kept.value_or(recipe)});
  });
  module.def("reduce_scatter_bytes",
             [](const Parameters& parameters, int ranks, const Recipe& recipe) {
               return detail::reduce_scatter_bytes(cores_of(parameters), ranks, recipe);
             });
  module.def("all_reduce_bytes", [](const Parameters& parameters, int ranks, const Recipe& recipe) {
    return detail::all_reduce_bytes(cores_of(parameters), ranks, recipe);
  });
}

}  // namespace

void bind_fsdp(py::module_& module) {
  using Peers = std::vector<SharedCommunicator>;
  py::class_<FsdpParameter>(module, "Parameter", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<std::string, Shape, int, at::ScalarType, at::ScalarType, const std::string&,
                    bool, Peers>(),
           py::arg("name"), py::arg("shape"), py::arg("dim"), py::arg("shard_dtype"),
           py::arg("dtype"), py::kw_only(), py::arg("exemption") = "", py::arg("keep_fp8") = false,
           py::arg("amax_peers") = py::tuple());
  bind_planning(module);

  module.def("pause_compression", &pause_compression);
  module.def("is_compressed", [](const Backend& backend, std::string_view collective) {
    return compression_of(backend, collective) != nullptr;
  });

  const py::class_<detail::Message> message_class(module, "Message");
  py::class_<WeightGather>(module, "WeightGather", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<SharedCommunicator, std::string, Parameters, const Recipe&,
                    const std::optional<Recipe>&>(),
           py::arg("communicator"), py::arg("unit"), py::arg("parameters"), py::arg("recipe"),
           py::arg("kept") = py::none())
      .def("start", &WeightGather::start, WithoutGil())
      .def("finish", &WeightGather::finish, WithoutGil())
      .def("magnitudes", &WeightGather::magnitudes, WithoutGil())
      .def("magnitude_index", &WeightGather::magnitude_index);

  py::class_<GradientScatter>(module, "GradientScatter", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<SharedCommunicator, std::string, Parameters, const Recipe&>())
      .def("run", &GradientScatter::run, WithoutGil());
}

}  // namespace fp8comm::plugin
