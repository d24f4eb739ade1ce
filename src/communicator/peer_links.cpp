#include "src/communicator/peer_links.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "kernels/layout.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {
namespace {

/// Small chunks are exceeded, since a slot holds at least a tile.
constexpr std::size_t kBufferStep = std::size_t{4} << 20;

}  // namespace

PeerLinks::PeerLinks(Transport& transport, const Options& options, const Hierarchy& hierarchy)
    : transport_(transport),
      hierarchy_(hierarchy),
      wanted_(*options.peer_memory && transport.size() > 1),
      capacity_(round_up(*options.chunk_bytes, kBufferStep)),
      timeout_(options.timeout) {}

const peer::Connection* PeerLinks::find(Stream stream) const {
  const auto& connection = connections_[stream.is_cuda() ? 1 : 0];
  return connection ? &*connection : nullptr;
}

const peer::Connection& PeerLinks::connect(Stream stream) {
  peer::Connection made;
  const std::vector<int>& node = hierarchy_.node_of(transport_.rank());
  if (hierarchy_.first_level() == Level::network) {
    made.obstacle = "they are on several nodes, with one rank each";
  } else if (!hierarchy_.has_equal_nodes()) {
    made.obstacle = "they are on several nodes, which differ in size";
  } else if (node.size() > peer::kMostRanks) {
    made.obstacle = fmt::format("it takes at most {} a node", peer::kMostRanks);
  } else {
    made = peer::connect(transport_, node, stream, capacity_, timeout_);
  }
  if (!made.link && transport_.rank() == 0) {
    const std::string line = fmt::format(
        "fp8comm: a group of {} ranks keeps to its usual transport, and not peer memory, on {}: "
        "{}\n",
        transport_.size(), stream.is_cuda() ? "CUDA" : "the host", made.obstacle);
    std::fputs(line.c_str(), stderr);
  }
  const std::scoped_lock lock(mutex_);
  return connections_[stream.is_cuda() ? 1 : 0].emplace(std::move(made));
}

template <class Visit>
void PeerLinks::each_link(Visit visit) const {
  for (const auto& connection : connections_) {
    if (connection && connection->link) visit(*connection->link);
  }
}

void PeerLinks::check() const {
  if (!wanted_) return;
  const std::scoped_lock lock(mutex_);
  each_link([](const peer::Link& link) { link.signal_pad().check(); });
}

void PeerLinks::finish_and_check(Stream stream) const {
  if (!wanted_) return;
  synchronize(stream);
  check();
}

void PeerLinks::withdraw(const std::exception& error) const {
  const std::scoped_lock lock(mutex_);
  each_link([&](const peer::Link& link) { link.signal_pad().withdraw(error); });
}

void PeerLinks::drain() const noexcept {
  try {
    each_link([](const peer::Link& link) { link.drain(); });
  } catch (...) {  // NOLINT(bugprone-empty-catch): the device is lost, and runs nothing more.
  }
}

}  // namespace fp8comm::detail
