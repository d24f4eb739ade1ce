#include "plugin/csrc/completion.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

#include "plugin/csrc/streams.hpp"

namespace fp8comm::plugin {

Completion::Completion(Work work, c10::Device device) : work_(std::move(work)), device_(device) {}

void Completion::extend() {
  if (device_.is_cpu()) return;
  extension_.emplace(at::kCUDA).record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device_));
}

bool Completion::is_completed() const {
  return work_.is_completed() && (!extension_ || extension_->query());
}

void Completion::wait() const {
  work_.wait(current_stream(device_));
  if (extension_) extension_->block(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device_));
}

}  // namespace fp8comm::plugin
