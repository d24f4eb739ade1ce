#pragma once

#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "src/bridge/communicator.hpp"

// The core over c10d, for calls on PyTorch's current stream and with PyTorch's allocator. What it
// runs on keeps its own timeout, watchdog and flight recorder.

namespace fp8comm::plugin {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// Of backend "fp8". c10d has no way to ask a backend whether it has been aborted.
using bridge::AbortFlag;

/// Collective. On any process group.
Communicator communicator_on(c10::intrusive_ptr<c10d::ProcessGroup> group);

/// Not collective. On one side of backend "fp8", for tensors of that side's device.
Communicator communicator_on(BackendPtr side, std::vector<std::uint64_t> nodes, AbortFlag aborted);

/// Whether the c10d call that this thread is in carries one of the core's own messages.
bool is_own_traffic();

}  // namespace fp8comm::plugin
