// fp8comm-lose-rank mpi|nccl|peer host|cuda stop|skip|kill [gather|sum]
//
// The last rank stops itself, skips a call or is killed. Each of the others checks what it gets.
// With a collective named, the ranks make nodes of two. Without, they gather on one node.

#include <fmt/format.h>
#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <regex>

#include "fp8comm/fp8comm.hpp"
#include "fp8comm/mpi.hpp"
#include "src/runtime/backoff.hpp"
#include "src/runtime/workspace.hpp"
#if FP8COMM_HAS_NCCL
#include "fp8comm/nccl_mpi.hpp"
#endif

namespace fp8comm {
namespace {

using namespace std::chrono_literals;

struct Scenario {
  std::string transport;
  bool cuda;
  std::string fault;
  std::string on_two_levels;

  /// It bounds creation too, which takes NCCL a while.
  [[nodiscard]] std::chrono::milliseconds timeout() const { return cuda ? 10s : 1s; }
};

void require(bool condition, const std::string& mismatch) {
  if (!condition) throw std::runtime_error(mismatch);
}

Communicator connect(const Scenario& scenario) {
  Options options{.timeout = scenario.timeout(), .peer_memory = scenario.transport == "peer"};
  if (!scenario.on_two_levels.empty()) options.ranks_per_node = 2;
#if FP8COMM_HAS_NCCL
  if (scenario.transport == "nccl") return make_nccl_communicator(MPI_COMM_WORLD, 0, options);
#endif
  return make_mpi_communicator(options);
}

template <class Call>
std::string error_of(Call call, std::chrono::milliseconds limit) {
  const detail::Backoff clock;
  try {
    call();
  } catch (const CommunicationError& error) {
    require(clock.waited() <= limit, fmt::format("it took {} ms", clock.waited().count()));
    return error.what();
  }
  throw std::runtime_error("the call succeeded");
}

[[noreturn]] void suffer(const std::string& fault) {
  if (fault != "skip") std::raise(fault == "stop" ? SIGSTOP : SIGKILL);
  for (;;) pause();
}

/// Returns the error that this rank met.
std::string survive(const Scenario& scenario, int rank, int size) {
  const Stream stream = scenario.cuda ? Stream::cuda(0) : Stream::host();
  constexpr std::int64_t kColumns = 4096;
  const std::size_t bytes = sizeof(float) * kColumns * size;
  const detail::Workspace memory(*detail::default_allocator(), bytes, stream);
  detail::zero_bytes(memory.data(), bytes, stream);
  const Tensor whole{memory.data(), DType::f32, {size, kColumns}};
  const ConstTensor shard{memory.data() + bytes / size * rank, DType::f32, {1, kColumns}};

  std::optional communicator = connect(scenario);
  const bool sums = scenario.on_two_levels == "sum";
  const auto call = [&] {
    (sums ? communicator->all_reduce({whole, whole, Recipe{}}, ReduceOp::sum, stream)
          : communicator->all_gather({shard, whole, Recipe{}}, stream))
        .wait();
  };
  call();
  call();
  const bool by_peers = scenario.transport == "peer";
  require(communicator->stats().peer_collectives == (by_peers ? (sums ? 4 : 2) : 0),
          "another transport ran");
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == size - 1) {
    usleep(200'000);  // Until the others have left the barrier.
    suffer(scenario.fault);
  }

  const std::string first = error_of(call, scenario.timeout() + 2s);
  // Rank 0 of two levels may first get what a neighbour passed on while NCCL was being aborted.
  const bool is_distant =
      rank == 0 && scenario.transport == "nccl" && !scenario.on_two_levels.empty();
  const std::regex expected(fmt::format("^{} #3{}", sums ? "all_reduce" : "all_gather",
                                        is_distant ? "" : R"([^]*after \d+ ms)"));
  require(std::regex_search(first, expected), first);
  require(error_of(call, 100ms) == first, "a later call threw another error");
  const detail::Backoff clock;
  communicator.reset();
  detail::synchronize(stream);
  require(clock.waited() < 5s, fmt::format("destruction took {} ms", clock.waited().count()));
  if (by_peers && scenario.on_two_levels.empty()) {
    std::vector<std::byte> output(bytes);
    detail::copy_bytes(output.data(), memory.data(), bytes, stream);
    require(output == std::vector(bytes, std::byte{0xFF}), "the output is not NaN");
  }
  return first;
}

int run(const Scenario& scenario) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (scenario.cuda && (cuda_device_count() == 0 || FP8COMM_HAS_NCCL == 0)) {
    if (rank == 0) fmt::print("Skipped: it needs a GPU and NCCL.\n");
    return MPI_Finalize();
  }
  // NCCL lets ranks share a GPU only if it takes them for different machines.
  setenv("NCCL_HOSTID", fmt::format("test-{}", rank).c_str(), 1);
  int victim = getpid();
  MPI_Bcast(&victim, 1, MPI_INT, size - 1, MPI_COMM_WORLD);

  int passed = 0;
  try {
    fmt::print("rank {}: {}\n", rank, survive(scenario, rank, size));
    passed = 1;
  } catch (const std::exception& error) {
    fmt::print("rank {} is wrong: {}\n", rank, error.what());
  }
  if (rank > 0) MPI_Ssend(&passed, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
  for (int other = 1; rank == 0 && other < size - 1; ++other) {
    int theirs = 0;
    MPI_Recv(&theirs, 1, MPI_INT, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    passed += theirs;
  }
  if (rank == 0) fmt::print("{} of {} survivors passed\n", passed, size - 1);
  std::fflush(stdout);
  if (rank == 0 && scenario.fault != "kill") kill(victim, SIGKILL);
  _exit(0);  // MPI_Finalize would wait for the lost rank.
}

}  // namespace
}  // namespace fp8comm

int main(int argc, char** argv) try {
  fp8comm::require(argc == 4 || argc == 5,
                   "it takes a transport, a device, a fault and perhaps a collective");
  MPI_Init(nullptr, nullptr);
  return fp8comm::run(
      {argv[1], std::string_view(argv[2]) == "cuda", argv[3], argc == 5 ? argv[4] : ""});
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
