#include "plugin/csrc/nodes.hpp"

#include <string>

#include "fp8comm/error.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm::plugin {

std::vector<std::uint64_t> exchange_nodes(c10d::Store& store, int rank, int size,
                                          std::chrono::milliseconds timeout) {
  std::vector<std::string> keys(size);
  for (int r = 0; r < size; ++r) keys[r] = c10::str("fp8comm/node/", r);

  std::vector<std::uint64_t> nodes;
  try {
    store.set(keys[rank], std::to_string(detail::node_id()));
    // multiGet() would wait for as long as the store does, whatever the group's timeout.
    store.wait(keys, timeout);
    for (const auto& text : store.multiGet(keys)) {
      nodes.push_back(std::stoull(std::string(text.begin(), text.end())));
    }
  } catch (const c10::Error& error) {
    throw CommunicationError(
        c10::str("fp8comm: rank ", rank, " did not hear from all ", size,
                 " ranks at the group's first use: ", error.what_without_backtrace()));
  }
  return nodes;
}

}  // namespace fp8comm::plugin
