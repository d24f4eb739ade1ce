#include "tests/support/group.hpp"

#include <barrier>
#include <cstdlib>
#include <map>
#include <thread>

#include "fp8comm/mpi.hpp"
#include "tests/support/buffer.hpp"
#if FP8COMM_HAS_NCCL
#include "fp8comm/nccl_mpi.hpp"
#endif

namespace fp8comm::test {
namespace {

std::map<std::tuple<Fabric::Kind, bool, std::size_t>, Communicator> kept;
std::unique_ptr<std::barrier<>> thread_barrier;

Communicator connect([[maybe_unused]] Fabric::Kind kind, const Options& options) {
#if FP8COMM_HAS_NCCL
  if (kind == Fabric::kNccl) return make_nccl_communicator(MPI_COMM_WORLD, 0, options);
#endif
  return make_mpi_communicator(options);
}

template <class Body>
void run_rank(Communicator& communicator, bool cuda, const Body& body) {
  SCOPED_TRACE("rank " + std::to_string(communicator.rank()));
  const OwnStream stream(cuda);
  try {
    body(communicator, stream);
    detail::synchronize(stream);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

}  // namespace

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int world_size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

std::ostream& operator<<(std::ostream& out, const Fabric& fabric) {
  if (fabric.peer) out << "peer_";
  if (fabric.kind == Fabric::kNccl) return out << "nccl";
  if (fabric.kind == Fabric::kThreads) out << fabric.threads << "_threads_";
  if (fabric.kind == Fabric::kMpi) out << "mpi_";
  return out << (fabric.cuda ? "cuda" : "host");
}

std::vector<Fabric> thread_fabrics() {
  return {{Fabric::kThreads, false, 2},      {Fabric::kThreads, false, 4},
          {Fabric::kThreads, true, 3},       {Fabric::kThreads, false, 3, true},
          {Fabric::kThreads, true, 2, true}, {Fabric::kThreads, true, 5, true},
          {Fabric::kThreads, true, 8, true}};
}

std::vector<Fabric> process_fabrics() {
  return {{Fabric::kMpi, false},
          {Fabric::kMpi, true},
          {Fabric::kNccl, true},
          {Fabric::kMpi, false, 0, true},
          {Fabric::kNccl, true, 0, true}};
}

std::vector<Fabric> with_peer_memory(std::vector<Fabric> fabrics) {
  std::erase_if(fabrics, [](const Fabric& fabric) { return !fabric.peer; });
  return fabrics;
}

int soak_length(int full) {
  const char* percent = std::getenv("FP8COMM_TEST_SOAK");
  return full / 100 * (percent != nullptr ? std::stoi(percent) : 1);
}

void on_threads(int size, const std::function<void(Communicator&)>& body, const Options& options) {
  std::vector<Communicator> communicators = make_thread_communicators(size, options);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (Communicator& communicator : communicators)
    threads.emplace_back(body, std::ref(communicator));
}

void drop_communicators() { kept.clear(); }

void OnEachFabric::SetUp() {
  if (GetParam().cuda) {
    FP8COMM_NEEDS_GPU();
  }
  if (GetParam().kind == Fabric::kNccl && FP8COMM_HAS_NCCL == 0) {
    GTEST_SKIP() << "this build has no NCCL";
  }
}

void OnEachFabric::each_rank(const Body& body, std::size_t chunk_bytes) {
  const Fabric fabric = GetParam();
  const Options options{.timeout = std::chrono::seconds(30),
                        .chunk_bytes = chunk_bytes,
                        .deterministic = true,
                        .peer_memory = fabric.peer};
  const Body checked = [&](Communicator& communicator, Stream stream) {
    if (fabric.peer) {
      EXPECT_EQ(communicator.peer_obstacle(stream), std::nullopt);
    }
    body(communicator, stream);
  };
  if (fabric.kind == Fabric::kThreads) return each_new_rank(options, checked);
  const std::tuple key{fabric.kind, fabric.peer, chunk_bytes};
  if (!kept.contains(key)) kept.emplace(key, connect(fabric.kind, options));
  run_rank(kept.at(key), fabric.cuda, checked);
}

void OnEachFabric::each_new_rank(Options options, const Body& body) {
  const Fabric fabric = GetParam();
  options.peer_memory = fabric.peer;
  options.timeout = std::min<std::chrono::milliseconds>(options.timeout, std::chrono::seconds(30));
  if (fabric.kind != Fabric::kThreads) {
    Communicator communicator = connect(fabric.kind, options);
    return run_rank(communicator, fabric.cuda, body);
  }
  thread_barrier = std::make_unique<std::barrier<>>(fabric.threads);
  on_threads(
      fabric.threads,
      [&](Communicator& communicator) { run_rank(communicator, fabric.cuda, body); }, options);
}

void OnEachFabric::barrier() {
  if (GetParam().kind == Fabric::kThreads) {
    thread_barrier->arrive_and_wait();
  } else {
    MPI_Barrier(MPI_COMM_WORLD);
  }
}

}  // namespace fp8comm::test
