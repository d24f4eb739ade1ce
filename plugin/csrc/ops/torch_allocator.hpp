#pragma once

#include <memory>

#include "fp8comm/allocator.hpp"

namespace fp8comm::plugin {

/// PyTorch's caching allocator on CUDA, for its current stream only. On the host, where PyTorch
/// caches nothing and fresh pages are slow, the core's own pool. Where PyTorch fills empty tensors,
/// it sets every bit.
const std::shared_ptr<Allocator>& torch_allocator();

}  // namespace fp8comm::plugin
