#include "plugin/csrc/transport/group_transport.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>
#include <torch/csrc/Exceptions.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <random>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <utility>

#include "fp8comm/error.hpp"
#include "plugin/csrc/backend/backend.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/torch_allocator.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "plugin/csrc/transport/coalescing.hpp"
#include "plugin/csrc/transport/joint_work.hpp"
#include "plugin/csrc/transport/nodes.hpp"
#include "src/bridge/communicator.hpp"
#include "src/bridge/runtime.hpp"

namespace fp8comm::plugin {
namespace {

using bridge::Call;
using bridge::Join;
using PeerBuffers = std::span<const bridge::PeerBuffer>;

/// The tensors through which c10d sees the core's memory in one transfer.
///
/// Gloo records its streams on a CUDA tensor's storage, and the cudaMallocAsync allocator refuses
/// that for all but a whole allocation of its own. So such a backend is given copies.
class Buffers {
 public:
  Buffers(Stream stream, bool copies) : stream_(stream), copies_(copies) {}

  /// A copy is kept until the join: a coalesced send has not been launched when its call returns.
  at::Tensor input(const void* data, std::size_t bytes) {
    const at::Tensor memory = borrow(data, bytes, at::kByte, stream_);
    return copies_ ? inputs_.emplace_back(memory.clone()) : memory;
  }

  at::Tensor output(void* data, std::size_t count, at::ScalarType dtype = at::kByte) {
    const at::Tensor memory = borrow(data, count, dtype, stream_);
    return copies_ ? outputs_.emplace_back(memory, memory.clone()).second : memory;
  }

  /// On the current stream, once that follows the transfer.
  void copy_back() const {
    for (const auto& [memory, copy] : outputs_) {
      memory.copy_(copy);
      if (current_stream(copy.device()).handle != stream_.handle)
        lend(copy, c10::impl::VirtualGuardImpl(at::kCUDA).getStream(copy.device()));
    }
  }

 private:
  Stream stream_;
  bool copies_;
  std::vector<at::Tensor> inputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_;
};

/// A link that has NCCL backends of its own. It has none if this rank is its only member.
struct Link {
  std::vector<bridge::NcclSubgroup> subgroups;
  std::vector<GroupPtr> groups;  ///< By subgroup.
};

std::vector<std::int64_t> sizes_between(std::span<const std::size_t> offsets,
                                        const bridge::LinkRanks& ranks) {
  std::vector<std::int64_t> sizes;
  sizes.reserve(ranks.members.size());
  for (const int member : ranks.members)
    sizes.push_back(static_cast<std::int64_t>(offsets[member + 1] - offsets[member]));
  return sizes;
}

/// Sets the core's sends on Gloo apart from the caller's own.
constexpr int kSendTag = 0x66703863;

WorkPtr send_and_receive(c10d::Backend& backend, const bridge::LinkRanks& ranks, Buffers& buffers,
                         PeerBuffers sends, PeerBuffers receives) {
  std::vector<WorkPtr> works;
  for (const auto [data, bytes, peer] : receives) {
    Tensors part{buffers.output(data, bytes)};
    works.push_back(backend.recv(part, ranks.place_of(peer), kSendTag));
  }
  for (const auto [data, bytes, peer] : sends) {
    Tensors part{buffers.input(data, bytes)};
    works.push_back(backend.send(part, ranks.place_of(peer), kSendTag));
  }
  return join_works(std::move(works));
}

/// Makes the calls of `start` one operation of NCCL's.
template <typename Start>
WorkPtr coalesced(c10d::Backend& backend, Start start) {
  backend.startCoalescing();
  try {
    start();
  } catch (...) {
    // An open NCCL group would swallow this thread's later calls.
    backend.endCoalescing();
    throw;
  }
  return backend.endCoalescing();
}

thread_local bool sends_own_traffic = false;

template <typename Step>
auto as_own_traffic(const Call& call, Step step) {
  const auto restore = c10::make_scope_exit(
      [before = std::exchange(sends_own_traffic, true)] { sends_own_traffic = before; });
  try {
    return step();
  } catch (const c10::Error& error) {
    throw CommunicationError(c10::str(describe(call), ": ", error.what_without_backtrace()));
  } catch (python_error& error) {
    error.persist();  // A dispatch mode has raised, and left its text with the interpreter.
    throw CommunicationError(c10::str(describe(call), ": ", error.what()));
  } catch (const std::exception& error) {
    throw CommunicationError(c10::str(describe(call), ": ", error.what()));
  }
}

/// NCCL runs a call that is not asynchronous on the current stream, and returns no work for it.
/// Its wait() orders the current stream, where Gloo's blocks the thread.
Join join_for(const Call& call, WorkPtr work, Buffers buffers,
              std::chrono::milliseconds timeout = kNoTimeout) {
  const bool is_pending = work && call.overlap;
  Join join = [call, work = std::move(work), buffers = std::move(buffers), timeout] {
    if (work) as_own_traffic(call, [&] { work->wait(timeout); });
    buffers.copy_back();
  };
  if (is_pending) return join;
  join();
  return {};
}

/// Under TORCH_NCCL_BLOCKING_WAIT there is no watchdog: only a wait() on a work has a timeout.
bool nccl_waits_block() {
  return c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false);
}

/// The backend, or null unless it keeps track of errors. The base class throws where a backend does
/// not.
BackendPtr if_watched(BackendPtr backend) {
  try {
    backend->getError();
    return backend;
  } catch (const c10::Error&) {
    return nullptr;
  }
}

void require_no_error(c10d::Backend& backend) {
  const c10d::ErrorType error = backend.getError();
  if (error == c10d::ErrorType::SUCCESS) return;
  throw CommunicationError(
      c10::str("fp8comm: a call on this group has ",
               error == c10d::ErrorType::TIMEOUT ? "timed out" : "failed",
               ", and results since then are not to be used; PyTorch's log names the call"));
}

/// The timeout for waits that the backend does not see: those of peer memory and of the store.
std::chrono::milliseconds timeout_of(c10d::Backend& backend) {
  try {
    // To c10d, zero means no timeout.
    const auto options = backend.getBackendOptions();
    if (options && options->timeout.count() > 0) return options->timeout;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): not every backend has options.
  }
  return ::kBackendDefaultTimeout;
}

/// The backend that does the work, which for "fp8" on CUDA is its NCCL.
BackendPtr side_of(const BackendPtr& backend, at::DeviceType device) {
  auto* ours = dynamic_cast<Backend*>(backend.get());
  return ours != nullptr && device == at::kCUDA ? ours->primary() : backend;
}

/// By its class, since others take its name too, but coalesce only sends and receives.
bool is_old_nccl(const c10d::Backend& side) {
  return c10::demangle(typeid(side).name()) == "c10d::ProcessGroupNCCL";
}

bool is_new_nccl(const c10d::Backend& side) {
  const std::string name = side.getBackendName();
  return name == "nccl2" || name == "nccl-lazy";
}

BackendPtr watched_backend(const GroupPtr& group) {
  const std::vector<at::Device> devices = group->getDeviceTypes();
  if (std::ranges::find(devices, at::Device(at::kCUDA)) == devices.end()) return nullptr;
  return if_watched(group->getBackend(at::kCUDA));
}

void require_device(c10d::ProcessGroup& group, const Call& call) {
  const std::vector<at::Device> devices = group.getDeviceTypes();
  const at::Device kind = device_of(call.stream).type();
  if (std::ranges::find(devices, kind) != devices.end()) return;
  throw Unsupported(c10::str(call.operation, ": x is on ", kind, "; the group's backend takes ",
                             c10::Join(" and ", devices)));
}

/// Each transfer goes to the group that `group` returns at the time or, if that is null, to `side`.
class GroupTransport final : public bridge::Transport {
 public:
  GroupTransport(CurrentGroup group, BackendPtr side, StorePtr store,
                 std::vector<std::uint64_t> nodes, AbortFlag aborted)
      : group_(std::move(group)),
        side_(std::move(side)),
        store_(std::move(store)),
        rank_(side_ ? side_->getRank() : group_()->getRank()),
        nodes_(std::move(nodes)),
        aborted_(std::move(aborted)),
        watched_(side_ ? if_watched(side_) : watched_backend(group_())) {
    for (int member = 0; member < size(); ++member) whole_.members.push_back(member);
  }

  int rank() const override { return rank_; }
  const std::vector<std::uint64_t>& nodes() const override { return nodes_; }

  void accept(const Call& call) const override {
    if (const GroupPtr group = group_()) require_device(*group, call);
    if (!call.stream.is_cuda() || !is_coalescing()) return;
    throw Unsupported(c10::str(call.operation, ": NCCL is coalescing calls on this thread; ",
                               "make the call outside _coalescing_manager"));
  }

  bool can_be_captured() const override {
    const std::string name = cuda_backend().getBackendName();
    return name == "fp8" || name.starts_with("nccl");
  }

  std::optional<std::chrono::milliseconds> owners_timeout(Stream stream) const override {
    return timeout_of(backend_for(device_of(stream).type()));
  }

  AbortFlag abort_flag() const override { return aborted_; }

  // A transfer on CUDA fails after its call has returned, and most leave no work to ask.
  void check() const override {
    if (aborted_ && *aborted_) throw CommunicationError("fp8comm: this group has been aborted");
    if (watched_) require_no_error(*watched_);
    for (c10d::Backend* link : watched_links_) {
      if (link != nullptr) require_no_error(*link);
    }
  }

  // Gloo connects all pairs anyway, so it serves as its own links, but it sends only CPU tensors.
  bool has_links(Stream stream) const override {
    const BackendPtr side = side_for(device_of(stream).type());
    if (stream.is_cuda()) return is_old_nccl(*side) || is_new_nccl(*side);
    return side->getBackendName() == "gloo" || side->getBackendName() == "fp8";
  }

  void connect_link(const Call& call, const bridge::LinkRanks& ranks) override {
    if (!call.stream.is_cuda()) return;
    // A dispatch mode must not see calls that only a link's first use makes.
    const c10::impl::ExcludeDispatchKeyGuard without_modes(c10::python_ks);
    std::random_device source;
    const std::uint64_t own_key = std::uint64_t{source()} << 32 | source();
    const std::vector keys =
        bridge::share(*this, {call.operation, call.sequence, call.stream}, own_key);
    check();  // An aborted gather leaves no key.
    const auto level = static_cast<std::size_t>(call.level);
    Link& link = nccl_links_[level];
    link = {bridge::nccl_subgroups(call.level, ranks, rank_)};
    for (std::size_t index = 0; index < link.subgroups.size(); ++index) {
      const bridge::NcclSubgroup& subgroup = link.subgroups[index];
      link.groups.push_back(as_own_traffic(call, [&] {
        return nccl_link(side_for(at::kCUDA), call, subgroup, index, store_,
                         keys[subgroup.ranks.members.front()]);
      }));
      watched_links_[level * bridge::kMostSubgroups + index] =
          link.groups.back()->getBackend(at::kCUDA).get();
    }
    if (!link.groups.empty()) bridge::greet(*this, call, ranks.peers);
  }

  Join all_gather(const Call& call, const std::byte* send, std::byte* receive,
                  std::size_t bytes_per_rank) override {
    Buffers buffers = buffers_for(call);
    at::Tensor input = buffers.input(send, bytes_per_rank);
    // FSDP2's memory tracker fails on an output that it has not seen an operator return.
    at::Tensor output = buffers.output(receive, bytes_per_rank * size()).alias();
    c10d::AllgatherOptions options;
    options.asyncOp = call.overlap || needs_wait(call);
#ifdef FP8COMM_C10D_HAS_all_gather_single
    const auto start = [&](auto& target) {
      return target.all_gather_single(output, input, options);
    };
#else
    const auto start = [&](auto& target) { return target._allgather_base(output, input, options); };
#endif
    return join_for(call, issue(call, start), buffers);
  }

  // A broadcast from each rank, which NCCL fuses into one kernel. Gloo has no uneven gather.
  Join all_gather_uneven(const Call& call, std::byte* buffer,
                         std::span<const std::size_t> offsets) override {
    Buffers buffers = buffers_for(call);
    Tensors parts;
    for (int root = 0; root < size(); ++root)
      parts.push_back(buffers.output(buffer + offsets[root], offsets[root + 1] - offsets[root]));
    const auto start = [&] {
      const c10d::Backend& side = *side_for(device_of(call.stream).type());
      if (is_old_nccl(side)) return coalesced(cuda_backend(), [&] { broadcast_each(parts); });
      // The new backend fuses only the broadcasts of a list. It takes a list whose first two
      // tensors are empty for one whose tensors are all the same.
      if (is_new_nccl(side) && offsets[2] > offsets[0]) return gather_list(call, parts);
      return join_works(broadcast_each(parts));
    };
    return join_for(call, as_own_traffic(call, start), buffers);
  }

  void all_reduce_max(const Call& call, std::int32_t* values, std::size_t count) override {
    Buffers buffers = buffers_for(call);
    std::vector tensors{buffers.output(values, count, at::kInt)};
    c10d::AllreduceOptions options;
    options.reduceOp = c10d::ReduceOp::MAX;
    options.asyncOp = needs_wait(call);
    const WorkPtr work =
        issue(call, [&](auto& target) { return target.allreduce(tensors, options); });
    if (work) as_own_traffic(call, [&] { work->wait(); });
    buffers.copy_back();
  }

  // On the group, a rank with nothing to send or receive calls too: c10d matches collectives by
  // their order. On a link of NCCL's, whose all-to-all is only sends, a rank with empty parts makes
  // just the other sends, and so does one whose link has several subgroups.
  Join all_to_all(const Call& call, const std::byte* send,
                  std::span<const std::size_t> send_offsets, std::byte* receive,
                  std::span<const std::size_t> receive_offsets) override {
    const auto as_sends = [&] {
      return Transport::all_to_all(call, send, send_offsets, receive, receive_offsets);
    };
    const Link* link = link_of(call);
    if (link != nullptr && link->subgroups.size() != 1) return as_sends();
    const bridge::LinkRanks& ranks = link != nullptr ? link->subgroups.front().ranks : whole_;
    std::vector input_sizes = sizes_between(send_offsets, ranks);
    std::vector output_sizes = sizes_between(receive_offsets, ranks);
    const auto is_full = [](const auto& sizes) { return std::ranges::count(sizes, 0) == 1; };
    if (link != nullptr && !(is_full(input_sizes) && is_full(output_sizes))) return as_sends();
    Buffers buffers = buffers_for(call);
    at::Tensor input =
        buffers.input(send + send_offsets.front(), send_offsets.back() - send_offsets.front());
    at::Tensor output = buffers.output(receive + receive_offsets.front(),
                                       receive_offsets.back() - receive_offsets.front());
    c10d::AllToAllOptions options;
    options.asyncOp = call.overlap || needs_wait(call);
    const auto start = [&](auto& target) {
#ifdef FP8COMM_C10D_HAS_all_to_all_single
      return target.all_to_all_single(output, input, output_sizes, input_sizes, options);
#else
      return target.alltoall_base(output, input, output_sizes, input_sizes, options);
#endif
    };
    return join_for(call, issue(call, start), buffers);
  }

  // Only links make it, with at most one buffer to each peer and one from it.
  Join transfer(const Call& call, PeerBuffers sends, PeerBuffers receives) override {
    if (sends.empty() && receives.empty()) return {};
    if (const Link* link = link_of(call)) {
      return bridge::transfer_by_subgroups(
          link->subgroups, call, sends, receives,
          std::bind_front(&GroupTransport::transfer_in_subgroup, this));
    }
    Buffers buffers(call.stream, false);
    c10d::Backend& gloo = *side_for(at::kCPU);
    const WorkPtr work = as_own_traffic(
        call, [&] { return send_and_receive(gloo, whole_, buffers, sends, receives); });
    // By themselves, Gloo's sends keep the timeout that the group had when it connected.
    return join_for(call, work, buffers, timeout_of(gloo));
  }

  Join broadcast(const Call& call, std::byte* buffer, std::size_t bytes, int root) override {
    Buffers buffers = buffers_for(call);
    std::vector tensors{root == rank() ? buffers.input(buffer, bytes)
                                       : buffers.output(buffer, bytes)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    options.asyncOp = call.overlap || needs_wait(call);
    const auto start = [&](auto& target) { return target.broadcast(tensors, options); };
    return join_for(call, issue(call, start), buffers);
  }

 private:
  /// A group and a backend have the same collectives, but no common base.
  template <typename Start>
  WorkPtr on_target(Start start) const {
    const GroupPtr group = group_();
    return group ? start(*group) : start(*side_);
  }

  template <typename Start>
  WorkPtr issue(const Call& call, Start start, std::size_t subgroup = 0) const {
    return as_own_traffic(call, [&] {
      const Link* link = link_of(call);
      if (link == nullptr) return on_target(start);
      c10d::Backend& backend = timed(*link->groups[subgroup]);
      return group_() ? start(*link->groups[subgroup]) : start(backend);
    });
  }

  /// Null where the group itself carries the call.
  const Link* link_of(const Call& call) const {
    if (!call.stream.is_cuda() || call.level == bridge::Level::group) return nullptr;
    return &nccl_links_[static_cast<std::size_t>(call.level)];
  }

  /// A subgroup's backend, with the timeout that the group has now.
  c10d::Backend& timed(c10d::ProcessGroup& subgroup) const {
    c10d::Backend& backend = *subgroup.getBackend(at::kCUDA);
    const std::chrono::milliseconds timeout = timeout_of(cuda_backend());
    if (timeout != timeout_of(backend)) backend.setTimeout(timeout);
    return backend;
  }

  BackendPtr side_for(at::DeviceType device) const {
    return side_ ? side_ : side_of(group_()->getBackend(device), device);
  }

  c10d::Backend& backend_for(at::DeviceType device) const {
    const GroupPtr group = group_();
    return group ? *group->getBackend(device) : *side_;
  }

  c10d::Backend& cuda_backend() const { return backend_for(at::kCUDA); }

  Buffers buffers_for(const Call& call) const {
    return {call.stream, call.stream.is_cuda() && cuda_backend().getBackendName() == "gloo"};
  }

  std::vector<WorkPtr> broadcast_each(const Tensors& parts) {
    std::vector<WorkPtr> works;
    for (int root = 0; root < size(); ++root) {
      if (parts[root].numel() == 0) continue;
      Tensors part{parts[root]};
      c10d::BroadcastOptions options;
      options.rootRank = root;
      // NCCL's watchdog follows a fused call only on NCCL's own stream.
      options.asyncOp = true;
      works.push_back(on_target([&](auto& target) { return target.broadcast(part, options); }));
    }
    return works;
  }

  Join transfer_in_subgroup(std::size_t index, const Call& call, PeerBuffers sends,
                            PeerBuffers receives) {
    const Link& link = *link_of(call);
    const bridge::LinkRanks& ranks = link.subgroups[index].ranks;
    const std::size_t others = ranks.members.size() - 1;
    if (sends.size() == others && receives.size() == others)
      return exchange_with_all(index, call, sends, receives);
    // NCCL's backend records its stream on the tensors of a send, as Gloo does on all CUDA tensors.
    Buffers buffers(call.stream, true);
    c10d::Backend& backend = timed(*link.groups[index]);
    const auto start = [&] { return send_and_receive(backend, ranks, buffers, sends, receives); };
    const WorkPtr work = as_own_traffic(call, [&] { return coalesced(backend, start); });
    return join_for(call, work, buffers);
  }

  /// One call of c10d costs the host far less than a send to each peer.
  Join exchange_with_all(std::size_t index, const Call& call, PeerBuffers sends,
                         PeerBuffers receives) {
    const bridge::LinkRanks& ranks = link_of(call)->subgroups[index].ranks;
    const auto by_member = [&](PeerBuffers list) {
      Tensors tensors(ranks.members.size());
      tensors[ranks.place_of(rank_)] = borrow(list.front().data, 0, at::kByte, call.stream);
      for (const auto [data, bytes, peer] : list)
        tensors[ranks.place_of(peer)] = borrow(data, bytes, at::kByte, call.stream);
      return tensors;
    };
    Tensors inputs = by_member(sends);
    Tensors outputs = by_member(receives);
    c10d::AllToAllOptions options;
    options.asyncOp = call.overlap || needs_wait(call);
    const auto start = [&](auto& target) { return target.alltoall(outputs, inputs, options); };
    return join_for(call, issue(call, start, index), buffers_for(call));
  }

  WorkPtr gather_list(const Call& call, const Tensors& parts) {
    TensorLists outputs{parts};
    Tensors input{parts[rank()]};
    c10d::AllgatherOptions options;
    options.asyncOp = call.overlap || needs_wait(call);
    return on_target([&](auto& target) { return target.allgather(outputs, input, options); });
  }

  /// Whether the transfer would have no timeout without a work to wait for.
  bool needs_wait(const Call& call) const {
    return waits_block_ && call.stream.is_cuda() && !bridge::is_capturing(call.stream);
  }

  CurrentGroup group_;
  BackendPtr side_;
  StorePtr store_;
  int rank_;
  std::vector<std::uint64_t> nodes_;
  AbortFlag aborted_;
  BackendPtr watched_;
  bridge::LinkRanks whole_;
  // By level, from their first use.
  std::array<Link, bridge::kLevels> nccl_links_;
  std::array<std::atomic<c10d::Backend*>, bridge::kLevels * bridge::kMostSubgroups>
      watched_links_{};
  bool waits_block_ = nccl_waits_block();
};

Options torch_options(c10d::Backend& backend) {
  return bridge::resolve({.timeout = timeout_of(backend), .allocator = torch_allocator()});
}

const Backend* our_backend(c10d::ProcessGroup& group) {
  for (const at::Device device : group.getDeviceTypes()) {
    const BackendPtr backend = group.getBackend(device.type());
    if (const auto* ours = dynamic_cast<const Backend*>(backend.get())) return ours;
  }
  return nullptr;
}

/// The device on which `group` can be used now, whatever the caller's tensors turn out to be on.
/// Unset if it has several backends, which other threads may be using, or if its GPU is not known.
std::optional<at::Device> usable_device(c10d::ProcessGroup& group) {
  const std::vector<at::Device> devices = group.getDeviceTypes();
  const auto backend_of = [&](at::Device device) { return group.getBackend(device.type()).get(); };
  if (std::ranges::count(devices, backend_of(devices[0]), backend_of) != std::ssize(devices)) {
    return {};
  }
  if (std::ranges::any_of(devices, &at::Device::is_cpu)) return at::kCPU;
  const std::optional<at::Device> gpu = group.getBoundDeviceId();
  if (!gpu || !gpu->is_cuda() || is_coalescing()) return {};
  const Stream stream = current_stream(*gpu);
  const bridge::DeviceGuard guard(stream);
  return bridge::is_capturing(stream) ? std::nullopt : gpu;
}

/// Collective, and blocks. The group's store is the second choice: up to PyTorch 2.13, a group that
/// was split off may have another prefix there on each rank, which NCCL never notices.
std::vector<std::uint64_t> nodes_of(c10d::ProcessGroup& group, std::chrono::milliseconds timeout) {
  const std::optional<at::Device> device = usable_device(group);
  if (!device) return exchange_nodes(*group.getStore(), group.getRank(), group.getSize(), timeout);
  // A dispatch mode must not see calls that only a group's first use makes.
  const c10::impl::ExcludeDispatchKeyGuard without_modes(c10::python_ks);
  const c10::DeviceGuard guard(*device);
  GroupTransport transport([] { return GroupPtr(); }, group.getBackend(device->type()), nullptr,
                           std::vector<std::uint64_t>(group.getSize()), nullptr);
  return bridge::share(transport, {"meeting at the group's first use", 0, current_stream(*device)},
                       bridge::node_id());
}

}  // namespace

Communicator communicator_on(const GroupPtr& group) {
  const BackendPtr first = group->getBackend(group->getDeviceTypes().at(0).type());
  const Options options = torch_options(*first);
  std::vector<std::uint64_t> nodes(group->getSize());
  AbortFlag aborted;
  if (const Backend* ours = our_backend(*group)) {
    nodes = ours->nodes();
    aborted = ours->abort_flag();
  } else if (first->getBackendName() != "fake") {
    // PyTorch's stand-in for a job that is not there has no other ranks to ask.
    nodes = nodes_of(*group, options.timeout);
  }
  auto transport = std::make_unique<GroupTransport>(
      [group] { return group; }, nullptr, group->getStore(), std::move(nodes), std::move(aborted));
  return bridge::make_communicator(std::move(transport), options);
}

Communicator communicator_on(BackendPtr side, CurrentGroup group, StorePtr store,
                             std::vector<std::uint64_t> nodes, AbortFlag aborted) {
  const Options options = torch_options(*side);
  auto transport = std::make_unique<GroupTransport>(
      std::move(group), std::move(side), std::move(store), std::move(nodes), std::move(aborted));
  return bridge::make_communicator(std::move(transport), options);
}

bool is_own_traffic() { return sends_own_traffic; }

}  // namespace fp8comm::plugin
