#include "plugin/csrc/transport/nodes.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <string>

#include "fp8comm/error.hpp"
#include "src/bridge/communicator.hpp"

namespace fp8comm::plugin {

std::vector<std::uint64_t> exchange_nodes(c10d::Store& store, int rank, int size,
                                          std::chrono::milliseconds timeout) {
  using Bytes = std::vector<std::uint8_t>;
  const auto key_of = [](int peer) { return c10::str("fp8comm/node/", peer); };
  const std::string key_of_all = "fp8comm/nodes";
  const auto own =
      std::bit_cast<std::array<std::uint8_t, sizeof(std::uint64_t)>>(bridge::node_id());

  Bytes all;
  try {
    store.set(key_of(rank), Bytes(own.begin(), own.end()));
    // A get would wait for as long as the store does, whatever the group's timeout.
    if (rank == 0) {
      std::vector<std::string> keys(size);
      for (int peer = 0; peer < size; ++peer) keys[peer] = key_of(peer);
      store.wait(keys, timeout);
      for (const Bytes& node : store.multiGet(keys))
        all.insert(all.end(), node.begin(), node.end());
      store.set(key_of_all, all);
    } else {
      store.wait({key_of_all}, timeout);
      all = store.get(key_of_all);
    }
  } catch (const c10::Error& error) {
    throw CommunicationError(
        c10::str("fp8comm: rank ", rank, " did not hear from all ", size,
                 " ranks at the group's first use: ", error.what_without_backtrace()));
  }
  std::vector<std::uint64_t> nodes(size);
  TORCH_CHECK(all.size() == nodes.size() * own.size(), "fp8comm: the store holds the nodes of ",
              all.size() / own.size(), " ranks for this group of ", size,
              "; give each job a store or a prefix of its own");
  std::memcpy(nodes.data(), all.data(), all.size());
  return nodes;
}

}  // namespace fp8comm::plugin
