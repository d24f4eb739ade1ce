#include "fp8comm/error.hpp"
#include "plugin/csrc/bindings/bind.hpp"

namespace fp8comm::plugin {
namespace {

void raise(const char* module, const char* type, const Error& error) {
  py::set_error(py::module_::import(module).attr(type), error.what());
}

// What this leaves uncaught goes on to PyTorch's translator, and then to RuntimeError.
void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const InvalidArgument& error) {
    raise("builtins", "ValueError", error);
  } catch (const Unsupported& error) {
    raise("builtins", "NotImplementedError", error);
  } catch (const OutOfMemory& error) {
    raise("torch", "OutOfMemoryError", error);
  } catch (const CudaError& error) {
    raise("torch", "AcceleratorError", error);
  } catch (const CommunicationError& error) {
    raise("torch.distributed", "DistBackendError", error);
  }
}

}  // namespace
}  // namespace fp8comm::plugin

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(fp8comm::plugin::translate);
  fp8comm::plugin::bind_core(module);
  fp8comm::plugin::bind_copies(module);
  fp8comm::plugin::bind_fsdp(module);
  fp8comm::plugin::bind_linear(module);
  fp8comm::plugin::bind_optim(module);
  fp8comm::plugin::bind_backend(module);
}
