#pragma once

#include <chrono>
#include <cstdint>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

namespace fp8comm::plugin {

/// Collective over a group's store, within the store's timeout. Every rank's detail::node_id().
std::vector<std::uint64_t> exchange_nodes(c10d::Store& store, int rank, int size,
                                          std::chrono::milliseconds timeout);

}  // namespace fp8comm::plugin
