#include "src/transport/nccl.hpp"

#include <array>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "src/runtime/arguments.hpp"
#include "src/runtime/backoff.hpp"
#include "src/runtime/cuda/check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#include "src/transport/nccl_subgroups.hpp"
#include "src/transport/watchdog.hpp"

namespace fp8comm::detail {
namespace {

const Call kCreation{"creating an NCCL communicator"};
constexpr std::size_t kMostComms = kLevels * kMostSubgroups;

const std::map<DType, ncclDataType_t> kTypes = {
    {DType::f64, ncclFloat64}, {DType::f32, ncclFloat32}, {DType::bf16, ncclBfloat16},
    {DType::f16, ncclFloat16}, {DType::u8, ncclUint8},    {DType::i8, ncclInt8},
    {DType::i32, ncclInt32},   {DType::i64, ncclInt64}};
const std::map<ReduceOp, ncclRedOp_t> kOps = {{ReduceOp::sum, ncclSum},
                                              {ReduceOp::avg, ncclAvg},
                                              {ReduceOp::min, ncclMin},
                                              {ReduceOp::max, ncclMax},
                                              {ReduceOp::prod, ncclProd}};

bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

void check_nccl(ncclResult_t result, const Call& call) {
  if (!is_error(result)) return;
  throw CommunicationError(fmt::format("{}: NCCL reports: {}. {}", describe(call),
                                       ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

/// NCCL's teardown waits with no limit: for the other ranks of the node, and for the kernels of
/// other communicators. So each gets a thread, which is left behind if it takes too long.
void tear_down(ncclResult_t (*end)(ncclComm_t), std::span<const ncclComm_t> comms, int device,
               std::chrono::milliseconds limit) noexcept {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::array<std::future<ncclResult_t>, kMostComms> ended;
  std::array<std::thread, kMostComms> threads;
  for (std::size_t i = 0; i < comms.size(); ++i) {
    if (comms[i] == nullptr) continue;
    try {
      std::packaged_task<ncclResult_t()> task([=, comm = comms[i]] {
        try {
          gpu::set_device(device);  // First, or what follows would open a context on device 0.
        } catch (...) {  // NOLINT(bugprone-empty-catch): a lost device's communicator ends too.
        }
        const gpu::RelaxedCaptureGuard relaxed;
        return end(comm);
      });
      ended[i] = task.get_future();
      threads[i] = std::thread(std::move(task));
    } catch (...) {
      end(comms[i]);  // There is no thread to be had.
    }
  }
  for (std::size_t i = 0; i < kMostComms; ++i) {
    if (!threads[i].joinable()) continue;
    const bool has_ended = ended[i].wait_until(deadline) == std::future_status::ready;
    has_ended ? threads[i].join() : threads[i].detach();
  }
}

/// The NCCL communicator of the group, or of a subgroup of one of its links.
struct NcclComm {
  ncclComm_t comm = nullptr;
  bool is_borrowed = false;
  std::shared_ptr<void> side_stream;
};

/// One watchdog follows all links, so that a failure on any of them aborts them all.
class NcclTransport final : public Transport {
 public:
  NcclTransport(int device, std::chrono::milliseconds timeout)
      : device_(device),
        timeout_(timeout),
        watchdog_(device, timeout,
                  {[this](const Call& call) { probe(call); }, [this] { abort(); }}) {}
  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  ~NcclTransport() override {
    drain();
    try {
      const gpu::DeviceGuard guard(Stream::cuda(device_));
      for (std::size_t i = kMostComms; i-- > 0;) {
        const NcclComm& on = comms_[i];
        if (on.comm != nullptr && !on.is_borrowed)
          issue({"destroying an NCCL communicator"}, on, [&] { return ncclCommFinalize(on.comm); });
      }
      tear_down(ncclCommDestroy, take_owned(), device_, timeout_);
    } catch (...) {
      abort();
    }
  }

  void create(const ncclUniqueId& id, int rank, int size, std::uint64_t node) {
    initialize(kCreation, comms_.front(), id, rank, size, NCCL_CONFIG_INITIALIZER);
    gather_nodes(node);
  }

  void borrow(ncclComm_t comm) {
    {
      const std::scoped_lock lock(inside_nccl_);
      comms_.front() = {comm, true};
    }
    gather_nodes(node_id());
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const override { return nodes_; }

  void accept(const Call& call) const override {
    if (call.stream.device == device_) return;
    throw Unsupported(fmt::format(
        "{}: the stream is on {}; this NCCL communicator takes streams of CUDA device {}",
        call.operation, describe_device(call.stream.device), device_));
  }

  [[nodiscard]] bool queues_transfers() const override { return true; }
  [[nodiscard]] Stream own_stream() const override { return side_stream(comms_.front()); }

  void check() const override { watchdog_.check(); }
  void drain() noexcept override { watchdog_.drain(); }

  Join all_gather(const Call& call, const std::byte* send, std::byte* receive,
                  std::size_t bytes_per_rank) override {
    return enqueue(call, call.overlap, [&](cudaStream_t stream) {
      return ncclAllGather(send, receive, bytes_per_rank, ncclUint8, group(), stream);
    });
  }

  Join all_gather_uneven(const Call& call, std::byte* buffer,
                         std::span<const std::size_t> offsets) override {
    return enqueue(call, call.overlap, [&](cudaStream_t stream) {
      return grouped(size(), [&](std::size_t root) {
        std::byte* part = buffer + offsets[root];
        const std::size_t bytes = offsets[root + 1] - offsets[root];
        if (bytes == 0) return ncclSuccess;
        return ncclBroadcast(part, part, bytes, ncclUint8, static_cast<int>(root), group(), stream);
      });
    });
  }

  Join broadcast(const Call& call, std::byte* buffer, std::size_t bytes, int root) override {
    return enqueue(call, call.overlap, [&](cudaStream_t stream) {
      return ncclBroadcast(buffer, buffer, bytes, ncclUint8, root, group(), stream);
    });
  }

  Join transfer(const Call& call, std::span<const PeerBuffer> sends,
                std::span<const PeerBuffer> receives) override {
    if (sends.empty() && receives.empty()) return {};
    if (call.level == Level::group) return send_and_receive(0, call, sends, receives);
    return transfer_by_subgroups(subgroups_of(call), call, sends, receives,
                                 std::bind_front(&NcclTransport::send_and_receive, this));
  }

  void connect_link(const Call& call, const LinkRanks& ranks) override {
    const auto& subgroups = subgroups_of(call) = nccl_subgroups(call.level, ranks, rank_);
    // The first member of a subgroup makes its id.
    std::array<ncclUniqueId, kMostSubgroups> own_ids{};
    for (std::size_t i = 0; i < subgroups.size(); ++i) {
      if (subgroups[i].ranks.members.front() == rank_) own_ids[i] = make_nccl_id();
    }
    const auto ids = share(*this, {call.operation, call.sequence, call.stream}, own_ids);
    for (std::size_t i = 0; i < subgroups.size(); ++i) {
      const auto& [among, channels] = subgroups[i];
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.minCTAs = channels.least;
      config.maxCTAs = channels.most;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
      config.nChannelsPerNetPeer = channels.per_net_peer;
#endif
      initialize(call, comm_of(call, i), ids[among.members.front()][i], among.place_of(rank_),
                 static_cast<int>(among.members.size()), config);
      comm_of(call, i).side_stream = gpu::make_stream();
    }
    if (!subgroups.empty()) greet(*this, call, ranks.peers);
  }

  [[nodiscard]] bool reduces(DType dtype, ReduceOp op) const override {
    return kTypes.contains(dtype) && kOps.contains(op);
  }

  void reduce(const Call& call, std::span<const Reduction> reductions) override {
    enqueue(call, false, [&](cudaStream_t stream) {
      return grouped(reductions.size(), [&](std::size_t i) {
        const Reduction& r = reductions[i];
        const ncclDataType_t type = kTypes.at(r.dtype);
        const ncclRedOp_t op = kOps.at(r.op);
        if (r.kind == Reduction::kRoot)
          return ncclReduce(r.send, r.receive, r.count, type, op, r.root, group(), stream);
        return (r.kind == Reduction::kAll ? ncclAllReduce : ncclReduceScatter)(
            r.send, r.receive, r.count, type, op, group(), stream);
      });
    });
  }

  // It creates a new NCCL communicator, since a split of a borrowed one could be neither timed out
  // nor aborted.
  std::unique_ptr<Transport> split(const Call& call, std::span<const int> members,
                                   std::uint64_t node) override {
    const int maker = members.empty() ? -1 : members.front();
    const auto ids = share(*this, call, maker == rank_ ? make_nccl_id() : ncclUniqueId{});
    if (members.empty()) return nullptr;
    auto child = std::make_unique<NcclTransport>(device_, timeout_);
    child->create(ids[maker], rank_among(members), static_cast<int>(members.size()), node);
    return child;
  }

  void all_reduce_max(const Call& call, std::int32_t* values, std::size_t count) override {
    enqueue(call, false, [&](cudaStream_t stream) {
      return ncclAllReduce(values, values, count, ncclInt32, ncclMax, group(), stream);
    });
  }

 private:
  [[nodiscard]] ncclComm_t group() const { return comms_.front().comm; }
  std::vector<NcclSubgroup>& subgroups_of(const Call& call) {
    return subgroups_[static_cast<std::size_t>(call.level)];
  }
  NcclComm& comm_of(const Call& call, std::size_t subgroup) {
    return comms_[static_cast<std::size_t>(call.level) * kMostSubgroups + subgroup];
  }
  [[nodiscard]] Stream side_stream(const NcclComm& on) const {
    return Stream::cuda(device_, on.side_stream.get());
  }

  Join send_and_receive(std::size_t subgroup, const Call& call, std::span<const PeerBuffer> sends,
                        std::span<const PeerBuffer> receives) {
    const NcclComm& on = comm_of(call, subgroup);
    return enqueue_on(on, call, call.overlap, [&](cudaStream_t stream) {
      return grouped(sends.size() + receives.size(), [&](std::size_t i) {
        const auto [data, bytes, peer] = i < sends.size() ? sends[i] : receives[i - sends.size()];
        const int place =
            call.level == Level::group ? peer : subgroups_of(call)[subgroup].ranks.place_of(peer);
        return i < sends.size() ? ncclSend(data, bytes, ncclUint8, place, on.comm, stream)
                                : ncclRecv(data, bytes, ncclUint8, place, on.comm, stream);
      });
    });
  }

  void initialize(const Call& call, NcclComm& made, const ncclUniqueId& id, int rank, int size,
                  ncclConfig_t config) {
    config.blocking = 0;  // Only then can the communicator be aborted safely.
    issue(call, made, [&] { return ncclCommInitRankConfig(&made.comm, size, id, rank, &config); });
  }

  /// Learns the ranks' nodes, which also makes NCCL connect them.
  void gather_nodes(std::uint64_t node) {
    int size = 0;
    check_nccl(ncclCommCount(group(), &size), kCreation);
    check_nccl(ncclCommUserRank(group(), &rank_), kCreation);
    comms_.front().side_stream = gpu::make_stream();
    nodes_.resize(size);
    nodes_ = share(*this, {kCreation.operation, 0, own_stream()}, node);
  }

  /// Makes `add(i)` for each i below `count` one operation. The group is closed whatever happens.
  template <class Add>
  static ncclResult_t grouped(std::size_t count, Add add) {
    ncclResult_t result = ncclGroupStart();
    for (std::size_t i = 0; i < count && !is_error(result); ++i) result = add(i);
    const ncclResult_t closed = ncclGroupEnd();
    return is_error(result) ? result : closed;
  }

  template <class Transfer>
  Join enqueue(const Call& call, bool overlap, Transfer transfer) {
    return enqueue_on(comms_.front(), call, overlap, transfer);
  }

  template <class Transfer>
  Join enqueue_on(const NcclComm& on, const Call& call, bool overlap, Transfer transfer) {
    // A non-blocking NCCL launches from a thread of its own, where cudaStreamPerThread names
    // another stream.
    const bool on_side_stream = overlap || gpu::native(call.stream) == cudaStreamPerThread;
    const Stream stream = on_side_stream ? side_stream(on) : call.stream;
    gpu::Event start = gpu::record(call.stream);
    if (on_side_stream) gpu::order_after(stream, start);
    issue(call, on, [&] { return transfer(gpu::native(stream)); }, start);
    gpu::Event end = gpu::record(stream);
    watchdog_.watch(call, std::move(start), end);
    if (on_side_stream && !overlap) gpu::order_after(call.stream, end);
    if (!overlap) return {};
    return [end, waiter = call.stream] { gpu::order_after(waiter, end); };
  }

  /// Makes an NCCL call, and polls until NCCL has put its work on the stream. That may wait for
  /// what is queued ahead, so the clock runs only from `start`.
  template <class Make>
  void issue(const Call& call, const NcclComm& on, Make make, const gpu::Event& start = nullptr) {
    Backoff backoff;
    try {
      const std::scoped_lock lock(inside_nccl_);
      check();
      ncclResult_t state = make();
      while (state == ncclInProgress) {
        check();
        if (start && backoff.waited() > std::chrono::milliseconds(200) && !gpu::is_done(start))
          backoff = {};
        if (backoff.waited() > timeout_) throw timed_out(call, backoff.waited());
        backoff.pause();
        check_nccl(ncclCommGetAsyncError(on.comm, &state), call);
      }
      check_nccl(state, call);
    } catch (...) {
      watchdog_.fail(after_waiting(backoff.waited()));
      check();
    }
  }

  /// A borrowed communicator is left alone: its owner may be using it, or have aborted it.
  void probe(const Call& call) {
    const std::unique_lock lock(inside_nccl_, std::try_to_lock);
    if (!lock.owns_lock()) return;
    for (std::size_t subgroup = 0; subgroup < kMostSubgroups; ++subgroup) {
      const NcclComm& on = comm_of(call, subgroup);
      if (on.is_borrowed || on.comm == nullptr) continue;
      ncclResult_t state = ncclSuccess;
      check_nccl(ncclCommGetAsyncError(on.comm, &state), call);
      check_nccl(state, call);
    }
  }

  /// Takes the NCCL communicators away. One is null if it is borrowed, or was taken already.
  std::array<ncclComm_t, kMostComms> take_owned() {
    const std::scoped_lock lock(inside_nccl_);
    std::array<ncclComm_t, kMostComms> taken{};
    for (std::size_t i = 0; i < kMostComms; ++i) {
      if (!comms_[i].is_borrowed) taken[i] = std::exchange(comms_[i].comm, nullptr);
    }
    return taken;
  }

  void abort() { tear_down(ncclCommAbort, take_owned(), device_, std::chrono::seconds(4)); }

  int device_;
  std::chrono::milliseconds timeout_;
  std::mutex inside_nccl_;
  std::array<NcclComm, kMostComms> comms_;  ///< By level and subgroup. The first is the group's.
  std::array<std::vector<NcclSubgroup>, kLevels> subgroups_;
  int rank_ = 0;
  std::vector<std::uint64_t> nodes_;
  Watchdog watchdog_;  // Last, since its thread uses the rest.
};

}  // namespace

ncclUniqueId make_nccl_id() {
  ncclUniqueId id;
  check_nccl(ncclGetUniqueId(&id), Call{"make_nccl_id"});
  return id;
}

std::unique_ptr<Transport> make_nccl_transport(const ncclUniqueId& id, int rank, int size,
                                               int device, std::chrono::milliseconds timeout) {
  FP8COMM_REQUIRE(rank >= 0 && rank < size, "{}: rank is {} and size {}; it takes 0 <= rank < size",
                  kCreation.operation, rank, size);
  require_rank_limit(size);
  require_cuda_device(device, kCreation.operation);
  const gpu::DeviceGuard guard(Stream::cuda(device));
  auto transport = std::make_unique<NcclTransport>(device, timeout);
  transport->create(id, rank, size, node_id());
  return transport;
}

std::unique_ptr<Transport> borrow_nccl_transport(ncclComm_t comm,
                                                 std::chrono::milliseconds timeout) {
  FP8COMM_REQUIRE(comm != nullptr, "borrow_nccl_communicator: comm is null");
  int device = 0;
  check_nccl(ncclCommCuDevice(comm, &device), kCreation);
  const gpu::DeviceGuard guard(Stream::cuda(device));
  auto transport = std::make_unique<NcclTransport>(device, timeout);
  transport->borrow(comm);
  return transport;
}

}  // namespace fp8comm::detail
