#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "perf/sweep/job.hpp"
#include "perf/sweep/memory.hpp"

namespace fp8comm::perf {

enum class Pattern : std::uint8_t {
  all_gather,
  reduce_scatter,
  all_reduce,
  reduce,
  broadcast,
  all_to_all,
  all_to_all_uneven,
  gather,
  scatter,
  sendrecv,
};

/// A collective of NCCL or MPI itself. A buffer that this rank does not use is empty. They overlap
/// only as NCCL's do in place, and are the same at the root of a broadcast.
struct BareCall {
  Pattern pattern = Pattern::all_gather;
  DType dtype = DType::bf16;
  std::span<const std::byte> send;
  std::span<std::byte> receive;
  ReduceOp op = ReduceOp::sum;  ///< Or avg, min or max.
  int root = 0;
  // From all_to_all on: the elements for each rank and from each, which lie in rank order.
  std::vector<std::int64_t> send_counts;
  std::vector<std::int64_t> receive_counts;
};

/// One set of connections among the ranks, reached through the library and by bare calls.
class Fabric {
 public:
  virtual ~Fabric() = default;

  [[nodiscard]] virtual Communicator& communicator() = 0;

  /// Collective, and ordered on the memory's stream.
  virtual void run(const BareCall& call) = 0;

  /// In words, what run() does for a reduction.
  [[nodiscard]] virtual std::string_view how_it_reduces() const = 0;
};

// These are collective. `job` and `memory` must outlive the result.
std::unique_ptr<Fabric> make_mpi_fabric(const Job& job, const Memory& memory,
                                        const Options& options);
/// Only in a build with NCCL.
std::unique_ptr<Fabric> make_nccl_fabric(const Job& job, const Memory& memory,
                                         const Options& options);

std::string mpi_version();
/// Only in a build with NCCL.
std::string nccl_version();

}  // namespace fp8comm::perf
