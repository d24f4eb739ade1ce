#pragma once

#include <chrono>
#include <cstdint>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace fp8comm::plugin {

/// Collective. Every rank's bridge::node_id(), for a group that cannot yet be asked itself. Rank 0
/// collects them, so that each other rank writes one key and reads one.
std::vector<std::uint64_t> exchange_nodes(c10d::Store& store, int rank, int size,
                                          std::chrono::milliseconds timeout);

}  // namespace fp8comm::plugin
