#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include "fp8comm/stream.hpp"

namespace fp8comm::plugin {

/// PyTorch's current stream on a CUDA device, or the host.
Stream current_stream(at::Device device);
at::Device device_of(Stream stream);

/// A stream of PyTorch's pool, for work that runs beside the caller's.
c10::Stream make_side_stream(at::Device device);

/// False while a CUDA graph is captured under the cudaMallocAsync allocator. That one frees a lent
/// tensor on a further stream, which PyTorch does not join before it ends the capture.
bool can_use_side_stream(at::Device device);

/// Orders later work on `side` after what is queued on its device's current stream.
void follow_current(c10::Stream side);

/// Keeps the memory of `tensor`, once freed, from reuse until `side` has caught up.
void lend(const at::Tensor& tensor, c10::Stream side);

}  // namespace fp8comm::plugin
