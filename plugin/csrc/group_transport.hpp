#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "src/transport/transport.hpp"

namespace fp8comm::plugin {

/// Collective. Presents any process group as a transport, for calls on PyTorch's current stream.
/// The group keeps its own timeout, watchdog and flight recorder.
std::unique_ptr<detail::Transport> make_group_transport(
    c10::intrusive_ptr<c10d::ProcessGroup> group);

}  // namespace fp8comm::plugin
