#include "plugin/csrc/bindings/bind.hpp"
#include "plugin/csrc/fsdp/matmul_operands.hpp"
#include "plugin/csrc/fsdp/tile_linear.hpp"
#include "plugin/csrc/ops/streams.hpp"

namespace fp8comm::plugin {

void bind_linear(py::module_& module) {
  module.def("cast_two_ways", &cast_operands, WithoutGil());
  module.def("transpose_tiles", &transpose_operand, WithoutGil());
  module.def("current_stream_handle", [](const at::Tensor& tensor) {
    return reinterpret_cast<std::uintptr_t>(current_stream(tensor.device()).handle);
  });
  py::class_<SharedCast>(module, "SharedCast")
      .def(py::init<const at::Tensor&, bool>(), WithoutGil())
      .def("refresh", &SharedCast::refresh, WithoutGil())
      .def_property_readonly("parts", &SharedCast::parts);
  module.def("linear", &tile_linear, WithoutGil());
}

}  // namespace fp8comm::plugin
