#pragma once

#include <cstdint>
#include <functional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "plugin/csrc/transport/nccl_links.hpp"
#include "src/bridge/communicator.hpp"

// The core over c10d, for calls on PyTorch's current stream and with PyTorch's allocator. What it
// runs on keeps its own timeout, watchdog and flight recorder.

namespace fp8comm::plugin {

using CurrentGroup = std::function<GroupPtr()>;

/// Backend "fp8" sets it when it is aborted. c10d has no way to ask a backend whether it has been
/// aborted.
using bridge::AbortFlag;

/// Collective. On any process group.
Communicator communicator_on(const GroupPtr& group);

/// Not collective. On one side of backend "fp8", for tensors of that side's device. While
/// `group` returns the side's process group, transfers go through that, where dispatch modes and
/// the flight recorder see them. While it returns null they go straight to the side.
Communicator communicator_on(BackendPtr side, CurrentGroup group, StorePtr store,
                             std::vector<std::uint64_t> nodes, AbortFlag aborted);

/// Whether the c10d call that this thread is in carries one of the core's own messages.
bool is_own_traffic();

}  // namespace fp8comm::plugin
