#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "perf/sweep/fabric.hpp"
#include "perf/sweep/flags.hpp"
#include "perf/sweep/job.hpp"
#include "perf/sweep/memory.hpp"

namespace fp8comm::perf {

/// What a reader of the results must know about where they were measured.
struct Environment {
  struct Rank {
    std::string host;
    std::string device;
  };

  Transport transport = Transport::mpi;
  /// Why this transport, unless --transport named it.
  std::string reason;
  /// The FP8 side goes by peer memory in the calls that it covers. The baseline never does.
  bool peer_memory = false;
  /// Why no speed-up is given. Empty if one is.
  std::string incomparable;
  /// NCCL's ranks talk over sockets, because some of them share a GPU.
  bool wire_bound = false;
  /// What the figures do not show, if anything.
  std::string caveat;
  std::vector<Rank> ranks;
  /// As the library sees them.
  int nodes = 1;
  /// What the baseline of a reduction is.
  std::string bare_reduction;
  std::map<std::string, std::string> versions;
  std::map<std::string, std::string> variables;
};

/// What one rank holds at once, in bytes. A double cannot overflow at a size that is absurd.
struct Footprint {
  double tensors = 0;  ///< In the memory that the collective runs in.
  double host = 0;     ///< Beside those.
};

/// This rank's memory and connections.
class Site {
 public:
  /// Collective. Chooses the transport and the device, and connects the ranks.
  Site(const Job& job, const Flags& flags);

  [[nodiscard]] const Job& job() const { return job_; }
  [[nodiscard]] const Memory& memory() const { return gpu_ ? *gpu_ : host_memory(); }
  [[nodiscard]] Fabric& fabric() const { return *fabric_; }
  [[nodiscard]] const Environment& environment() const { return environment_; }

  [[nodiscard]] int nodes() const { return environment_.nodes; }
  /// Whether `rank` is on another node than this one.
  [[nodiscard]] bool is_remote(int rank) const;

  /// Throws OutOfMemory unless all ranks that share this one's memory can hold as much.
  void require(const Footprint& footprint, bool overcommit) const;

 private:
  void choose_transport(const Flags& flags);
  void choose_peer_memory(const Flags& flags);
  void choose_device();
  void connect(const Flags& flags);
  void require_peer_memory(const Flags& flags) const;

  const Job& job_;
  Environment environment_;
  int ranks_on_gpu_ = 0;
  std::unique_ptr<Memory> gpu_;
  std::unique_ptr<Fabric> fabric_;
};

}  // namespace fp8comm::perf
