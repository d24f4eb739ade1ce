#include <optional>
#include <utility>

#include "plugin/csrc/backend/backend.hpp"
#include "plugin/csrc/backend/compression.hpp"
#include "plugin/csrc/bindings/bind.hpp"
#include "plugin/csrc/transport/nccl_links.hpp"

namespace fp8comm::plugin {
namespace {

/// Calls a function of fp8comm._compat.backend. A failure to connect leaves as a DistBackendError.
template <typename Last>
BackendPtr make_side(const char* function, const StorePtr& store, const Backend::Members& members,
                     const Last& last) {
  const py::gil_scoped_acquire gil;
  try {
    const py::object make = py::module_::import("fp8comm._compat.backend").attr(function);
    return py::cast<BackendPtr>(make(store, members.rank, members.size, members.global_ranks,
                                     members.name, members.timeout, last));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    C10_THROW_ERROR(DistBackendError, std::string(py::str(error.value())));
  }
}

BackendPtr make_gloo(const StorePtr& store, const Backend::Members& members, bool pairwise) {
  return make_side("make_gloo", store, members, pairwise);
}

BackendPtr make_nccl(const StorePtr& store, const Backend::Members& members,
                     const Backend::OptionsPtr& options) {
  return make_side("make_nccl", store, members, options);
}

c10::intrusive_ptr<Backend> make_backend(StorePtr store, int rank, int size,
                                         std::vector<std::uint64_t> global_ranks, std::string name,
                                         std::chrono::milliseconds timeout,
                                         const std::optional<BackendPtr>& nccl) {
  const Backend::Members members{rank, size, std::move(global_ranks), std::move(name), timeout};
  return c10::make_intrusive<Backend>(std::move(store), members,
                                      Backend::Makers{make_gloo, make_nccl},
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
  module.def("end_nccl_links", &end_nccl_links, WithoutGil());
  module.def("nccl_links_of", &nccl_links_of, WithoutGil());

  module.def("pause_compression", &pause_compression);
  module.def("is_compressed", [](const Backend& backend, std::string_view collective) {
    return compression_of(backend, collective) != nullptr;
  });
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
           [](Backend& self, at::Device device) {
             if (self.nccl() && device.is_cuda())
               py::cast(self.nccl()).attr("perform_nocolor_split")(device);
           })
      // PyTorch reaches `options`, `comm_split_count` and more on NCCL's own Python class.
      .def("__getattr__", [](Backend& self, const py::str& name) {
        return py::getattr(py::cast(self.primary()), name);
      });
}

}  // namespace fp8comm::plugin
