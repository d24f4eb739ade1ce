#include "plugin/csrc/ops/streams.hpp"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <string_view>

#include "src/bridge/runtime.hpp"

// PyTorch's device-neutral interface needs neither CUDA's headers nor a CUDA build of PyTorch.

namespace fp8comm::plugin {

Stream current_stream(at::Device device) {
  if (device.is_cpu()) return Stream::host();
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device);
  return Stream::cuda(stream.device_index(), stream.native_handle());
}

at::Device device_of(Stream stream) {
  if (!stream.is_cuda()) return at::kCPU;
  return {at::kCUDA, static_cast<c10::DeviceIndex>(stream.device)};
}

c10::Stream make_side_stream(at::Device device) {
  // A cast that queued behind the caller's compute would hold up the transfer on every rank.
  return c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(device,
                                                                        /*isHighPriority=*/true);
}

bool can_use_side_stream(at::Device device) {
  const c10::Allocator& allocator = *at::detail::getCUDAHooks().getCUDADeviceAllocator();
  // Its name() is in a library that only PyTorch's CUDA builds have.
  const std::string_view type = typeid(allocator).name();
  return type.find("CudaMallocAsync") == std::string_view::npos ||
         !bridge::is_capturing(current_stream(device));
}

void follow_current(c10::Stream side) {
  c10::Event queued(at::kCUDA);
  queued.record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(side.device()));
  queued.block(side);
}

void lend(const at::Tensor& tensor, c10::Stream side) {
  c10::impl::VirtualGuardImpl(at::kCUDA).recordDataPtrOnStream(tensor.storage().data_ptr(), side);
}

}  // namespace fp8comm::plugin
