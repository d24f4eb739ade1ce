#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "fp8comm/communicator.hpp"
#include "plugin/csrc/backend/request.hpp"

namespace fp8comm::plugin {

/// Collective, on the current stream. Runs a checked request as one call of `core`, whose transport
/// is `side`. What a coalesced reduction holds besides goes to `side`, and so keeps its bits.
void run_request(const Request& request, Communicator& core, c10d::Backend& side);

}  // namespace fp8comm::plugin
