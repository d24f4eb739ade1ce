#include <optional>
#include <utility>

#include "fp8comm/cast.hpp"
#include "plugin/csrc/account.hpp"
#include "plugin/csrc/bind.hpp"
#include "plugin/csrc/group_communicator.hpp"
#include "plugin/csrc/streams.hpp"
#include "plugin/csrc/torch_allocator.hpp"
#include "plugin/csrc/views.hpp"
#include "src/collectives/communicator_impl.hpp"
#include "src/runtime/names.hpp"
#include "src/runtime/residence.hpp"

// Python checks devices, and allocates the outputs.

namespace fp8comm::plugin {
namespace {

void quantize_into(const Scaled& output, const at::Tensor& input,
                   const std::optional<at::Tensor>& amax) {
  const auto dense = std::get<at::Tensor>(contiguous(input));
  const QuantizeItem item{view_of(dense), view_of(output),
                          amax ? static_cast<const float*>(view_of(*amax).data) : nullptr};
  quantize(item, current_stream(input.device()), torch_allocator().get());
}

void dequantize_into(const at::Tensor& output, const Scaled& input) {
  const auto dense = std::get<Scaled>(contiguous(input));
  dequantize({view_of(dense), view_of(output)}, current_stream(output.device()));
}

}  // namespace

void bind_core(py::module_& module) {
  detail::Residence::trust_all();
  module.attr("BUILT_WITH_CUDA") = built_with_cuda();

  py::class_<Recipe>(module, "Recipe")
      .def(py::init([](std::string_view scaling, at::ScalarType dtype, bool pow2, bool stochastic,
                       std::uint64_t seed) {
        return Recipe{detail::parse_scaling(scaling), dtype_of(dtype), pow2, stochastic, seed};
      }));
  module.def("scale_shape", [](const Shape& shape, const Recipe& recipe) {
    return scale_shape(shape, recipe.scaling);
  });
  module.def("quantize", &quantize_into, WithoutGil());
  module.def("dequantize", &dequantize_into, WithoutGil());

  py::class_<Stats>(module, "Stats")
      .def(py::init())
      .def("__add__", [](Stats total, const Stats& part) { return total += part; })
      .def_readonly("collectives", &Stats::collectives)
      .def_readonly("original_bytes", &Stats::original_bytes)
      .def_readonly("wire_bytes", &Stats::wire_bytes)
      .def_readonly("internode_bytes", &Stats::internode_bytes)
      .def_readonly("peer_collectives", &Stats::peer_collectives)
      .def_readonly("fallbacks", &Stats::fallbacks);
  module.def("process_stats", &Account::totals, WithoutGil());

  py::class_<Completion>(module, "Work")
      .def("is_completed", &Completion::is_completed)
      .def("wait", &Completion::wait, WithoutGil());

  py::class_<GroupCommunicator, std::shared_ptr<GroupCommunicator>>(
      module, "Communicator", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](c10::intrusive_ptr<c10d::ProcessGroup> group) {
        const py::gil_scoped_release release;
        return std::make_shared<GroupCommunicator>(std::move(group));
      }))
      .def("stats", &GroupCommunicator::stats)
      .def_property_readonly("wants_peer_memory",
                             [](GroupCommunicator& self) {
                               return *Communicator::Impl::of(self.core()).options().peer_memory;
                             })
      .def("count_fallbacks",
           [](GroupCommunicator& self, std::string_view reason, std::size_t tensors) {
             Communicator::Impl::of(self.core()).count_fallbacks(reason, tensors);
           })
      .def("all_gather", &GroupCommunicator::all_gather, WithoutGil())
      .def("broadcast", &GroupCommunicator::broadcast, WithoutGil())
      .def("all_to_all", &GroupCommunicator::all_to_all, WithoutGil())
      .def("reduce_scatter", &GroupCommunicator::reduce_scatter, WithoutGil())
      .def("all_reduce", &GroupCommunicator::all_reduce, WithoutGil())
      .def("all_reduce_list", &GroupCommunicator::all_reduce_list, WithoutGil());
}

}  // namespace fp8comm::plugin
