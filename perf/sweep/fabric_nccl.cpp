#include <fmt/core.h>
#include <nccl.h>

#include <cstring>
#include <type_traits>

#include "fp8comm/error.hpp"
#include "fp8comm/nccl.hpp"
#include "perf/sweep/fabric.hpp"

namespace fp8comm::perf {
namespace {

void check(ncclResult_t status, std::string_view call) {
  if (status != ncclSuccess) {
    throw CommunicationError(
        fmt::format("{}: {}: {}", call, ncclGetErrorString(status), ncclGetLastError(nullptr)));
  }
}

ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::bf16) return ncclBfloat16;
  if (dtype == DType::f16) return ncclFloat16;
  if (dtype == DType::f32) return ncclFloat32;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0)
  return dtype == DType::e5m2 ? ncclFloat8e5m2 : ncclFloat8e4m3;
#else
  throw Unsupported("--baseline is 'fp8', which needs a build with NCCL 2.24 or later");
#endif
}

ncclRedOp_t nccl_op(ReduceOp op) {
  if (op == ReduceOp::avg) return ncclAvg;
  if (op == ReduceOp::min) return ncclMin;
  return op == ReduceOp::max ? ncclMax : ncclSum;
}

using NcclComm = std::unique_ptr<std::remove_pointer_t<ncclComm_t>, decltype(&ncclCommDestroy)>;

NcclComm connect(const Job& job) {
  ncclUniqueId id{};
  if (job.rank() == 0) id = make_nccl_id();
  const std::string shared = job.gather({id.internal, sizeof id.internal}).front();
  std::memcpy(id.internal, shared.data(), sizeof id.internal);
  ncclComm_t comm = nullptr;
  check(ncclCommInitRank(&comm, job.size(), id, job.rank()), "ncclCommInitRank");
  return {comm, &ncclCommDestroy};
}

/// The library borrows the baseline's communicator, so both have the same rings and sockets.
class NcclFabric final : public Fabric {
 public:
  NcclFabric(const Job& job, const Memory& memory, const Options& options)
      : stream_(static_cast<cudaStream_t>(memory.stream().handle)),
        comm_(connect(job)),
        communicator_(borrow_nccl_communicator(comm_.get(), options)) {}

  Communicator& communicator() override { return communicator_; }

  void run(const BareCall& call) override {
    const ncclDataType_t type = nccl_type(call.dtype);
    const ncclRedOp_t op = nccl_op(call.op);
    const void* send = call.send.data();
    void* receive = call.receive.data();
    const std::size_t sent = call.send.size() / size_of(call.dtype);
    const std::size_t received = call.receive.size() / size_of(call.dtype);
    ncclComm_t comm = comm_.get();
    switch (call.pattern) {
      case Pattern::all_gather:
        return check(ncclAllGather(send, receive, sent, type, comm, stream_), "ncclAllGather");
      case Pattern::reduce_scatter:
        return check(ncclReduceScatter(send, receive, received, type, op, comm, stream_),
                     "ncclReduceScatter");
      case Pattern::all_reduce:
        return check(ncclAllReduce(send, receive, sent, type, op, comm, stream_), "ncclAllReduce");
      case Pattern::reduce:
        return check(ncclReduce(send, receive, sent, type, op, call.root, comm, stream_),
                     "ncclReduce");
      case Pattern::broadcast:
        return check(ncclBroadcast(receive, receive, received, type, call.root, comm, stream_),
                     "ncclBroadcast");
      default:
        return send_and_receive(call);
    }
  }

  [[nodiscard]] std::string_view how_it_reduces() const override { return "NCCL's own reduction"; }

 private:
  void send_and_receive(const BareCall& call) {
    const ncclDataType_t type = nccl_type(call.dtype);
    const std::byte* send = call.send.data();
    std::byte* receive = call.receive.data();
    check(ncclGroupStart(), "ncclGroupStart");
    ncclResult_t status = ncclSuccess;
    for (int peer = 0; peer < communicator_.size(); ++peer) {
      const std::int64_t sent = call.send_counts[peer];
      const std::int64_t received = call.receive_counts[peer];
      if (sent > 0 && status == ncclSuccess) {
        status = ncclSend(send, sent, type, peer, comm_.get(), stream_);
      }
      if (received > 0 && status == ncclSuccess) {
        status = ncclRecv(receive, received, type, peer, comm_.get(), stream_);
      }
      send += sent * size_of(call.dtype);
      receive += received * size_of(call.dtype);
    }
    const ncclResult_t ended = ncclGroupEnd();
    check(status, "ncclSend or ncclRecv");
    check(ended, "ncclGroupEnd");
  }

  cudaStream_t stream_;
  NcclComm comm_;
  Communicator communicator_;
};

}  // namespace

std::unique_ptr<Fabric> make_nccl_fabric(const Job& job, const Memory& memory,
                                         const Options& options) {
  return std::make_unique<NcclFabric>(job, memory, options);
}

std::string nccl_version() {
  int code = 0;
  check(ncclGetVersion(&code), "ncclGetVersion");
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

}  // namespace fp8comm::perf
