// The functions of NCCL that PyTorch calls, for rank 0 of a machine that is not there.

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <array>
#include <chrono>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "perf/emulator/echo.hpp"

using fp8comm::emulator::Copies;
using fp8comm::emulator::Cost;
using fp8comm::emulator::Message;
using Numbers = std::vector<std::int64_t>;

/// As in NCCL, one thread uses it at a time.
struct ncclComm {
  int ranks;
  /// Its ranks, and then its minCTAs, maxCTAs and nChannelsPerNetPeer, which are negative if unset.
  Numbers description;
  std::map<Numbers, Cost> costs;
  cudaEvent_t last_transfer = nullptr;
};

namespace {

/// As in published.py.
enum Call : std::int64_t { kAllGather, kReduceScatter, kAllReduce, kAllToAll };

/// A request is a call, a communicator's description, and the bytes of the whole buffer. In their
/// place an all-to-all has the bytes for each rank, or kNoMessage.
using CostFunction = void (*)(const std::int64_t* request, std::int64_t length, Cost* cost);
constexpr std::int64_t kNoMessage = -1;

CostFunction cost_function = nullptr;
thread_local std::string last_error;

/// The sends and receives since ncclGroupStart().
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Message> sends;
  std::vector<Message> receives;
};
thread_local Group open_group;
thread_local int group_depth = 0;

ncclResult_t refuse(const std::string& reason) {
  last_error = "the emulated machine: " + reason;
  return ncclInvalidUsage;
}

template <class Step>
ncclResult_t attempt(Step step) {
  try {
    step();
    return ncclSuccess;
  } catch (const std::exception& error) {
    return refuse(error.what());
  }
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::int64_t bytes_of(std::size_t count, ncclDataType_t type) {
  constexpr std::array kSizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return static_cast<std::int64_t>(count) * kSizes.at(type);
}

std::byte* address(const void* data) { return static_cast<std::byte*>(const_cast<void*>(data)); }

const Cost& cost_of(ncclComm& comm, Call call, const Numbers& bytes) {
  Numbers request{call};
  request.insert(request.end(), comm.description.begin(), comm.description.end());
  request.insert(request.end(), bytes.begin(), bytes.end());
  Cost& cost = comm.costs[request];
  if (cost.channels == 0 && cost_function != nullptr)
    cost_function(request.data(), std::ssize(request), &cost);
  if (cost.channels == 0) throw std::invalid_argument("it has no timing for this call");
  return cost;
}

/// As in NCCL, a communicator's transfers follow one another, whatever their streams.
void transfer(ncclComm& comm, Call call, const Numbers& bytes, const std::vector<Copies>& copies,
              cudaStream_t stream) {
  const Cost& cost = cost_of(comm, call, bytes);
  const auto busy_until = std::chrono::steady_clock::now() + std::chrono::nanoseconds(cost.host_ns);
  while (std::chrono::steady_clock::now() < busy_until) {
  }
  if (comm.last_transfer == nullptr)
    check(cudaEventCreateWithFlags(&comm.last_transfer, cudaEventDisableTiming));
  check(cudaStreamWaitEvent(stream, comm.last_transfer));
  check(launch_transfer(copies, cost, stream));
  check(cudaEventRecord(comm.last_transfer, stream));
}

void exchange(const Group& group) {
  Numbers bytes(group.comm->ranks, kNoMessage);
  for (const Message& send : group.sends)
    bytes.at(send.peer) = std::max<std::int64_t>(bytes.at(send.peer), 0) + send.bytes;
  transfer(*group.comm, kAllToAll, bytes, echo(group.sends, group.receives), group.stream);
}

ncclResult_t add_to_group(std::vector<Message>& list, const void* data, std::size_t count,
                          ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  if (group_depth == 0) return refuse("a send must be in a group with its receive");
  if (open_group.comm != nullptr && (open_group.comm != comm || open_group.stream != stream))
    return refuse("the sends of a group must share a communicator and a stream");
  open_group.comm = comm;
  open_group.stream = stream;
  return attempt([&] { list.push_back({address(data), bytes_of(count, type), peer}); });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the names vary with NCCL.
extern "C" {

[[gnu::visibility("default")]] void fp8comm_emulate(CostFunction function) {
  cost_function = function;
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId /*id*/, int rank,
                                    ncclConfig_t* config) {
  if (rank != 0) return refuse("this process must be rank 0");
  Numbers description{ranks, -1, -1, -1};
  if (config != nullptr) description = {ranks, config->minCTAs, config->maxCTAs, -1};
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
  if (config != nullptr && config->version >= NCCL_VERSION(2, 28, 0))
    description.back() = config->nChannelsPerNetPeer;
#endif
  *comm = new ncclComm{ranks, description};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm != nullptr && comm->last_transfer != nullptr) cudaEventDestroy(comm->last_transfer);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) {
  *ranks = comm->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t /*comm*/, int* rank) {
  *rank = 0;
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* /*factor*/, ncclDataType_t /*type*/,
                                      ncclScalarResidence_t /*where*/, ncclComm_t /*comm*/) {
  *op = ncclSum;
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t /*op*/, ncclComm_t /*comm*/) { return ncclSuccess; }

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return attempt([&] {
    const std::int64_t bytes = bytes_of(count, type);
    transfer(*comm, kAllGather, {bytes * comm->ranks},
             {{address(from), address(to), bytes, comm->ranks, 0, bytes}}, stream);
  });
}

// A reduction reads all of its input, and its result is this rank's own term.
ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  return attempt([&] {
    const std::int64_t bytes = bytes_of(count, type);
    transfer(*comm, kReduceScatter, {bytes * comm->ranks},
             {{address(from) + bytes, nullptr, bytes * (comm->ranks - 1)},
              {address(from), address(to), bytes}},
             stream);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  return attempt([&] {
    const std::int64_t bytes = bytes_of(count, type);
    transfer(*comm, kAllReduce, {bytes}, {{address(from), address(to), bytes}}, stream);
  });
}

// No table has a broadcast. It goes around the ring once, as a gather does.
ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  if (root != 0) return refuse("only rank 0 can broadcast, and shards must be even");
  return attempt([&] {
    const std::int64_t bytes = bytes_of(count, type);
    transfer(*comm, kAllGather, {bytes}, {{address(from), address(to), bytes}}, stream);
  });
}

ncclResult_t ncclBcast(void* data, std::size_t count, ncclDataType_t type, int root,
                       ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

[[gnu::visibility("default")]] ncclResult_t ncclAlltoAll(const void* from, void* to,
                                                         std::size_t count, ncclDataType_t type,
                                                         ncclComm_t comm, cudaStream_t stream) {
  return attempt([&] {
    const std::int64_t bytes = bytes_of(count, type);
    transfer(*comm, kAllToAll, Numbers(comm->ranks, bytes),
             {{address(from), address(to), bytes * comm->ranks}}, stream);
  });
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_to_group(open_group.sends, data, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(open_group.receives, data, count, type, peer, comm, stream);
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return refuse("no group is open");
  if (--group_depth > 0 || open_group.comm == nullptr) return ncclSuccess;
  return attempt([] { exchange(std::exchange(open_group, {})); });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// The real NCCL must not be handed one of these communicators. The names are given to the linker
// alone, since the header of an older NCCL lacks some of them.
#define FP8COMM_NOT_EMULATED(name)                                        \
  [[gnu::visibility("default")]] ncclResult_t refuse_##name() asm(#name); \
  ncclResult_t refuse_##name() { return refuse("it has no " #name); }

FP8COMM_NOT_EMULATED(ncclCommInitAll)
FP8COMM_NOT_EMULATED(ncclCommInitRankScalable)
FP8COMM_NOT_EMULATED(ncclCommRegister)
FP8COMM_NOT_EMULATED(ncclCommShrink)
FP8COMM_NOT_EMULATED(ncclCommSplit)
FP8COMM_NOT_EMULATED(ncclCommWindowRegister)
FP8COMM_NOT_EMULATED(ncclDevCommCreate)
FP8COMM_NOT_EMULATED(ncclGather)
FP8COMM_NOT_EMULATED(ncclGroupSimulateEnd)
FP8COMM_NOT_EMULATED(ncclReduce)
FP8COMM_NOT_EMULATED(ncclScatter)
