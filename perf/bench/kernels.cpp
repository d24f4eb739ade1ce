// The casts beside a plain copy, as shares of its rate over the bytes that each must move.

#include <fmt/core.h>

#include <array>
#include <exception>

#include "kernels/packing.hpp"
#include "perf/bench/timing.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::bench {
namespace {

constexpr std::int64_t kWideBytes = std::int64_t{512} << 20;

struct Case {
  const char* label;
  std::int64_t columns;
  DType dtype;
  bool misaligned;
  int target;  ///< A percentage, or zero for none.
  bool stochastic = false;
  DType format = DType::e4m3fn;
};

constexpr auto kGpuCases = std::to_array<Case>({
    {"bf16, 4096 columns", 4096, DType::bf16, false, 95},
    {"bf16, 4099 columns", 4099, DType::bf16, false, 80},
    {"bf16, misaligned", 4096, DType::bf16, true, 80},
    {"bf16, 28672 columns", 28672, DType::bf16, false, 0},
    {"f16, 4096 columns", 4096, DType::f16, false, 0},
    {"f32, 4096 columns", 4096, DType::f32, false, 80},
    {"bf16, stochastic", 4096, DType::bf16, false, 80, true},
    {"bf16 to e2m5", 4096, DType::bf16, false, 90, false, DType::e2m5},
    {"bf16 to e2m3", 4096, DType::bf16, false, 85, false, DType::e2m3},
    {"bf16 to e2m1", 4096, DType::bf16, false, 85, false, DType::e2m1},
    {"f32 to e2m3", 4096, DType::f32, false, 85, false, DType::e2m3},
});
constexpr auto kHostCases =
    std::to_array<Case>({{"bf16, 4096 columns", 4096, DType::bf16, false, 35},
                         {"bf16, stochastic", 4096, DType::bf16, false, 0, true},
                         {"bf16 to e2m5", 4096, DType::bf16, false, 35, false, DType::e2m5},
                         {"bf16 to e2m3", 4096, DType::bf16, false, 0, false, DType::e2m3},
                         {"bf16 to e2m1", 4096, DType::bf16, false, 0, false, DType::e2m1}});

void run(std::span<const Case> cases, Stream stream, int repeats) {
  Allocator& pool = *detail::default_allocator();
  const detail::Workspace input(pool, kWideBytes + 16, stream);
  const detail::Workspace output(pool, kWideBytes + 16, stream);
  const detail::Workspace codes(pool, kWideBytes / 2 + 16, stream);
  const detail::Workspace scales(pool, kWideBytes / 32, stream);
  fmt::print("\n{}: 512 MiB, e4m3 unless said, medians of {}\n", device_name(stream), repeats);
  fmt::print("{:<21}{:<8}{:>10}{:>13}{:>7}{:>15}{:>7}{:>8}\n", "input", "scaling", "copy GB/s",
             "quantize us", "share", "dequantize us", "share", "target");
  for (const Case& c : cases) {
    const auto width = static_cast<std::int64_t>(size_of(c.dtype));
    const Shape shape{kWideBytes / width / c.columns, c.columns};
    const int skew = c.misaligned ? 1 : 0;
    const Tensor from{input.data() + skew * width, c.dtype, shape};
    const Tensor to{output.data() + skew * width, c.dtype, shape};
    fill_normal(input.data(), (kWideBytes + 16) / width, c.dtype, stream);
    for (const Scaling scaling :
         {Scaling::tensor, Scaling::row, Scaling::block, Scaling::tile, Scaling::mx}) {
      const ScaledTensor scaled{
          codes.data() + skew,
          scales.data(),
          shape,
          {.scaling = scaling, .dtype = c.format, .stochastic = c.stochastic}};
      const QuantizeItem forth{from, scaled};
      const DequantizeItem back{scaled, to};
      const double copy_rate =
          2.0 * kWideBytes / median_seconds(stream, repeats, [&] {
            detail::copy_bytes(output.data(), input.data(), kWideBytes, stream);
          });
      const double quantizing = median_seconds(stream, repeats, [&] { quantize(forth, stream); });
      const double decoding = median_seconds(stream, repeats, [&] { dequantize(back, stream); });

      const auto wide = static_cast<double>(numel(shape) * width);
      const auto narrow =
          static_cast<double>(detail::storage_bytes(c.format, shape) +
                              detail::scale_bytes(detail::extent_of(shape), scaling));
      // One scale for everything means reading the input twice.
      const double reads = scaling == Scaling::tensor ? 2 : 1;
      const double share_forth = 100 * (reads * wide + narrow) / quantizing / copy_rate;
      const double share_back = 100 * (wide + narrow) / decoding / copy_rate;
      fmt::print("{:<21}{:<8}{:>10.1f}{:>13.1f}{:>6.1f}%{:>15.1f}{:>6.1f}%{:>8}{}\n", c.label,
                 name(scaling), copy_rate / 1e9, quantizing * 1e6, share_forth, decoding * 1e6,
                 share_back, c.target == 0 ? "-" : fmt::format("{}%", c.target),
                 std::min(share_forth, share_back) < c.target ? "  missed" : "");
    }
  }
}

}  // namespace
}  // namespace fp8comm::bench

int main(int argc, char** argv) try {
  using namespace fp8comm;
  const std::string_view only = argc == 2 ? argv[1] : "";
  if (argc > 1 && only != "cuda" && only != "host") {
    fmt::print(stderr, "usage: fp8comm-bench-kernels [cuda | host]\n");
    return 2;
  }
  if (only.empty() && cuda_device_count() == 0) {
    fmt::print("There is no GPU, so only the host is measured.\n");
  } else if (only != "host") {
    bench::run(bench::kGpuCases, Stream::cuda(0), 21);
  }
  if (only != "cuda") bench::run(bench::kHostCases, Stream::host(), 5);
} catch (const std::exception& error) {
  fmt::print(stderr, "fp8comm-bench-kernels: {}\n", error.what());
  return 1;
}
