#include <optional>
#include <utility>

#include "plugin/csrc/backend.hpp"
#include "plugin/csrc/bind.hpp"
#include "plugin/csrc/compression.hpp"

namespace fp8comm::plugin {
namespace {

BackendPtr make_gloo(const StorePtr& store, const Backend::Members& members) {
  const py::gil_scoped_acquire gil;
  const py::object make = py::module_::import("fp8comm._backend").attr("make_gloo");
  return make(store, members.rank, members.size, members.global_ranks, members.name,
              members.timeout)
      .cast<BackendPtr>();
}

c10::intrusive_ptr<Backend> make_backend(StorePtr store, int rank, int size,
                                         std::vector<std::uint64_t> global_ranks, std::string name,
                                         std::chrono::milliseconds timeout,
                                         const std::optional<BackendPtr>& nccl) {
  const Backend::Members members{rank, size, std::move(global_ranks), std::move(name), timeout};
  return c10::make_intrusive<Backend>(std::move(store), members, make_gloo,
                                      nccl.value_or(BackendPtr()));
}

// With a bound device, new_group(backend="nccl") in PyTorch 2.11 sets the default group's backend
// as the communicator to split from, whatever its class. This makes ours pass for its NCCL side.
void convert_to(const py::type& nccl_class) {
  auto* info = py::detail::get_type_info(reinterpret_cast<PyTypeObject*>(nccl_class.ptr()));
  info->implicit_conversions.emplace_back([](PyObject* given, PyTypeObject*) -> PyObject* {
    if (!py::isinstance<Backend>(given)) return nullptr;
    return py::cast(py::handle(given).cast<Backend&>().primary()).release().ptr();
  });
}

}  // namespace

void bind_backend(py::module_& module) {
  module.def("make_backend", &make_backend, WithoutGil());
  module.def("convert_backend_to", &convert_to);

  py::class_<Compression, std::shared_ptr<Compression>>(module, "Compression")
      .def(py::init<Recipe, decltype(Compression::collectives), std::size_t,
                    decltype(Compression::backends)>())
      .def("begin", &begin_compression)
      .def("end", &end_compression);

  // Users can reach it, so names without an underscore are only those that PyTorch looks for.
  // The destructor joins threads that may need the GIL to free tensors.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(
      module, "Backend", py::release_gil_before_calling_cpp_dtor())
      .def("_stats", &Backend::stats)
      .def_property_readonly("_nccl", &Backend::nccl)
      .def("perform_nocolor_split",
           [](Backend& self, const py::object& device) {
             if (self.nccl()) py::cast(self.nccl()).attr("perform_nocolor_split")(device);
           })
      // PyTorch reaches `options`, `comm_split_count` and more on NCCL's own Python class.
      .def("__getattr__", [](Backend& self, const py::str& name) {
        return py::getattr(py::cast(self.primary()), name);
      });
}

}  // namespace fp8comm::plugin
