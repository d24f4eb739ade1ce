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

  void bare_all_gather(const std::byte* send, std::byte* receive, std::int64_t count,
                       DType dtype) override {
    const ncclDataType_t type = dtype == DType::bf16  ? ncclBfloat16
                                : dtype == DType::f16 ? ncclFloat16
                                                      : ncclFloat32;
    check(ncclAllGather(send, receive, count, type, comm_.get(), stream_), "ncclAllGather");
  }

 private:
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
