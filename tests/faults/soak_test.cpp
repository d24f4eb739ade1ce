// Long runs hold no more memory, descriptors or threads at their end than at their start.

#include <malloc.h>
#include <mpi.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/faults/workload.hpp"
#include "tests/support/group.hpp"

namespace fp8comm::test {
namespace {

using namespace std::chrono_literals;

struct Holdings {
  /// The GPU's figure may count other programs too, so only the soak at full length looks at it.
  explicit Holdings(bool cuda) : watches_gpu(cuda && soak_length(100) >= 100) {}

  static std::ptrdiff_t entries(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  static std::ptrdiff_t shared_mappings() {
    std::ifstream maps("/proc/self/maps");
    std::ptrdiff_t count = 0;
    for (std::string line; std::getline(maps, line);)
      count += line.find("memfd:fp8comm") != std::string::npos ? 1 : 0;
    return count;
  }

  /// One small allocation left by each of 100,000 calls would exceed the slack.
  void expect_flat() const {
    constexpr std::size_t kSlack = std::size_t{1} << 20;
    constexpr std::size_t kGpuSlack = std::size_t{32} << 20;
    const Holdings now(watches_gpu);
    if (watches_gpu) std::printf("GPU memory: %zu MiB, then %zu\n", gpu >> 20, now.gpu >> 20);
    EXPECT_LE(now.gpu, gpu + kGpuSlack);
    EXPECT_LE(now.heap, heap + kSlack);
    EXPECT_LE(now.descriptors, descriptors);
    EXPECT_LE(now.threads, threads);
    EXPECT_LE(now.mappings, mappings);
  }

  bool watches_gpu;
  std::size_t gpu = watches_gpu ? gpu_bytes_in_use() : 0;
  std::size_t heap = mallinfo2().uordblks + mallinfo2().hblkhd;
  std::ptrdiff_t descriptors = entries("/proc/self/fd");
  std::ptrdiff_t threads = entries("/proc/self/task");
  std::ptrdiff_t mappings = shared_mappings();
};

class Soak : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(Soak);

TEST_P(Soak, MixedCalls) {
  const auto allocator = std::make_shared<CountingAllocator>();
  each_new_rank({.allocator = allocator}, [](Communicator& communicator, Stream stream) {
    Workload workload(communicator, stream);
    const auto run = [&](int calls) {
      for (int call = 0; call < calls; ++call) {
        const Work work = workload.call(call);
        if (call % 100 == 0) work.wait();
      }
      workload.check();
      barrier();
    };
    run(200);
    const bool looks = GetParam().kind != Fabric::kThreads || communicator.rank() == 0;
    const std::optional before = looks ? std::optional(Holdings(stream.is_cuda())) : std::nullopt;
    run(soak_length(100'000));
    if (before) before->expect_flat();
    barrier();
  });
  EXPECT_EQ(allocator->held, 0);
}

TEST_P(Soak, CreationAndDestruction) {
  const auto run = [](int cycles) {
    for (int cycle = 0; cycle < cycles; ++cycle) {
      each_new_rank({.chunk_bytes = kSmallChunk}, [](Communicator& communicator, Stream stream) {
        Workload workload(communicator, stream);
        for (int call = 0; call < 3; ++call) workload.call(call).wait();
        workload.check();
        barrier();
      });
    }
    std::this_thread::sleep_for(50ms);  // The kernel lists a thread for a moment after its join.
    MPI_Barrier(MPI_COMM_WORLD);
  };
  run(2);
  const Holdings before(GetParam().cuda);
  run(soak_length(200));
  before.expect_flat();
}

}  // namespace
}  // namespace fp8comm::test
