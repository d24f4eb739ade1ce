#pragma once

#include <cstdint>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "src/bridge/communicator.hpp"

// The links of a group that runs on NCCL are NCCL backends of their own. They belong to the group's
// backend, here called their owner, and all of the core's communicators on it share them.

namespace fp8comm::plugin {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

/// A group that has only the backend of a link's subgroup at `index`. Collective among the members
/// the first time, when they meet in `store` under `key`, which they share and no other link has.
GroupPtr nccl_link(const BackendPtr& owner, const bridge::Call& call,
                   const bridge::NcclSubgroup& subgroup, std::size_t index, const StorePtr& store,
                   std::uint64_t key);

/// The backends of the links that `owner` has so far.
std::vector<BackendPtr> nccl_links_of(const BackendPtr& owner);

/// Call it before `owner` is aborted or shut down. If it has links, and it or one of them has
/// failed, all are aborted either way, since a shutdown would wait for the lost rank.
void end_nccl_links(const BackendPtr& owner, bool aborts);

}  // namespace fp8comm::plugin
