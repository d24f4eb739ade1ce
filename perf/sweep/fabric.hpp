#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "fp8comm/communicator.hpp"
#include "perf/sweep/job.hpp"
#include "perf/sweep/memory.hpp"

namespace fp8comm::perf {

/// One set of connections among the ranks, reached through the library and by bare calls.
class Fabric {
 public:
  virtual ~Fabric() = default;

  [[nodiscard]] virtual Communicator& communicator() = 0;

  /// The baseline, ordered on the memory's stream. `send` may be this rank's part of `receive`.
  virtual void bare_all_gather(const std::byte* send, std::byte* receive, std::int64_t count,
                               DType dtype) = 0;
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
