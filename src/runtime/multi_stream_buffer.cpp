#include "src/runtime/multi_stream_buffer.hpp"

namespace fp8comm::detail {

void LastWrite::record(Stream stream) {
  if (!stream.is_cuda()) return;
  const gpu::DeviceGuard guard(stream);
  event_ = gpu::record(stream);
  stream_ = stream;
}

void LastWrite::await(Stream stream) const {
  if (!event_ || stream == stream_) return;
  const gpu::DeviceGuard guard(stream);
  gpu::order_after(stream, event_);
}

MultiStreamBuffer::MultiStreamBuffer(std::shared_ptr<Allocator> allocator, std::size_t bytes,
                                     Stream home)
    : allocator_(std::move(allocator)), home_(home) {
  const gpu::DeviceGuard guard(home);
  memory_ = std::make_unique<Workspace>(*allocator_, bytes, home);
}

MultiStreamBuffer::~MultiStreamBuffer() {
  if (data() == nullptr) return;
  try {
    const gpu::DeviceGuard guard(home_);
    await_uses(home_);
    memory_.reset();
  } catch (...) {
    abandon();  // A stream may still use it. CUDA reports the error again at the next call.
  }
}

void MultiStreamBuffer::note_use(Stream stream) const {
  if (!stream.is_cuda() || stream == home_) return;
  const gpu::DeviceGuard guard(stream);
  const std::scoped_lock lock(mutex_);
  gpu::Event event = gpu::record(stream);
  std::erase_if(uses_, [&](const auto& use) { return use.first == stream; });
  uses_.emplace_back(stream, std::move(event));
}

void MultiStreamBuffer::await_uses(Stream stream) const {
  if (stream.is_cuda() && stream != home_) gpu::order_after(stream, gpu::record(home_));
  const std::scoped_lock lock(mutex_);
  for (const auto& [user, event] : uses_) gpu::order_after(stream, event);
}

}  // namespace fp8comm::detail
