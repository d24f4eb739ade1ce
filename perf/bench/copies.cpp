// concat and split beside a plain copy, and fill_empty beside a memset, as shares of their rates.
// It fails if a call on the GPU is not one launch.

#include <fmt/core.h>

#include <array>
#include <exception>

#include "perf/bench/timing.hpp"
#include "src/runtime/workspace.hpp"
#if FP8COMM_HAS_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {
int launches = 0;
}  // namespace

#if FP8COMM_HAS_CUDA
// The linker sends the library's calls here (--wrap).
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
decltype(cudaLaunchKernel) __real_cudaLaunchKernel;

cudaError_t __wrap_cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                    std::size_t shared, cudaStream_t stream) {
  ++launches;
  return __real_cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
}
// NOLINTEND(bugprone-reserved-identifier)
#endif

namespace fp8comm::bench {
namespace {

struct Case {
  const char* label;
  std::int64_t pieces;
  std::int64_t columns;
  int dim;
  int target;             ///< A percentage on the GPU, or zero for none.
  std::int64_t rows = 0;  ///< Zero for as many as fit.
  bool transposed = false;
};

constexpr auto kCases = std::to_array<Case>({
    {"4 x 4096 columns, dim 0", 4, 4096, 0, 0},
    {"4 x 4099 columns, dim 0", 4, 4099, 0, 85},
    {"4 x 4096 columns, dim 1", 4, 4096, 1, 85},
    {"4 x 4099 columns, dim 1", 4, 4099, 1, 85},
    {"4 x 1027 columns, dim 1", 4, 1027, 1, 0},
    {"4 x 128 columns, dim 1", 4, 128, 1, 0},
    {"4 x 33 columns, dim 1", 4, 33, 1, 0},
    {"4 transposed, dim 1", 4, 4099, 1, 0, 0, true},
    {"1000 x 4099 columns", 1000, 4099, 0, 0},
    {"1000 x 4099 bytes", 1000, 4099, 0, 0, 1},
});

/// Each piece starts as an allocation would.
constexpr std::int64_t kPieceAlignment = 512;

class Bench {
 public:
  Bench(Stream stream, std::int64_t bytes, int repeats)
      : stream_(stream),
        bytes_(bytes),
        repeats_(repeats),
        pieces_(*detail::default_allocator(), bytes, stream),
        whole_(*detail::default_allocator(), bytes, stream) {}

  void run() const {
    fill_normal(pieces_.data(), bytes_ / 2, DType::bf16, stream_);
    fmt::print("\n{}: {} MiB, medians of {}\n", device_name(stream_), bytes_ >> 20, repeats_);
    fmt::print("{:<26}{:>12}{:>11}{:>8}{:>11}{:>8}{:>8}\n", "e4m3 pieces", "copy GB/s", "concat us",
               "share", "split us", "share", "target");
    for (const Case& c : kCases) time_copies(c);
    fmt::print("{:<26}{:>12}{:>11}{:>8}{:>27}\n", "fill", "memset GB/s", "fill us", "share",
               "target");
    for (const DType dtype : {DType::e4m3fn, DType::bf16}) {
      for (const int skew : {0, 1}) time_fill(dtype, skew);
    }
  }

 private:
  [[nodiscard]] double seconds(const std::function<void()>& job) const {
    return median_seconds(stream_, repeats_, job);
  }

  [[nodiscard]] double seconds_of_one_launch(const std::function<void()>& job) const {
    return seconds([&] {
      launches = 0;
      job();
      if (stream_.is_cuda() && launches != 1) {
        throw Error(fmt::format("a call took {} launches, not one", launches));
      }
    });
  }

  [[nodiscard]] std::string verdict(double share, int target) const {
    if (target == 0 || !stream_.is_cuda()) return fmt::format("{:>8}", "-");
    return fmt::format("{:>7}%{}", target, share < target ? "  missed" : "");
  }

  void time_copies(const Case& c) const {
    const std::int64_t room = bytes_ / c.pieces / kPieceAlignment * kPieceAlignment;
    // An odd count, so that odd rows make odd pieces.
    const Shape shape{c.rows != 0 ? c.rows : (room / c.columns - 1) | 1, c.columns};
    const Shape strides = c.transposed ? Shape{1, shape[0]} : Shape{};
    const std::int64_t step = (numel(shape) + kPieceAlignment - 1) & -kPieceAlignment;
    std::vector<StridedTensor> inputs;
    std::vector<Tensor> outputs;
    for (std::int64_t i = 0; i < c.pieces; ++i) {
      inputs.push_back({pieces_.data() + i * step, DType::e4m3fn, shape, strides});
      outputs.push_back({pieces_.data() + i * step, DType::e4m3fn, shape});
    }
    const Tensor whole{whole_.data(), DType::e4m3fn, concat_shape(inputs, c.dim)};
    const StridedTensor source{whole.data, whole.dtype, whole.shape, strides};
    const std::int64_t bytes = numel(whole.shape);

    const double copy =
        seconds([&] { detail::copy_bytes(whole_.data(), pieces_.data(), bytes, stream_); });
    const double forth = seconds_of_one_launch([&] { concat(inputs, c.dim, whole, stream_); });
    const double back = seconds_of_one_launch([&] { split(source, c.dim, outputs, stream_); });
    fmt::print("{:<26}{:>12.1f}{:>11.1f}{:>7.1f}%{:>11.1f}{:>7.1f}%{}\n", c.label,
               2 * bytes / copy / 1e9, forth * 1e6, 100 * copy / forth, back * 1e6,
               100 * copy / back, verdict(100 * copy / forth, c.target));
  }

  void time_fill(DType dtype, int skew) const {
    const auto width = static_cast<std::int64_t>(size_of(dtype));
    const Tensor tensor{whole_.data() + skew * width, dtype, {bytes_ / width - 2 * skew}};
    const double memset = seconds([&] { detail::zero_bytes(whole_.data(), bytes_, stream_); });
    const double fill = seconds([&] { fill_empty(tensor, stream_); });
    fmt::print("{:<26}{:>12.1f}{:>11.1f}{:>7.1f}%{:19}{}\n",
               fmt::format("{}{}", name(dtype), skew == 0 ? "" : ", misaligned"),
               bytes_ / memset / 1e9, fill * 1e6, 100 * memset / fill, "",
               verdict(100 * memset / fill, 95));
  }

  Stream stream_;
  std::int64_t bytes_;
  int repeats_;
  detail::Workspace pieces_;
  detail::Workspace whole_;
};

}  // namespace
}  // namespace fp8comm::bench

int main(int argc, char**) try {
  using namespace fp8comm;
  if (argc > 1) {
    fmt::print(stderr, "usage: fp8comm-bench-copies\n");
    return 2;
  }
  if (cuda_device_count() == 0) {
    fmt::print("There is no GPU, so only the host is measured.\n");
  } else {
    bench::Bench(Stream::cuda(0), std::int64_t{512} << 20, 21).run();
  }
  bench::Bench(Stream::host(), std::int64_t{32} << 20, 3).run();
} catch (const std::exception& error) {
  fmt::print(stderr, "fp8comm-bench-copies: {}\n", error.what());
  return 1;
}
