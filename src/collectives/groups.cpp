// The collectives that take no tensors.

#include <algorithm>
#include <array>

#include "src/collectives/communicator_impl.hpp"

namespace fp8comm {

Work Communicator::barrier(Stream stream) {
  Impl& communicator = impl();
  return communicator.run(
      "barrier", stream, detail::kWireAlignment, [](detail::Signature&) {},
      [&](const detail::Call& call, std::byte* workspace) {
        detail::zero_bytes(workspace, detail::kWireAlignment, stream);
        communicator.take_maximum(call, workspace, detail::kWireAlignment);
      });
}

std::optional<Communicator> Communicator::split(int color, int key) {
  Impl& communicator = impl();
  detail::Transport& transport = communicator.transport();
  std::unique_ptr<detail::Transport> child;
  std::uint64_t rng_rank = 0;
  const auto body = [&](const detail::Call& call, std::byte*) {
    rng_rank = detail::hash_of(communicator.rng_rank(), call.sequence);
    const auto wishes = detail::share(transport, call, std::array{color, key});
    std::vector<int> members;
    for (int peer = 0; peer < size() && color >= 0; ++peer) {
      if (wishes[peer][0] == color) members.push_back(peer);
    }
    std::ranges::stable_sort(members, {}, [&](int peer) { return wishes[peer][1]; });
    child = transport.split(call, members, node_of(rank()));
  };
  communicator.run("split", transport.own_stream(), 0, [](detail::Signature&) {}, body);
  if (!child) return {};
  Options options = communicator.options();
  options.ranks_per_node.reset();  // The child's ranks keep their nodes.
  return Communicator(std::make_unique<Impl>(std::move(child), std::move(options), rng_rank));
}

}  // namespace fp8comm
