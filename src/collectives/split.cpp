#include <algorithm>
#include <array>

#include "src/communicator/group.hpp"
#include "src/runtime/hash.hpp"

namespace fp8comm {

std::optional<Communicator> Communicator::split(int color, int key) {
  Impl& communicator = impl();
  detail::Transport& transport = communicator.transport();
  std::unique_ptr<detail::Transport> child;
  std::uint64_t rng_rank = 0;
  const auto body = [&](const detail::Call& call) {
    rng_rank = detail::hash_of(communicator.rng_rank(), call.sequence);
    const auto choices = detail::share(transport, call, std::array{color, key});
    std::vector<int> members;
    for (int peer = 0; peer < size() && color >= 0; ++peer) {
      if (choices[peer][0] == color) members.push_back(peer);
    }
    std::ranges::stable_sort(members, {}, [&](int peer) { return choices[peer][1]; });
    child = transport.split(call, members, node_of(rank()));
  };
  communicator.run("split", transport.own_stream(), body);
  if (!child) return {};
  Options options = communicator.options();
  options.ranks_per_node.reset();  // The child's ranks keep their nodes.
  return Communicator(std::make_unique<Impl>(std::move(child), std::move(options), rng_rank));
}

}  // namespace fp8comm
