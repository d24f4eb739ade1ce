#include "plugin/csrc/ops/torch_allocator.hpp"

#include <ATen/Context.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include "fp8comm/error.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "src/bridge/runtime.hpp"

namespace fp8comm::plugin {
namespace {

class TorchAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Stream stream) override {
    void* data = allocate_unfilled(bytes, stream);
    // Options::deterministic is fixed with the communicator, and PyTorch's flags change at will.
    const at::Context& flags = at::globalContext();
    if (flags.deterministicAlgorithms() && flags.deterministicFillUninitializedMemory()) {
      borrow(data, bytes, at::kByte, stream).fill_(0xFF);
    }
    return data;
  }

  void deallocate(void* data, std::size_t bytes, Stream stream) noexcept override {
    if (stream.is_cuda()) {
      caching().raw_deallocate(data);
    } else {
      bridge::default_allocator()->deallocate(data, bytes, stream);
    }
  }

 private:
  static void* allocate_unfilled(std::size_t bytes, Stream stream) {
    if (!stream.is_cuda()) return bridge::default_allocator()->allocate(bytes, stream);
    const c10::DeviceGuard guard(device_of(stream));
    TORCH_INTERNAL_ASSERT(stream.handle == current_stream(device_of(stream)).handle);
    try {
      return caching().raw_allocate(bytes);
    } catch (const c10::OutOfMemoryError& error) {
      throw OutOfMemory(c10::str("fp8comm workspace: ", error.what_without_backtrace()));
    }
  }

  static c10::Allocator& caching() { return *at::detail::getCUDAHooks().getCUDADeviceAllocator(); }
};

}  // namespace

const std::shared_ptr<Allocator>& torch_allocator() {
  static const std::shared_ptr<Allocator> instance = std::make_shared<TorchAllocator>();
  return instance;
}

}  // namespace fp8comm::plugin
