// The members of Communicator that are no collectives.

#include "src/communicator/group.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {

Communicator detail::make_communicator(std::unique_ptr<Transport> transport,
                                       const Options& options) {
  require_rank_limit(transport->size());
  const int rank = transport->rank();
  return Communicator::Impl::wrap(
      std::make_unique<Communicator::Impl>(std::move(transport), resolve(options), rank));
}

Communicator::Communicator(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Communicator::Communicator(Communicator&& other) noexcept = default;
Communicator& Communicator::operator=(Communicator&& other) noexcept = default;
Communicator::~Communicator() = default;

Communicator::Impl& Communicator::impl() const {
  FP8COMM_REQUIRE(impl_ != nullptr, "this communicator has been moved from");
  return *impl_;
}

int Communicator::rank() const { return impl().rank(); }

int Communicator::size() const { return impl().size(); }

std::chrono::milliseconds Communicator::timeout() const { return impl().options().timeout; }

std::uint64_t Communicator::node_of(int rank) const {
  detail::require_rank(rank, size(), "node_of", "rank");
  return impl().nodes()[rank];
}

std::optional<std::string> Communicator::peer_obstacle(Stream stream) {
  if (!*impl().options().peer_memory) return "neither Options nor FP8COMM_TRANSPORT asks for it";
  if (size() == 1) return {};
  const auto* connection = impl().connection("peer_obstacle", stream);
  if (connection == nullptr) return "the stream is capturing a CUDA graph";
  return connection->link ? std::nullopt : std::optional(connection->obstacle);
}

Stats Communicator::stats() const { return impl().counters().stats(); }

}  // namespace fp8comm
