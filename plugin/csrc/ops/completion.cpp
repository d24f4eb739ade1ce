#include "plugin/csrc/ops/completion.hpp"

#include <utility>

#include "plugin/csrc/ops/streams.hpp"

namespace fp8comm::plugin {

Completion::Completion(Work work, c10::Device device) : work_(std::move(work)), device_(device) {}

void Completion::extend() {
  if (device_.is_cpu()) return;
  const Stream stream = current_stream(device_);
  const bridge::DeviceGuard guard(stream);
  extension_ = bridge::record(stream);
}

bool Completion::is_completed() const {
  return work_.is_completed() && (!extension_ || bridge::is_done(extension_));
}

void Completion::wait() const {
  const Stream stream = current_stream(device_);
  work_.wait(stream);
  if (!extension_) return;
  const bridge::DeviceGuard guard(stream);
  bridge::order_after(stream, extension_);
}

}  // namespace fp8comm::plugin
