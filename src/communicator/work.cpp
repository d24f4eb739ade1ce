#include "fp8comm/work.hpp"

#include "src/communicator/health.hpp"
#include "src/runtime/backoff.hpp"

namespace fp8comm {

Work::Work(std::shared_ptr<const State> state) : state_(std::move(state)) {}

bool Work::is_completed() const {
  if (!state_) return true;
  if (state_->captured) {
    throw Unsupported("a CUDA graph captured this collective, so only a stream can wait for it");
  }
  // In this order, so that a fault of the call's last kernel is seen.
  const bool done = !state_->done || detail::gpu::is_done(state_->done);
  state_->health->check();
  return done;
}

void Work::wait() const {
  const detail::Backoff backoff;
  while (!is_completed()) backoff.pause();
}

void Work::wait(Stream stream) const {
  if (!stream.is_cuda()) return wait();
  if (!state_) return;
  state_->health->check();
  if (!state_->done) return;
  const detail::gpu::DeviceGuard guard(stream);
  detail::gpu::order_after(stream, state_->done);
}

}  // namespace fp8comm
