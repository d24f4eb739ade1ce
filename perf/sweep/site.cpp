#include "perf/sweep/site.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>

#include "fp8comm/error.hpp"

namespace fp8comm::perf {
namespace {

std::string host_name() {
  std::array<char, 256> text{};
  gethostname(text.data(), text.size() - 1);
  return text.data();
}

std::map<std::string, std::string> relevant_variables(Transport transport) {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const bool relevant =
        text.starts_with("FP8COMM_") || (transport == Transport::nccl && text.starts_with("NCCL_"));
    const auto equals = text.find('=');
    if (relevant) variables.emplace(text.substr(0, equals), text.substr(equals + 1));
  }
  return variables;
}

/// NCCL refuses two ranks on one GPU, unless it takes them for two machines.
void pose_as_separate_hosts(const Job& job) {
  setenv("NCCL_HOSTID", fmt::format("fp8comm-perf-{}", job.rank()).c_str(), 1);
  if (job.local_size() == job.size()) {
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
  }
}

void require_bytes(std::string_view place, int ranks, double each, std::size_t free) {
  if (ranks * each <= static_cast<double>(free)) return;
  throw OutOfMemory(fmt::format("{} rank(s) would need {} of {} memory, and {} is free", ranks,
                                format_bytes(ranks * each), place, format_bytes(free)));
}

}  // namespace

Site::Site(const Job& job, const Flags& flags) : job_(job) {
  environment_.versions = {{"fp8comm", FP8COMM_VERSION}, {"mpi", mpi_version()}};
  choose_transport(flags);
  choose_peer_memory(flags);
  if (environment_.transport != Transport::mpi) {
    choose_device();
  } else {
    environment_.caveat = "Host memory: these timings are the CPU's.";
  }
  if (job.size() == 1) environment_.caveat = "One rank sends nothing: only local work is timed.";
  environment_.variables = relevant_variables(environment_.transport);
  const auto hosts = job.gather(host_name());
  const auto devices = job.gather(memory().name());
  for (int rank = 0; rank < job.size(); ++rank) {
    environment_.ranks.push_back({hosts[rank], devices[rank]});
  }
  job.run_collective("connecting the ranks", [&] { connect(flags); });
  if (environment_.peer_memory) require_peer_memory(flags);
  std::set<std::uint64_t> nodes;
  for (int rank = 0; rank < job.size(); ++rank) nodes.insert(fabric_->communicator().node_of(rank));
  environment_.nodes = static_cast<int>(nodes.size());
  environment_.bare_reduction = fabric_->how_it_reduces();
}

bool Site::is_remote(int rank) const {
  return fabric_->communicator().node_of(rank) != fabric_->communicator().node_of(job_.rank());
}

void Site::choose_transport(const Flags& flags) {
  if (flags.transport == Transport::mpi) return;
  const std::uint64_t without_gpu = job_.sum(std::uint64_t{cuda_device_count() == 0});
  std::string obstacle;
  if (!built_with_cuda()) {
    obstacle = "this build has no CUDA";
  } else if (!FP8COMM_HAS_NCCL && flags.transport != Transport::mpi_cuda) {
    obstacle = "this build has no NCCL";
  } else if (without_gpu > 0) {
    obstacle = fmt::format("no GPU is visible to {} of {} rank(s)", without_gpu, job_.size());
  }
  if (!flags.transport) {
    environment_.transport = obstacle.empty() ? Transport::nccl : Transport::mpi;
    environment_.reason = obstacle.empty() ? "every rank sees a GPU" : obstacle;
    return;
  }
  environment_.transport = *flags.transport;
  job_.run_local("", [&] {
    if (obstacle.empty()) return;
    throw Unsupported(fmt::format("--transport is '{}', but {}; 'mpi' runs in host memory",
                                  name(*flags.transport), obstacle));
  });
}

void Site::choose_peer_memory(const Flags& flags) {
  // The library refuses a misspelt value, when the ranks connect.
  const char* variable = std::getenv("FP8COMM_TRANSPORT");
  environment_.peer_memory =
      flags.peer_memory || (variable != nullptr && std::string_view(variable) == "peer");
  const auto asking = static_cast<int>(job_.sum(std::uint64_t{environment_.peer_memory}));
  job_.run_local("", [&] {
    if (asking == 0 || asking == job_.size()) return;
    throw InvalidArgument(fmt::format(
        "{} of {} ranks ask for peer memory; give all the same FP8COMM_TRANSPORT, or --peer",
        asking, job_.size()));
  });
}

void Site::choose_device() {
#if FP8COMM_HAS_CUDA
  job_.run_local("opening the GPU",
                 [&] { gpu_ = make_cuda_memory(job_.local_rank() % cuda_device_count()); });
  environment_.versions["cuda"] = cuda_version();
#endif
  // Counting devices would mislead where a scheduler shows each rank only its own.
  ranks_on_gpu_ = std::ranges::count(job_.gather(memory().gpu_id()), memory().gpu_id());
  if (job_.max(ranks_on_gpu_) == 1) return;
  if (environment_.peer_memory) {
    environment_.incomparable =
        fmt::format("ranks share a GPU, where {} and peer memory does not",
                    environment_.transport == Transport::nccl ? "NCCL goes through sockets"
                                                              : "MPI goes through the host");
  }
  if (environment_.transport != Transport::nccl) {
    environment_.caveat = "Ranks share a GPU, and take turns on it.";
    return;
  }
  pose_as_separate_hosts(job_);
  environment_.wire_bound = true;
  environment_.caveat = fmt::format(
      "{} that share a GPU talk over loopback. This says nothing about NVLink.",
      environment_.peer_memory ? "Only NCCL is wire-bound: its ranks" : "Wire-bound: ranks");
}

void Site::connect(const Flags& flags) {
  Options options{.timeout = flags.timeout, .ranks_per_node = flags.ranks_per_node};
  if (flags.peer_memory) options.peer_memory = true;
#if FP8COMM_HAS_NCCL
  if (environment_.transport == Transport::nccl) {
    environment_.versions["nccl"] = nccl_version();
    fabric_ = make_nccl_fabric(job_, memory(), options);
    return;
  }
#endif
  fabric_ = make_mpi_fabric(job_, memory(), options);
}

void Site::require_peer_memory(const Flags& flags) const {
  std::optional<std::string> obstacle;
  job_.run_collective("connecting peer memory",
                      [&] { obstacle = fabric_->communicator().peer_obstacle(memory().stream()); });
  job_.run_local("", [&] {
    if (!obstacle) return;
    throw Unsupported(fmt::format(
        "{}, but the ranks cannot use peer memory: {}",
        flags.peer_memory ? "--peer is given" : "FP8COMM_TRANSPORT is 'peer'", *obstacle));
  });
}

void Site::require(const Footprint& footprint, bool overcommit) const {
  double host = footprint.host;
  if (gpu_) require_bytes("GPU", ranks_on_gpu_, footprint.tensors, gpu_->free_bytes());
  // Over MPI, tensors are in host memory or are staged through it.
  if (environment_.transport != Transport::nccl) host += footprint.tensors;
  if (!overcommit) require_bytes("host", job_.local_size(), host, host_memory().free_bytes());
}

}  // namespace fp8comm::perf
