#include "plugin/csrc/completion.hpp"

#include <utility>

#include "plugin/csrc/streams.hpp"

namespace fp8comm::plugin {

Completion::Completion(Work work, c10::Device device) : work_(std::move(work)), device_(device) {}

void Completion::extend() {
  if (device_.is_cpu()) return;
  const Stream stream = current_stream(device_);
  const detail::gpu::DeviceGuard guard(stream);
  extension_ = detail::gpu::record(stream);
}

bool Completion::is_completed() const {
  return work_.is_completed() && (!extension_ || detail::gpu::is_done(extension_));
}

void Completion::wait() const {
  const Stream stream = current_stream(device_);
  work_.wait(stream);
  if (!extension_) return;
  const detail::gpu::DeviceGuard guard(stream);
  detail::gpu::order_after(stream, extension_);
}

}  // namespace fp8comm::plugin
