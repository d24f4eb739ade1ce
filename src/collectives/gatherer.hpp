#pragma once

#include <optional>
#include <vector>

#include "src/collectives/communicator_impl.hpp"
#include "src/collectives/gather_plan.hpp"

namespace fp8comm::detail {

/// The items of an all-gather or a broadcast, checked.
struct Gather {
  std::vector<Sharding> shardings;
  std::vector<End> shards;
  std::vector<End> wholes;
  std::optional<Header> header;
  /// In a broadcast: it alone has shards, and it receives nothing.
  std::optional<int> root;
};

void run_gather(Communicator::Impl& communicator, const Call& call, const Gather& gather,
                const GatherPlan& plan, std::byte* workspace);

}  // namespace fp8comm::detail
