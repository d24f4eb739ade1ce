#include "plugin/csrc/transport/nccl_links.hpp"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <future>
#include <list>
#include <mutex>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "plugin/csrc/ops/streams.hpp"

namespace fp8comm::plugin {
namespace {

constexpr std::array<const char*, bridge::kLevels> kLevelNames = {"group", "node", "network",
                                                                  "network_gathers"};

struct OwnedLink {
  c10::weak_intrusive_ptr<c10d::Backend> owner;
  bridge::Level level;
  std::vector<int> members;
  GroupPtr group;
};

std::mutex links_mutex;

std::list<OwnedLink>& all_links() {
  static auto& list = *new std::list<OwnedLink>;  // CUDA may be gone before static destructors run.
  return list;
}

/// Removes the links of `owner`, or with null those whose owners were dropped without an end.
std::vector<BackendPtr> take_links(const BackendPtr& owner) {
  std::vector<BackendPtr> taken;
  const std::scoped_lock lock(links_mutex);
  all_links().remove_if([&](const OwnedLink& link) {
    if (link.owner.lock() != owner) return false;
    taken.push_back(link.group->getBackend(at::kCUDA));
    return true;
  });
  return taken;
}

/// NCCL's abort of one communicator waits for the kernels of the others.
void abort_together(const std::vector<BackendPtr>& backends) {
  std::vector<std::future<void>> aborts;
  aborts.reserve(backends.size());
  for (const BackendPtr& backend : backends)
    aborts.push_back(std::async(std::launch::async, [backend] { backend->abort(); }));
  for (std::future<void>& abort : aborts) abort.get();
}

BackendPtr make_link_backend(const BackendPtr& owner, const bridge::Call& call,
                             const bridge::NcclSubgroup& subgroup, const StorePtr& store,
                             const std::string& name) {
  const auto& [ranks, channels] = subgroup;
  const auto options = owner->getBackendOptions();
  const std::vector<std::uint64_t>& of_owner = options->global_ranks_in_group;
  std::vector<std::uint64_t> global_ranks;
  global_ranks.reserve(ranks.members.size());
  for (const int member : ranks.members)
    global_ranks.push_back(of_owner.empty() ? member : of_owner[member]);
  const py::gil_scoped_acquire gil;
  try {
    const py::object make = py::module_::import("fp8comm._compat.links").attr("make_link");
    return py::cast<BackendPtr>(make(store, ranks.place_of(owner->getRank()), global_ranks, name,
                                     options, device_of(call.stream), channels.least, channels.most,
                                     channels.per_net_peer));
  } catch (const py::error_already_set& error) {
    C10_THROW_ERROR(DistBackendError, std::string(py::str(error.value())));
  }
}

}  // namespace

GroupPtr nccl_link(const BackendPtr& owner, const bridge::Call& call,
                   const bridge::NcclSubgroup& subgroup, std::size_t index, const StorePtr& store,
                   std::uint64_t key) {
  const bridge::LinkRanks& ranks = subgroup.ranks;
  abort_together(take_links(nullptr));
  {
    const std::scoped_lock lock(links_mutex);
    for (const OwnedLink& link : all_links()) {
      if (link.owner.lock() == owner && link.level == call.level && link.members == ranks.members)
        return link.group;
    }
  }
  // Up to PyTorch 2.13, a group that was split off may have another prefix on each rank.
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const StorePtr meeting = c10::make_intrusive<c10d::PrefixStore>(
      c10::str("fp8comm/link/", key, "/", index),
      prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store);
  std::string name =
      c10::str(owner->getGroupUid(), "/", kLevelNames.at(static_cast<std::size_t>(call.level)), "/",
               ranks.members.front());
  if (index > 0) name += c10::str("/", index);
  const BackendPtr backend = make_link_backend(owner, call, subgroup, meeting, name);

  auto group =
      c10::make_intrusive<c10d::ProcessGroup>(meeting, backend->getRank(), backend->getSize());
  group->setBoundDeviceId(backend->getBoundDeviceId());
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::NCCL);
  group->setBackend(at::kCUDA, c10d::ProcessGroup::BackendType::NCCL, backend);
  group->setGroupName(name);
  group->setGroupDesc("fp8comm");
  const std::scoped_lock lock(links_mutex);
  all_links().push_back(
      {c10::weak_intrusive_ptr<c10d::Backend>(owner), call.level, ranks.members, group});
  return group;
}

std::vector<BackendPtr> nccl_links_of(const BackendPtr& owner) {
  std::vector<BackendPtr> found;
  const std::scoped_lock lock(links_mutex);
  for (const OwnedLink& link : all_links()) {
    if (link.owner.lock() == owner) found.push_back(link.group->getBackend(at::kCUDA));
  }
  return found;
}

void end_nccl_links(const BackendPtr& owner, bool aborts) {
  const std::vector<BackendPtr> links = take_links(owner);
  if (links.empty()) return;
  // It bounds their abort too.
  for (const BackendPtr& link : links) link->setTimeout(owner->getBackendOptions()->timeout);
  std::vector<BackendPtr> all = links;
  all.push_back(owner);
  const auto has_failed = [](const BackendPtr& backend) {
    return backend->getError() != c10d::ErrorType::SUCCESS;
  };
  if (aborts || std::ranges::any_of(all, has_failed)) return abort_together(all);
  for (const BackendPtr& link : links) link->shutdown();
}

}  // namespace fp8comm::plugin
