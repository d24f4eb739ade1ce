#include "src/transport/mpi.hpp"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "src/runtime/backoff.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/workspace.hpp"
#include "src/transport/mpi_queue.hpp"

namespace fp8comm::detail {
namespace {

/// MPI counts are ints, so gathers count in elements of this many bytes.
constexpr std::size_t kCountBytes = 16;
constexpr std::size_t kStagingBytes = std::size_t{32} << 20;

bool is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

/// Below MPI_THREAD_SERIALIZED, only one thread may call MPI.
void require_allowed_thread(std::string_view operation) {
  int level = 0;
  int is_main = 0;
  MPI_Query_thread(&level);
  MPI_Is_thread_main(&is_main);
  if (level >= MPI_THREAD_SERIALIZED || is_main != 0) return;
  throw Unsupported(
      fmt::format("{}: MPI was initialized for its main thread alone; ask MPI_Init_thread for "
                  "MPI_THREAD_MULTIPLE",
                  operation));
}

/// All that a pending operation may still touch. It is leaked if one never ends.
struct Resources {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Datatype count_type = MPI_DATATYPE_NULL;
  std::vector<std::uint64_t> nodes;
  std::vector<int> counts;
  std::vector<int> displacements;
  std::shared_ptr<std::byte> pinned;
  std::size_t pinned_bytes = 0;
  std::vector<std::byte> pageable;
};

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(std::chrono::milliseconds timeout) : timeout_(timeout) {}
  MpiTransport(const MpiTransport&) = delete;
  MpiTransport& operator=(const MpiTransport&) = delete;

  ~MpiTransport() override {
    if (abandoned_) {
      std::ignore = resources_.release();
    } else if (is_running()) {
      if (resources_->count_type != MPI_DATATYPE_NULL) MPI_Type_free(&resources_->count_type);
      if (resources_->comm != MPI_COMM_NULL) MPI_Comm_free(&resources_->comm);
    }
  }

  void connect(MPI_Comm parent, std::uint64_t node) {
    const Call call{"creating an MPI communicator"};
    require_allowed_thread(call.operation);
    // In Open MPI, a duplication that never ends would hold up every later one.
    run(call, [&](MPI_Request* request) { return MPI_Ibarrier(parent, request); });
    run(call,
        [&](MPI_Request* request) { return MPI_Comm_idup(parent, &resources_->comm, request); });
    check_mpi(MPI_Comm_set_errhandler(resources_->comm, MPI_ERRORS_RETURN), call);
    int size = 0;
    check_mpi(MPI_Comm_size(resources_->comm, &size), call);
    check_mpi(MPI_Comm_rank(resources_->comm, &rank_), call);
    check_mpi(MPI_Type_contiguous(kCountBytes, MPI_BYTE, &resources_->count_type), call);
    check_mpi(MPI_Type_commit(&resources_->count_type), call);
    resources_->counts.resize(size);
    resources_->displacements.resize(size);
    resources_->nodes.assign(size, node);
    run(call, [&](MPI_Request* request) {
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, resources_->nodes.data(), 1,
                            MPI_UINT64_T, resources_->comm, request);
    });
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const override {
    return resources_->nodes;
  }

  void accept(const Call& call) const override {
    FP8COMM_REQUIRE(is_running(), "{}: MPI has been finalized", call.operation);
    require_allowed_thread(call.operation);
  }

  [[nodiscard]] bool may_still_write() const override { return abandoned_; }

  Join all_gather(const Call& call, const std::byte* send, std::byte* receive,
                  std::size_t bytes_per_rank) override {
    copy_bytes(receive + rank_ * bytes_per_rank, send, bytes_per_rank, call.stream);
    return all_gather_uneven(call, receive, even_offsets(size(), bytes_per_rank));
  }

  Join all_gather_uneven(const Call& call, std::byte* buffer,
                         std::span<const std::size_t> offsets) override {
    if (call.stream.is_cuda() || offsets.back() / kCountBytes > INT_MAX) {
      gather_in_slices(call, buffer, offsets);
    } else {
      gather(call, buffer, offsets);
    }
    return {};
  }

  void all_reduce_max(const Call& call, std::int32_t* values, std::size_t count) override {
    constexpr std::size_t kSlice = kStagingBytes / sizeof *values;
    for (std::size_t done = 0; done < count; done += kSlice) {
      const std::size_t slice = std::min(kSlice, count - done);
      void* host = call.stream.is_cuda() ? static_cast<void*>(staging(call)) : values + done;
      copy_bytes(host, values + done, slice * sizeof *values, call.stream);
      synchronize(call.stream);
      run(call, [&](MPI_Request* request) {
        return MPI_Iallreduce(MPI_IN_PLACE, host, static_cast<int>(slice), MPI_INT32_T, MPI_MAX,
                              resources_->comm, request);
      });
      copy_bytes(values + done, host, slice * sizeof *values, call.stream);
      synchronize(call.stream);
    }
  }

  Join transfer(const Call& call, std::span<const PeerBuffer> sends,
                std::span<const PeerBuffer> receives) override {
    std::map<std::pair<bool, int>, PeerQueue> queues;
    for (const PeerBuffer& buffer : sends) queues[{true, buffer.peer}].add(buffer);
    for (const PeerBuffer& buffer : receives) queues[{false, buffer.peer}].add(buffer);
    std::byte* all_slices =
        call.stream.is_cuda() ? staging(call, queues.size() * PeerQueue::kSliceBytes) : nullptr;
    synchronize(call.stream);  // Before the clock starts.
    poll(call, [&] {
      bool done = true;
      std::byte* slice_buffer = all_slices;
      for (auto& [key, queue] : queues) {
        done &= queue.advance(call, resources_->comm, rank_, key.first, slice_buffer);
        if (slice_buffer != nullptr) slice_buffer += PeerQueue::kSliceBytes;
      }
      return done;
    });
    return {};
  }

  // MPI's split cannot be timed out, but all ranks have just exchanged their colors, so none is
  // missing.
  std::unique_ptr<Transport> split(const Call& call, std::span<const int> members,
                                   std::uint64_t node) override {
    const int rank = rank_among(members);
    MPI_Comm part = MPI_COMM_NULL;
    check_mpi(
        MPI_Comm_split(resources_->comm, members.empty() ? MPI_UNDEFINED : members[0], rank, &part),
        call);
    if (members.empty()) return nullptr;
    auto child = std::make_unique<MpiTransport>(timeout_);
    child->connect(part, node);
    check_mpi(MPI_Comm_free(&part), call);
    return child;
  }

 private:
  /// Calls `step` until it returns true. It does not sleep, which would slow the transfer itself.
  template <class Step>
  void poll(const Call& call, Step step) {
    const Backoff clock;
    try {
      for (; !step(); std::this_thread::yield()) {
        if (clock.waited() > timeout_) throw timed_out(call, clock.waited());
      }
    } catch (...) {
      may_have_lost_a_rank() = abandoned_ = true;
      std::rethrow_exception(after_waiting(clock.waited()));
    }
  }

  /// Starts an operation, and polls it to its end.
  template <class Start>
  void run(const Call& call, Start start) {
    MPI_Request request = MPI_REQUEST_NULL;
    poll(call, [&] {
      if (request == MPI_REQUEST_NULL) check_mpi(start(&request), call);
      int done = 0;
      check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), call);
      return done != 0;
    });
  }

  void gather(const Call& call, std::byte* host, std::span<const std::size_t> offsets) {
    for (int rank = 0; rank < size(); ++rank) {
      resources_->displacements[rank] = static_cast<int>(offsets[rank] / kCountBytes);
      resources_->counts[rank] =
          static_cast<int>((offsets[rank + 1] - offsets[rank]) / kCountBytes);
    }
    run(call, [&](MPI_Request* request) {
      return MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, host, resources_->counts.data(),
                             resources_->displacements.data(), resources_->count_type,
                             resources_->comm, request);
    });
  }

  void gather_in_slices(const Call& call, std::byte* buffer, std::span<const std::size_t> offsets) {
    std::byte* host = staging(call);
    const std::size_t slice = kStagingBytes / kCountBytes / size() * kCountBytes;
    std::vector<std::size_t> staged(size() + 1);
    const auto length = [&](int rank) { return staged[rank + 1] - staged[rank]; };
    for (std::size_t done = 0;; done += slice) {
      for (int rank = 0; rank < size(); ++rank) {
        const std::size_t left = std::max(offsets[rank + 1] - offsets[rank], done) - done;
        staged[rank + 1] = staged[rank] + std::min(left, slice);
      }
      if (staged.back() == 0) return;
      copy_bytes(host + staged[rank_], buffer + offsets[rank_] + done, length(rank_), call.stream);
      synchronize(call.stream);
      gather(call, host, staged);
      for (int rank = 0; rank < size(); ++rank) {
        if (rank == rank_) continue;
        copy_bytes(buffer + offsets[rank] + done, host + staged[rank], length(rank), call.stream);
      }
      synchronize(call.stream);
    }
  }

  std::byte* staging(const Call& call, std::size_t bytes = kStagingBytes) {
    if (!call.stream.is_cuda()) {
      resources_->pageable.resize(kStagingBytes);
      return resources_->pageable.data();
    }
    if (resources_->pinned_bytes < bytes) {
      resources_->pinned = gpu::make_pinned(std::max(bytes, kStagingBytes));
      resources_->pinned_bytes = std::max(bytes, kStagingBytes);
    }
    return resources_->pinned.get();
  }

  std::chrono::milliseconds timeout_;
  std::unique_ptr<Resources> resources_ = std::make_unique<Resources>();
  int rank_ = 0;
  bool abandoned_ = false;
};

}  // namespace

void initialize_mpi() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) return;
  int provided = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided),
            Call{"initializing MPI"});
  // A rank that fails must exit at once, for mpirun to end the job. MPI_Finalize would wait for
  // ever for one that is lost.
  on_exit(
      [](int status, void*) {
        if (status == 0 && is_running() && !may_have_lost_a_rank()) MPI_Finalize();
      },
      nullptr);
}

std::unique_ptr<Transport> make_mpi_transport(MPI_Comm comm, std::chrono::milliseconds timeout) {
  FP8COMM_REQUIRE(is_running(), "a communicator needs MPI to be initialized, and not finalized");
  FP8COMM_REQUIRE(comm != MPI_COMM_NULL, "comm is MPI_COMM_NULL; it takes an intracommunicator");
  int inter = 0;
  MPI_Comm_test_inter(comm, &inter);
  FP8COMM_REQUIRE(inter == 0, "comm is an intercommunicator; it takes an intracommunicator");
  auto transport = std::make_unique<MpiTransport>(timeout);
  transport->connect(comm, node_id());
  return transport;
}

}  // namespace fp8comm::detail
