#include "plugin/csrc/group_transport.hpp"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "fp8comm/error.hpp"
#include "plugin/csrc/backend.hpp"
#include "plugin/csrc/coalescing.hpp"
#include "plugin/csrc/joint_work.hpp"
#include "plugin/csrc/nodes.hpp"
#include "plugin/csrc/streams.hpp"
#include "plugin/csrc/torch_allocator.hpp"
#include "plugin/csrc/views.hpp"
#include "src/collectives/make_communicator.hpp"

namespace fp8comm::plugin {
namespace {

using detail::Call;
using detail::Join;

/// The parts of a buffer, as c10d's all-to-all takes them.
struct Splits {
  Splits(const std::byte* buffer, std::span<const std::size_t> offsets, Stream stream)
      : tensor(
            borrow(buffer + offsets.front(), offsets.back() - offsets.front(), at::kByte, stream)) {
    for (std::size_t r = 1; r < offsets.size(); ++r) {
      sizes.push_back(static_cast<std::int64_t>(offsets[r] - offsets[r - 1]));
    }
  }

  at::Tensor tensor;
  std::vector<std::int64_t> sizes;
};

thread_local bool sends_own_traffic = false;

template <typename Step>
auto on_behalf_of(const Call& call, Step step) {
  const auto restore = c10::make_scope_exit(
      [before = std::exchange(sends_own_traffic, true)] { sends_own_traffic = before; });
  try {
    return step();
  } catch (const c10::Error& error) {
    throw CommunicationError(c10::str(describe(call), ": ", error.what_without_backtrace()));
  } catch (const std::exception& error) {
    throw CommunicationError(c10::str(describe(call), ": ", error.what()));
  }
}

/// NCCL runs a call that is not asynchronous on the current stream, and returns no work for it.
/// Its wait() orders the current stream, where Gloo's blocks the thread.
Join join_for(const Call& call, WorkPtr work) {
  if (!work) return {};
  Join join = [call, work = std::move(work)] { on_behalf_of(call, [&] { work->wait(); }); };
  if (call.overlap) return join;
  join();
  return {};
}

std::vector<std::uint64_t> nodes_of(c10d::ProcessGroup& group) {
  for (const at::Device device : group.getDeviceTypes()) {
    const BackendPtr backend = group.getBackend(device.type());
    if (const auto* ours = dynamic_cast<const Backend*>(backend.get())) return ours->nodes();
    // PyTorch's stand-in for a job that is not there has no other ranks to ask.
    if (backend->getBackendName() == "fake") return std::vector<std::uint64_t>(group.getSize());
  }
  return exchange_nodes(*group.getStore(), group.getRank(), group.getSize());
}

// A group and a backend have the same collectives, and differ only in these.

c10d::Backend& cuda_backend(c10d::ProcessGroup& group) { return *group.getBackend(at::kCUDA); }
c10d::Backend& cuda_backend(c10d::Backend& side) { return side; }

void require_device(c10d::ProcessGroup& group, const Call& call) {
  const std::vector<at::Device> devices = group.getDeviceTypes();
  const at::Device kind = device_of(call.stream).type();
  if (std::ranges::find(devices, kind) != devices.end()) return;
  throw Unsupported(c10::str(call.operation, ": x is on ", kind, "; the group's backend takes ",
                             c10::Join(" and ", devices)));
}
void require_device(c10d::Backend& /*side*/, const Call& /*call*/) {}

template <typename Group>
class GroupTransport final : public detail::Transport {
 public:
  GroupTransport(c10::intrusive_ptr<Group> group, std::vector<std::uint64_t> nodes)
      : group_(std::move(group)), nodes_(std::move(nodes)) {}

  int rank() const override { return group_->getRank(); }
  const std::vector<std::uint64_t>& nodes() const override { return nodes_; }

  void accept(const Call& call) const override {
    require_device(*group_, call);
    if (!call.stream.is_cuda() || !is_coalescing()) return;
    throw Unsupported(c10::str(call.operation, ": NCCL is coalescing calls on this thread; ",
                               "make the call outside _coalescing_manager"));
  }

  bool can_be_captured() const override {
    const std::string name = cuda_backend(*group_).getBackendName();
    return name == "fp8" || name.starts_with("nccl");
  }

  Join all_gather(const Call& call, const std::byte* send, std::byte* receive,
                  std::size_t bytes_per_rank) override {
    at::Tensor input = borrow(send, bytes_per_rank, at::kByte, call.stream);
    at::Tensor output = borrow(receive, bytes_per_rank * size(), at::kByte, call.stream);
    c10d::AllgatherOptions options;
    options.asyncOp = call.overlap;
#ifdef FP8COMM_C10D_HAS_all_gather_single
    const auto start = [&] { return group_->all_gather_single(output, input, options); };
#else
    const auto start = [&] { return group_->_allgather_base(output, input, options); };
#endif
    return join_for(call, on_behalf_of(call, start));
  }

  // A broadcast from each rank, which NCCL fuses into one kernel. Gloo has no uneven gather.
  Join all_gather_uneven(const Call& call, std::byte* buffer,
                         std::span<const std::size_t> offsets) override {
    const auto start = [&] {
      const bool fuse = call.stream.is_cuda() && cuda_backend(*group_).supportsCoalescing();
      std::vector<WorkPtr> works;
      if (fuse) cuda_backend(*group_).startCoalescing();
      try {
        for (int root = 0; root < size(); ++root) {
          const std::size_t bytes = offsets[root + 1] - offsets[root];
          if (bytes == 0) continue;
          std::vector part{borrow(buffer + offsets[root], bytes, at::kByte, call.stream)};
          c10d::BroadcastOptions options;
          options.rootRank = root;
          // NCCL's watchdog follows a fused call only on NCCL's own stream.
          options.asyncOp = true;
          works.push_back(group_->broadcast(part, options));
        }
      } catch (...) {
        // An open NCCL group would swallow this thread's later calls.
        if (fuse) cuda_backend(*group_).endCoalescing();
        throw;
      }
      return fuse ? cuda_backend(*group_).endCoalescing() : join_works(std::move(works));
    };
    return join_for(call, on_behalf_of(call, start));
  }

  void all_reduce_max(const Call& call, std::int32_t* values, std::size_t count) override {
    std::vector tensors{borrow(values, count, at::kInt, call.stream)};
    c10d::AllreduceOptions options;
    options.reduceOp = c10d::ReduceOp::MAX;
    options.asyncOp = false;
    on_behalf_of(call, [&] {
      if (const WorkPtr work = group_->allreduce(tensors, options)) work->wait();
    });
  }

  // A rank with nothing to send or receive calls too: c10d matches collectives by their order.
  Join all_to_all(const Call& call, const std::byte* send,
                  std::span<const std::size_t> send_offsets, std::byte* receive,
                  std::span<const std::size_t> receive_offsets) override {
    Splits input(send, send_offsets, call.stream);
    Splits output(receive, receive_offsets, call.stream);
    c10d::AllToAllOptions options;
    options.asyncOp = call.overlap;
    const auto start = [&] {
#ifdef FP8COMM_C10D_HAS_all_to_all_single
      return group_->all_to_all_single(output.tensor, input.tensor, output.sizes, input.sizes,
                                       options);
#else
      return group_->alltoall_base(output.tensor, input.tensor, output.sizes, input.sizes, options);
#endif
    };
    return join_for(call, on_behalf_of(call, start));
  }

  Join broadcast(const Call& call, std::byte* buffer, std::size_t bytes, int root) override {
    std::vector tensors{borrow(buffer, bytes, at::kByte, call.stream)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    options.asyncOp = call.overlap;
    return join_for(call, on_behalf_of(call, [&] { return group_->broadcast(tensors, options); }));
  }

 private:
  c10::intrusive_ptr<Group> group_;
  std::vector<std::uint64_t> nodes_;
};

/// The timeout is for peer memory, whose waits the backend does not see.
Options torch_options(c10d::Backend& backend) {
  Options options = detail::resolve({.allocator = torch_allocator()});
  if (*options.peer_memory) options.timeout = backend.getBackendOptions()->timeout;
  return options;
}

}  // namespace

Communicator communicator_on(c10::intrusive_ptr<c10d::ProcessGroup> group) {
  const Options options = torch_options(*group->getBackend(group->getDeviceTypes().at(0).type()));
  std::vector<std::uint64_t> nodes = nodes_of(*group);
  return detail::make_communicator(
      std::make_unique<GroupTransport<c10d::ProcessGroup>>(std::move(group), std::move(nodes)),
      options);
}

Communicator communicator_on(BackendPtr side, std::vector<std::uint64_t> nodes) {
  const Options options = torch_options(*side);
  return detail::make_communicator(
      std::make_unique<GroupTransport<c10d::Backend>>(std::move(side), std::move(nodes)), options);
}

bool is_own_traffic() { return sends_own_traffic; }

}  // namespace fp8comm::plugin
