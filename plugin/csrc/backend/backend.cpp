#include "plugin/csrc/backend/backend.hpp"

#include <algorithm>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "plugin/csrc/transport/nodes.hpp"

namespace fp8comm::plugin {
namespace {

StorePtr under(const std::string& prefix, const StorePtr& store) {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

}  // namespace

Backend::Backend(StorePtr store, const Members& members, Makers make, BackendPtr cuda)
    : c10d::Backend(members.rank, members.size),
      store_(std::move(store)),
      global_ranks_(members.global_ranks),
      make_(make),
      cuda_(std::move(cuda)) {
  if (cuda_) {
    cpu_pairs_ = make_.gloo(under("gloo-pairs", store_), members, true);
  } else {
    cpu_pairs_ = cpu_ = make_.gloo(under("gloo", store_), members, false);
    has_cpu_ = true;
  }
  // Not on a side, since neither may ever connect, and even a lone send counts its bytes by node.
  nodes_ = exchange_nodes(*store_, members.rank, members.size, members.timeout);
  init();
}

// A parent's weak pointer delays the destructor, and must not keep threads and sockets.
void Backend::release_resources() {
  communicators_.clear();
  cpu_.reset();
  cpu_pairs_.reset();
  cuda_.reset();
  store_.reset();
  last_child_store_.reset();
}

// The setters of these two are not virtual, and PyTorch calls them before any use of the group.
void Backend::describe_sides() {
  std::call_once(described_, [this] {
    for (const auto& side : sides()) side->setGroupDesc(getGroupDesc());
    if (const auto gpu = bound_gpu(); gpu && cuda_) cuda_->setBoundDeviceId(gpu);
  });
}

const BackendPtr& Backend::nccl() {
  describe_sides();
  return cuda_;
}

Backend::Members Backend::members_as(std::string name) {
  return {getRank(), getSize(), global_ranks_, std::move(name), getBackendOptions()->timeout};
}

const BackendPtr& Backend::gloo(std::optional<std::chrono::milliseconds> timeout) {
  describe_sides();
  if (has_cpu_) return cpu_;
  const std::lock_guard lock(connect_mutex_);
  if (has_cpu_) return cpu_;
  TORCH_CHECK_WITH(DistBackendError, !*aborted_, "fp8comm: this group has been aborted");
  // The store still holds the addresses of a failed attempt.
  if (connect_failure_) std::rethrow_exception(connect_failure_);
  Members all = members_as(getGroupUid());
  all.timeout = timeout.value_or(all.timeout);
  try {
    cpu_ = make_.gloo(under("gloo", store_), all, false);
  } catch (const c10::DistBackendError&) {
    connect_failure_ = std::current_exception();
    throw;
  }
  cpu_->setGroupUid(getGroupUid());
  cpu_->setGroupDesc(getGroupDesc());
  cpu_->setTimeout(getBackendOptions()->timeout);
  has_cpu_ = true;
  return cpu_;
}

// The old NCCL backend follows the tensors by itself. The new one serves a single device, which
// can be changed until it connects.
const BackendPtr& Backend::nccl_on([[maybe_unused]] at::Device device) {
  std::call_once(device_chosen_, [&] {
#ifdef FP8COMM_C10D_HAS_isInitialized
    if (cuda_->getBackendName() == "nccl-lazy" && !cuda_->isInitialized()) {
      cuda_->setBoundDeviceId(device);
    }
#endif
  });
  return nccl();
}

const BackendPtr& Backend::side_for(at::Device device, Among among) {
  describe_sides();
  if (device.is_cpu()) return among == Among::two_ranks ? cpu_pairs_ : gloo();
  TORCH_CHECK_VALUE(device.is_cuda() && cuda_, "backend \"fp8\": a tensor is on ", device,
                    "; this group takes ", cuda_ ? "cpu and cuda" : "only cpu, as it has no NCCL");
  return nccl_on(device);
}

std::shared_ptr<SideCommunicator> Backend::communicator_of(const BackendPtr& side,
                                                           at::DeviceType device) {
  const std::lock_guard lock(communicators_mutex_);
  if (const auto known = communicators_.find(side.get()); known != communicators_.end())
    return known->second;
  const auto connect = [this, name = c10::str("votes/", device)] {
    const Members all = members_as(getGroupUid() + "/" + name);
    BackendPtr channel = make_.gloo(under(name, store_), all, false);
    channel->setGroupUid(all.name);
    return channel;
  };
  auto made = std::make_shared<SideCommunicator>(side, store_, nodes_, aborted_, connect);
  return communicators_[side.get()] = std::move(made);
}

std::vector<BackendPtr> Backend::sides() const {
  if (!cuda_) return {cpu_};
  if (!has_cpu_) return {cuda_, cpu_pairs_};
  return {cuda_, cpu_pairs_, cpu_};
}

std::vector<BackendPtr> Backend::connections() const {
  std::vector<BackendPtr> all = sides();
  const std::lock_guard lock(communicators_mutex_);
  for (const auto& [type, core] : communicators_) {
    if (BackendPtr host_channel = core->host_channel()) all.push_back(std::move(host_channel));
  }
  return all;
}

std::optional<at::Device> Backend::bound_gpu() const {
  return bound_device_id_ && bound_device_id_->is_cuda() ? bound_device_id_ : parents_gpu_;
}

Stats Backend::stats() const {
  Stats total;
  const std::lock_guard lock(communicators_mutex_);
  for (const auto& [type, core] : communicators_) total += core->stats();
  return total;
}

template <typename Make>
BackendPtr Backend::child_once(const StorePtr& store, Make make) {
  if (store == last_child_store_) return last_child_.lock();
  BackendPtr child = make();
  last_child_store_ = store;
  last_child_ = child;
  return child;
}

BackendPtr Backend::split(const StorePtr& store, const std::vector<int>& ranks,
                          const OptionsPtr& options) {
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < getSize(), "split_group: ranks holds ", rank,
                      "; the parent's ranks are 0 to ", getSize() - 1);
  }
  return child_once(store, [&]() -> BackendPtr {
    // Those left out take part in NCCL's split too.
    BackendPtr cuda = splits_nccl() ? nccl()->split(under("nccl", store), ranks, options) : nullptr;
    const auto self = std::ranges::find(ranks, getRank());
    if (self == ranks.end()) return nullptr;

    Members members{.rank = static_cast<int>(self - ranks.begin()),
                    .size = static_cast<int>(ranks.size()),
                    .name = options->group_name,
                    .timeout = options->timeout};
    for (const int rank : ranks) {
      members.global_ranks.push_back(global_ranks_.empty() ? rank : global_ranks_[rank]);
    }
    // The name that PyTorch 2.11 gives `store` differs among ranks that are in different numbers
    // of groups, which NCCL's split never notices. So the members meet under a name of their own.
    const StorePtr meeting =
        under(c10::str("split/", c10::Join(",", ranks), "/", splits_[ranks]++), store_);
    if (cuda_ && !cuda) cuda = make_.nccl(meeting, members, options);
    auto child = c10::make_intrusive<Backend>(meeting, members, make_, std::move(cuda));
    child->parents_gpu_ = bound_gpu();
    return child;
  });
}

BackendPtr Backend::merge(const StorePtr& store, const OptionsPtr& options, const int& rank,
                          const int& size) {
  return child_once(store, [&]() -> BackendPtr {
    BackendPtr cuda = cuda_ ? nccl()->merge(under("nccl", store), options, rank, size) : nullptr;
    const Members members{
        .rank = rank, .size = size, .name = options->group_name, .timeout = options->timeout};
    return c10::make_intrusive<Backend>(store, members, make_, std::move(cuda));
  });
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  if (cuda_ && device.is_cuda()) nccl()->eagerConnectSingleDevice(device);
}

void Backend::setGroupUid(const std::string& name) {
  c10d::Backend::setGroupUid(name);
  for (const auto& side : sides()) side->setGroupUid(name);
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  for (const auto& side : connections()) side->setTimeout(timeout);
}

void Backend::setSequenceNumberForGroup() {
  for (const auto& side : sides()) side->setSequenceNumberForGroup();
}

std::uint64_t Backend::getSequenceNumberForGroup() {
  std::uint64_t calls = 0;
  for (const auto& side : sides()) calls += side->getSequenceNumberForGroup();
  return calls;
}

void Backend::enableCollectivesTiming() {
  for (const auto& side : sides()) side->enableCollectivesTiming();
}

void Backend::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  primary()->registerOnCompletionHook(std::move(hook));
  // hasHooks() is not virtual, and decides whether destroy_process_group waits for the hook.
  onCompletionHook_ = [](const std::shared_ptr<c10d::WorkInfo>&) {};
}

c10d::ErrorType Backend::getError() {
  for (const BackendPtr& link : nccl_links_of(primary())) {
    if (link->getError() != c10d::ErrorType::SUCCESS) return link->getError();
  }
  return primary()->getError();
}

void Backend::abort() {
  // First, so that whoever sees a transfer end early also sees why.
  *aborted_ = true;
  if (cuda_) end_nccl_links(cuda_, true);
  for (const auto& side : connections()) side->abort();
}

void Backend::shutdown() {
  if (cuda_) end_nccl_links(cuda_, false);
  for (const auto& side : connections()) side->shutdown();
}

}  // namespace fp8comm::plugin
