#include "plugin/csrc/backend/side_communicator.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <utility>

#include "fp8comm/error.hpp"
#include "plugin/csrc/backend/done_work.hpp"
#include "plugin/csrc/backend/retyped_work.hpp"
#include "plugin/csrc/backend/run_request.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "plugin/csrc/ops/views.hpp"
#include "plugin/csrc/transport/coalescing.hpp"

namespace fp8comm::plugin {
namespace {

/// These errors reach Python through PyTorch's bindings, which know only its own.
template <typename Step>
auto with_torch_errors(Step step) {
  try {
    return step();
  } catch (const InvalidArgument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  } catch (const Unsupported& error) {
    C10_THROW_ERROR(NotImplementedError, error.what());
  } catch (const OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  } catch (const CommunicationError& error) {
    C10_THROW_ERROR(DistBackendError, error.what());
  }
}

c10d::OpType op_type_of(Collective collective) {
  using enum c10d::OpType;
  constexpr std::array kTypes = {ALLREDUCE, REDUCE, REDUCE_SCATTER, ALLGATHER, ALLTOALL};
  return kTypes[static_cast<std::size_t>(collective)];
}

void lend_all(const Request& request, c10::Stream side) {
  for (const Item& item : request.items) {
    for (const at::Tensor& tensor : flatten({item.inputs, item.outputs})) lend(tensor, side);
  }
  const auto* factor =
      dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(request.op.supplement_.get());
  if (factor != nullptr && factor->tensor_factor.defined() && factor->tensor_factor.is_cuda()) {
    lend(factor->tensor_factor, side);
  }
}

}  // namespace

SideCommunicator::SideCommunicator(BackendPtr side, StorePtr store,
                                   std::vector<std::uint64_t> nodes, AbortFlag aborted,
                                   std::function<BackendPtr()> connect)
    : side_(std::move(side)), connect_(std::move(connect)), core_(with_torch_errors([&] {
        return communicator_on(
            side_, [this] { return current_group(); }, std::move(store), std::move(nodes),
            std::move(aborted));
      })) {}

void SideCommunicator::attach(std::weak_ptr<const GroupPtr> group) {
  const std::lock_guard lock(launch_mutex_);
  group_ = std::move(group);
}

// The backend's own calls have already passed through the process group.
GroupPtr SideCommunicator::current_group() const {
  const auto group = is_launching_ ? nullptr : group_.lock();
  return group ? *group : GroupPtr();
}

WorkPtr SideCommunicator::run(Request request) {
  request.check(core_.rank(), core_.size());
  const at::Device device = request.sample().device();
  if (device.is_cpu() || !is_coalescing()) return launch(request);
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device);
  after_coalescing([self = shared_from_this(), request = std::move(request), stream] {
    const c10::StreamGuard guard(stream);
    return self->launch(request);
  });
  return nullptr;
}

WorkPtr SideCommunicator::launch(const Request& request) {
  const at::Device device = request.sample().device();
  const auto run_here = [&] { with_torch_errors([&] { run_request(request, core_, *side_); }); };
  const c10d::OpType type = op_type_of(request.collective);
  Tensors outputs;
  for (const Item& item : request.items) {
    outputs.insert(outputs.end(), item.outputs.begin(), item.outputs.end());
  }

  const std::lock_guard lock(launch_mutex_);
  is_launching_ = true;
  const auto launched = c10::make_scope_exit([this] { is_launching_ = false; });
  const c10::DeviceGuard device_guard(device);
  if (device.is_cpu() || !request.async_op) {
    run_here();
    return device.is_cpu() ? done_work(type, std::move(outputs)) : nullptr;
  }

  // NCCL runs asynchronous calls in turn on one stream, and callers wait only for the last, or
  // feed one's output to the next. That stream is private, so this call is put between two marks.
  const WorkPtr earlier = mark_nccl_stream(device);
  c10::OptionalStreamGuard stream_guard;
  if (can_use_side_stream(device)) {
    if (!stream_ || stream_->device() != device) stream_ = make_side_stream(device);
    stream_guard.reset_stream(*stream_);
    lend_all(request, *stream_);
  }
  earlier->wait();
  run_here();
  return retype(mark_nccl_stream(device), std::move(outputs), type);
}

/// NCCL drops an empty broadcast, but PyTorch still has NCCL's stream follow the current one, and
/// gives a handle with a future and a timeout.
WorkPtr SideCommunicator::mark_nccl_stream(at::Device device) {
  Tensors nothing{at::empty({0}, at::dtype(at::kByte).device(device))};
  c10d::BroadcastOptions options;
  options.asyncOp = true;
  return side_->broadcast(nothing, options);
}

std::vector<std::int64_t> SideCommunicator::max_among_ranks(
    const std::vector<std::int64_t>& values) {
  BackendPtr gloo = host_channel();
  if (!gloo) {
    gloo = connect_();
    const std::lock_guard lock(mutex_);
    host_channel_ = gloo;
  }
  // Gloo's all-to-all takes one step, where its all-reduce goes twice round a ring.
  at::Tensor own = borrow(values.data(), values.size(), at::kLong, Stream::host())
                       .expand({core_.size(), -1})
                       .contiguous();
  at::Tensor all = own.new_empty(own.sizes());
  std::vector<std::int64_t> even;
  gloo->alltoall_base(all, own, even, even)->wait();
  const at::Tensor most = all.amax(0);
  return {most.const_data_ptr<std::int64_t>(), most.const_data_ptr<std::int64_t>() + most.numel()};
}

BackendPtr SideCommunicator::host_channel() const {
  const std::lock_guard lock(mutex_);
  return host_channel_;
}

void SideCommunicator::count(std::span<const SentBytes> messages) {
  if (core_.size() == 1) return;
  const auto is_remote = [&](int peer) {
    return core_.node_of(peer) != core_.node_of(core_.rank());
  };
  const std::lock_guard lock(mutex_);
  ++passed_through_.collectives;
  for (const auto [bytes, peer] : messages) {
    if (peer == core_.rank()) continue;
    passed_through_.original_bytes += bytes;
    passed_through_.wire_bytes += bytes;
    bool leaves = peer != SentBytes::kToAll && is_remote(peer);
    for (int rank = 0; peer == SentBytes::kToAll && !leaves && rank < core_.size(); ++rank) {
      leaves = is_remote(rank);
    }
    if (leaves) passed_through_.internode_bytes += bytes;
  }
}

void SideCommunicator::count_fallbacks(std::span<const std::string_view> reasons) {
  const std::lock_guard lock(mutex_);
  for (const std::string_view reason : reasons) ++passed_through_.fallbacks[std::string(reason)];
}

Stats SideCommunicator::stats() const {
  Stats total = core_.stats();
  const std::lock_guard lock(mutex_);
  return total += passed_through_;
}

}  // namespace fp8comm::plugin
