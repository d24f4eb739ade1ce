// Gathers in FP8 on the host: among MPI's ranks if it has MPI, and otherwise between two threads.

#include <cstdint>
#include <cstdio>
#include <exception>
#include <fp8comm/fp8comm.hpp>
#include <future>
#include <vector>

#if defined(WITH_MPI) || defined(WITH_NCCL_MPI)
#include <fp8comm/mpi.hpp>
#endif
#ifdef WITH_NCCL
#include <fp8comm/nccl.hpp>
// Running these needs a GPU, but linking them does not.
const auto volatile linked = &fp8comm::make_nccl_id;
#endif
#ifdef WITH_NCCL_MPI
#include <fp8comm/nccl_mpi.hpp>
const auto volatile linked = &fp8comm::make_nccl_communicator;
#endif

namespace {

bool gathers(fp8comm::Communicator communicator) {
  constexpr std::int64_t kWidth = 256;
  // A power of two times 448, the largest code, comes back exactly.
  const auto value = [](int rank) { return static_cast<float>(448 << rank); };
  const std::vector<float> shard(kWidth, value(communicator.rank()));
  std::vector<float> whole(kWidth * communicator.size());

  fp8comm::GatherItem item;
  item.shard = fp8comm::ConstTensor{shard.data(), fp8comm::DType::f32, {1, kWidth}};
  item.whole = fp8comm::Tensor{whole.data(), fp8comm::DType::f32, {communicator.size(), kWidth}};
  item.recipe = fp8comm::Recipe{};
  communicator.all_gather(item, fp8comm::Stream::host()).wait();

  std::vector<float> expected;
  for (int rank = 0; rank < communicator.size(); ++rank)
    expected.insert(expected.end(), kWidth, value(rank));
  const fp8comm::Stats stats = communicator.stats();
  return whole == expected && stats.wire_bytes < stats.original_bytes / 2;
}

bool run() {
#if defined(WITH_MPI) || defined(WITH_NCCL_MPI)
  return gathers(fp8comm::make_mpi_communicator());
#else
  std::vector<fp8comm::Communicator> ranks = fp8comm::make_thread_communicators(2);
  std::future<bool> other = std::async(std::launch::async, gathers, std::move(ranks[1]));
  return gathers(std::move(ranks[0])) && other.get();
#endif
}

}  // namespace

int main() {
  try {
    if (!run()) return 1;
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
  }
  std::puts(fp8comm::built_with_cuda() ? "gathered; built with CUDA" : "gathered; no CUDA");
}
