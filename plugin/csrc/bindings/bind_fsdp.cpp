#include "plugin/csrc/bindings/bind.hpp"
#include "plugin/csrc/fsdp/unit_collectives.hpp"
#include "src/bridge/communicator.hpp"

namespace fp8comm::plugin {
namespace {

using Parameters = std::vector<FsdpParameter>;

/// The questions that fsdp.enable and ddp.enable ask before anything is sent.
void bind_planning(py::module_& module) {
  module.def("fallback_reason", [](Shape shape, at::ScalarType from, at::ScalarType to,
                                   std::string_view exemption, const Recipe& recipe) {
    return std::string(bridge::fallback_reason(
        {std::move(shape), wire_dtype_of(from), wire_dtype_of(to), exemption}, recipe));
  });
  module.def("unshard_bytes", [](const Parameters& parameters, int ranks, const Recipe& recipe,
                                 const std::optional<Recipe>& kept) {
    return bridge::unshard_bytes(cores_of(parameters), ranks, {recipe, kept.value_or(recipe)});
  });
  module.def("reduce_scatter_bytes",
             [](const Parameters& parameters, int ranks, const Recipe& recipe) {
               return bridge::reduce_scatter_bytes(cores_of(parameters), ranks, recipe);
             });
  using Gradients = std::vector<std::tuple<Shape, at::ScalarType, std::string>>;
  module.def("all_reduce_bytes", [](const Gradients& gradients, int ranks, const Recipe& recipe) {
    std::vector<bridge::Payload> tensors;
    for (const auto& [shape, dtype, exemption] : gradients)
      tensors.push_back({shape, dtype_of(dtype), dtype_of(dtype), exemption});
    return bridge::all_reduce_bytes(tensors, ranks, recipe);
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

  const py::class_<bridge::PendingWeights> pending_class(module, "PendingWeights");
  py::class_<WeightGather>(module, "WeightGather", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<SharedCommunicator, at::Device, std::string, Parameters, const Recipe&,
                    const std::optional<Recipe>&>(),
           WithoutGil())
      .def_property_readonly("wants_peer_memory", &WeightGather::wants_peer_memory)
      .def("start", &WeightGather::start, py::arg("shards"), py::arg("stream"), py::arg("outputs"),
           py::arg("scales") = py::dict(), WithoutGil())
      .def("finish", &WeightGather::finish, py::arg("pending"), py::arg("outputs"),
           py::arg("scales") = py::dict(), WithoutGil())
      .def("write_scales", &WeightGather::write_scales, WithoutGil())
      .def("scale_index", &WeightGather::scale_index);

  py::class_<GradientScatter>(module, "GradientScatter", py::release_gil_before_calling_cpp_dtor())
      .def(py::init<SharedCommunicator, at::Device, std::string, Parameters, const Recipe&>(),
           WithoutGil())
      .def("run", &GradientScatter::run, WithoutGil());
}

}  // namespace fp8comm::plugin
