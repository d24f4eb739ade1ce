#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>

#include "fp8comm/error.hpp"
#include "fp8comm/mpi.hpp"
#include "perf/sweep/data.hpp"
#include "perf/sweep/fabric.hpp"

namespace fp8comm::perf {
namespace {

int as_int(std::size_t count) {
  if (count <= std::numeric_limits<int>::max()) return static_cast<int>(count);
  throw Unsupported(fmt::format("MPI's bare calls take at most {} elements, not {}; lower -e",
                                std::numeric_limits<int>::max(), count));
}

MPI_Datatype mpi_type(DType dtype) {
  if (dtype == DType::f32) return MPI_FLOAT;
  return size_of(dtype) == 2 ? MPI_UINT16_T : MPI_UINT8_T;
}

/// The counts of a call's slices, and where each starts.
struct Slices {
  explicit Slices(const std::vector<std::int64_t>& lengths) {
    std::size_t offset = 0;
    for (const std::int64_t length : lengths) {
      counts.push_back(as_int(length));
      offsets.push_back(as_int(offset));
      offset += length;
    }
  }

  std::vector<int> counts;
  std::vector<int> offsets;
};

/// MPI's own operation for f32. It has none for narrower floats, so those get one that rounds at
/// each hop, as NCCL's does. Only one may exist at a time.
class Operation {
 public:
  explicit Operation(const BareCall& call) : own_(call.dtype != DType::f32) {
    if (own_) {
      current = &call;
      MPI_Op_create(apply, /*commute=*/1, &op_);
    } else if (call.op == ReduceOp::min || call.op == ReduceOp::max) {
      op_ = call.op == ReduceOp::min ? MPI_MIN : MPI_MAX;
    }
  }
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() {
    if (own_) MPI_Op_free(&op_);
  }

  [[nodiscard]] MPI_Op get() const { return op_; }

 private:
  static void apply(void* term, void* total, int* count, MPI_Datatype* /*type*/) {
    fold({term, current->dtype, {*count}}, current->op, total, current->dtype);
  }

  /// MPI hands an operation no context.
  static inline const BareCall* current = nullptr;

  bool own_;
  MPI_Op op_ = MPI_SUM;
};

class MpiFabric final : public Fabric {
 public:
  MpiFabric(const Job& job, const Memory& memory, const Options& options)
      : job_(job),
        memory_(memory),
        communicator_(borrow_mpi_communicator(MPI_COMM_WORLD, options)) {}

  Communicator& communicator() override { return communicator_; }

  void run(const BareCall& call) override {
    if (!memory_.stream().is_cuda()) {
      run_on_host(call);
      return;
    }
    // Where MPI can work in place, that spares it a copy on the host.
    std::size_t send_at = call.receive.size();
    if (call.pattern == Pattern::all_gather) send_at = call.send.size() * job_.rank();
    if (call.pattern == Pattern::all_reduce || call.pattern == Pattern::broadcast) send_at = 0;
    const std::size_t bytes = std::max(call.receive.size(), send_at + call.send.size());
    if (staging_.size() < bytes) {
      memory_.synchronize();
      staging_ = {};
      staging_ = memory_.allocate_staging(bytes);
    }
    BareCall staged = call;
    staged.send = staging_.span().subspan(send_at, call.send.size());
    staged.receive = staging_.span().first(call.receive.size());
    memory_.copy(staging_.data() + send_at, call.send);
    memory_.synchronize();
    run_on_host(staged);
    if (call.pattern == Pattern::broadcast && job_.rank() == call.root) return;
    memory_.copy(call.receive.data(), staged.receive);
  }

  [[nodiscard]] std::string_view how_it_reduces() const override {
    return "MPI's reduction, which below fp32 calls this program's operation and rounds at each "
           "hop";
  }

 private:
  /// The elements of one of `parts` equal parts.
  static int count(std::span<const std::byte> buffer, DType dtype, int parts = 1) {
    return as_int(buffer.size() / size_of(dtype) / parts);
  }

  static bool in_place(const BareCall& call) {
    const std::less<const std::byte*> before;
    return !call.receive.empty() &&
           before(call.send.data(), call.receive.data() + call.receive.size()) &&
           before(call.receive.data(), call.send.data() + call.send.size());
  }

  void run_on_host(const BareCall& call) const {
    MPI_Datatype type = mpi_type(call.dtype);
    MPI_Comm world = MPI_COMM_WORLD;
    const void* send = call.send.data();
    void* receive = call.receive.data();
    const int ranks = job_.size();
    switch (call.pattern) {
      case Pattern::all_gather: {
        const int part = count(call.send, call.dtype);
        MPI_Allgather(in_place(call) ? MPI_IN_PLACE : send, part, type, receive, part, type, world);
        return;
      }
      case Pattern::broadcast:
        MPI_Bcast(receive, count(call.receive, call.dtype), type, call.root, world);
        return;
      case Pattern::all_to_all: {
        const int part = count(call.send, call.dtype, ranks);
        MPI_Alltoall(send, part, type, receive, part, type, world);
        return;
      }
      case Pattern::all_to_all_uneven: {
        const Slices out(call.send_counts);
        const Slices in(call.receive_counts);
        MPI_Alltoallv(send, out.counts.data(), out.offsets.data(), type, receive, in.counts.data(),
                      in.offsets.data(), type, world);
        return;
      }
      case Pattern::gather: {
        const int part = count(call.send, call.dtype);
        MPI_Gather(send, part, type, receive, part, type, call.root, world);
        return;
      }
      case Pattern::scatter: {
        const int part = count(call.receive, call.dtype);
        MPI_Scatter(send, part, type, receive, part, type, call.root, world);
        return;
      }
      case Pattern::sendrecv: {
        const int whole = count(call.send, call.dtype);
        MPI_Sendrecv(send, whole, type, (job_.rank() + 1) % ranks, 0, receive, whole, type,
                     (job_.rank() + ranks - 1) % ranks, 0, world, MPI_STATUS_IGNORE);
        return;
      }
      default:
        reduce_on_host(call);
    }
  }

  void reduce_on_host(const BareCall& call) const {
    const Operation op(call);
    MPI_Datatype type = mpi_type(call.dtype);
    const void* send = in_place(call) ? MPI_IN_PLACE : call.send.data();
    std::byte* receive = call.receive.data();
    const int received = count(call.receive, call.dtype);
    if (call.pattern == Pattern::reduce_scatter) {
      // In place, MPI leaves the result at the start of the input, and not in this rank's part.
      if (in_place(call)) receive -= call.receive.size() * job_.rank();
      MPI_Reduce_scatter_block(send, receive, received, type, op.get(), MPI_COMM_WORLD);
    } else if (call.pattern == Pattern::all_reduce) {
      MPI_Allreduce(send, receive, received, type, op.get(), MPI_COMM_WORLD);
    } else {
      MPI_Reduce(send, receive, count(call.send, call.dtype), type, op.get(), call.root,
                 MPI_COMM_WORLD);
    }
    if (call.op == ReduceOp::avg) divide({receive, call.dtype, {received}}, job_.size());
  }

  const Job& job_;
  const Memory& memory_;
  Communicator communicator_;
  Buffer staging_;
};

}  // namespace

std::unique_ptr<Fabric> make_mpi_fabric(const Job& job, const Memory& memory,
                                        const Options& options) {
  return std::make_unique<MpiFabric>(job, memory, options);
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace fp8comm::perf
