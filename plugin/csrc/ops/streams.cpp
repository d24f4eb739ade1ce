#include "plugin/csrc/ops/streams.hpp"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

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

void follow_current(c10::Stream side) {
  c10::Event queued(at::kCUDA);
  queued.record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(side.device()));
  queued.block(side);
}

void lend(const at::Tensor& tensor, c10::Stream side) {
  c10::impl::VirtualGuardImpl(at::kCUDA).recordDataPtrOnStream(tensor.storage().data_ptr(), side);
}

}  // namespace fp8comm::plugin
