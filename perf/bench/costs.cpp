// What a gather costs besides the wire, as rank 0 of 8. It fails if a count is off its promise.

#include <fmt/core.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <vector>

#include "perf/bench/meter.hpp"
#include "perf/bench/timing.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/runtime/backoff.hpp"
#include "src/runtime/cuda/check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/workspace.hpp"

namespace {
int launches = 0;
int memsets = 0;
}  // namespace

// The linker sends the library's calls here (--wrap).
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
decltype(cudaLaunchKernel) __real_cudaLaunchKernel;
decltype(cudaMemsetAsync) __real_cudaMemsetAsync;

cudaError_t __wrap_cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                    std::size_t shared, cudaStream_t stream) {
  ++launches;
  return __real_cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t __wrap_cudaMemsetAsync(void* data, int value, std::size_t bytes, cudaStream_t stream) {
  ++memsets;
  return __real_cudaMemsetAsync(data, value, bytes, stream);
}
}
// NOLINTEND(bugprone-reserved-identifier)

namespace fp8comm::bench {
namespace {

using namespace std::chrono_literals;

constexpr int kRanks = 8;
constexpr std::size_t kChunkBytes = std::size_t{256} << 20;
constexpr std::size_t kWorkspaceBound = 2 * kChunkBytes + kChunkBytes / 16 + kRanks * 33 * 1024;

/// Stands in for seven peers that send what rank 0 does.
class Echo final : public detail::Transport {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const override { return nodes_; }

  detail::Join all_gather(const detail::Call& call, const std::byte* send, std::byte* receive,
                          std::size_t bytes) override {
    for (int rank = 0; rank < kRanks; ++rank) {
      detail::copy_bytes(receive + rank * bytes, send, bytes, call.stream);
    }
    return {};
  }

  detail::Join all_gather_uneven(const detail::Call&, std::byte*,
                                 std::span<const std::size_t>) override {
    throw Unsupported("this benchmark has even shards only");
  }

  void all_reduce_max(const detail::Call&, std::int32_t*, std::size_t) override {}

 private:
  std::vector<std::uint64_t> nodes_ = std::vector<std::uint64_t>(kRanks);
};

/// Whether `call` waits for the GPU: the stream is held shut until it returns, or for two seconds.
template <class Call>
bool waits_for_gpu(Stream stream, Call call) {
  static std::atomic<bool> returned;
  static std::atomic<bool> opened;
  returned = opened = false;
  const auto hold = [](void*) {
    for (const detail::Backoff backoff; !returned && backoff.waited() < 2s;) backoff.pause();
    opened = true;
  };
  detail::gpu::check(cudaLaunchHostFunc(detail::gpu::native(stream), hold, nullptr),
                     "cudaLaunchHostFunc");
  call();
  const bool waited = opened;
  returned = true;
  detail::synchronize(stream);
  return waited;
}

struct Case {
  int tensors;
  Shape shape;
  Scaling scaling;
  int collectives;  ///< Promised, with one launch more than this. Zero for a call in chunks.
};

bool run(const Case& c, Stream stream) {
  const auto meter = std::make_shared<Meter>();
  Communicator communicator =
      detail::make_communicator(std::make_unique<Echo>(), {1min, kChunkBytes, meter});
  const std::int64_t bytes = numel(c.shape) * 2;
  const detail::Workspace shards(*detail::default_allocator(), c.tensors * bytes / kRanks, stream);
  const detail::Workspace wholes(*detail::default_allocator(), c.tensors * bytes, stream);
  fill_normal(shards.data(), c.tensors * bytes / kRanks / 2, DType::bf16, stream);
  std::vector<GatherItem> items(c.tensors);
  for (int i = 0; i < c.tensors; ++i) {
    items[i].shard = ConstTensor{
        shards.data() + i * bytes / kRanks, DType::bf16, {c.shape[0] / kRanks, c.shape[1]}};
    items[i].whole = Tensor{wholes.data() + i * bytes, DType::bf16, c.shape};
    items[i].recipe = Recipe{c.scaling};
  }
  const auto gather = [&] { return communicator.all_gather(items, stream); };

  launches = memsets = 0;
  gather().wait();
  const int launched = launches;
  const int zeroed = memsets;
  const Stats stats = communicator.stats();
  const double host_seconds = median_seconds(Stream::host(), 5, gather);
  detail::synchronize(stream);
  const bool waits = waits_for_gpu(stream, gather);
  const double share =
      static_cast<double>(stats.wire_bytes) / static_cast<double>(stats.original_bytes);

  const bool kept = !waits && meter->peak() <= kWorkspaceBound &&
                    (c.scaling != Scaling::block || share <= 0.52) &&
                    (c.collectives == 0 || (launched == c.collectives + 1 &&
                                            static_cast<int>(stats.collectives) == c.collectives));
  fmt::print("{:<22}{:<8}{:>9}{:>9}{:>13}{:>7}{:>9.0f}{:>15.1f}{:>13.4f}{}\n",
             fmt::format("{} x [{}, {}]", c.tensors, c.shape[0], c.shape[1]), name(c.scaling),
             launched, zeroed, stats.collectives, waits ? "yes" : "no", host_seconds * 1e6,
             static_cast<double>(meter->peak()) / (1 << 20), share, kept ? "" : "  missed");
  return kept;
}

bool run_all() {
  const std::shared_ptr<void> handle = detail::gpu::make_stream();
  const Stream stream = Stream::cuda(0, handle.get());
  fmt::print("{}: bf16 in and out, as rank 0 of {} over a stand-in for the wire\n",
             device_name(stream), kRanks);
  fmt::print("{:<22}{:<8}{:>9}{:>9}{:>13}{:>7}{:>9}{:>15}{:>13}\n", "tensors", "scaling",
             "launches", "memsets", "collectives", "syncs", "host us", "workspace MiB",
             "wire / bf16");
  bool kept = true;
  for (const Scaling scaling : {Scaling::block, Scaling::tensor}) {
    const int collectives = scaling == Scaling::tensor ? 2 : 1;
    kept &= run({1, {32768, 4096}, scaling, collectives}, stream);
    kept &= run({256, {512, 1024}, scaling, collectives}, stream);
  }
  for (const std::int64_t rows : {1 << 17, 1 << 19})
    kept &= run({1, {rows, 4096}, Scaling::block, 0}, stream);
  return kept;
}

}  // namespace
}  // namespace fp8comm::bench

int main() try {
  if (fp8comm::cuda_device_count() > 0) return fp8comm::bench::run_all() ? 0 : 1;
  fmt::print("Skipped: there is no GPU.\n");
  return 77;
} catch (const std::exception& error) {
  fmt::print(stderr, "fp8comm-bench-costs: {}\n", error.what());
  return 1;
}
