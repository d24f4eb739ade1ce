// The kernels that reduce, beside a plain copy, as shares of its rate over the bytes that each must
// move: every other rank's codes and scales, this rank's own slice, and the result.

#include <fmt/core.h>

#include <array>
#include <exception>

#include "perf/bench/timing.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::bench {
namespace {

using namespace detail;

constexpr std::int64_t kSliceBytes = std::int64_t{256} << 20;
constexpr int kRepeats = 15;

struct Case {
  int ranks;
  DType dtype;  ///< Of the rank's own slice. FP8 means a plain reduction.
  Scaling scaling;
  std::int64_t columns;
  bool requantizes;
  int target;  ///< A percentage, or zero for none.
  DType format = DType::e4m3fn;
};

constexpr auto kCases = std::to_array<Case>({
    {2, DType::bf16, Scaling::block, 4096, false, 90},
    {4, DType::bf16, Scaling::block, 4096, false, 90},
    {8, DType::bf16, Scaling::block, 4096, false, 90},
    {2, DType::bf16, Scaling::block, 4096, true, 90},
    {8, DType::bf16, Scaling::block, 4096, true, 90},
    {2, DType::f32, Scaling::block, 4096, false, 90},
    {8, DType::f32, Scaling::block, 4096, false, 90},
    {8, DType::bf16, Scaling::tensor, 4096, false, 90},
    {8, DType::bf16, Scaling::row, 4096, false, 90},
    {8, DType::bf16, Scaling::tile, 4096, false, 90},
    {8, DType::bf16, Scaling::mx, 4096, false, 90},
    {8, DType::bf16, Scaling::block, 4099, false, 80},
    {8, DType::bf16, Scaling::block, 4096, false, 90, DType::e2m5},
    {8, DType::bf16, Scaling::block, 4096, false, 85, DType::e2m3},
    {8, DType::bf16, Scaling::mx, 4096, false, 85, DType::e2m1},
    {8, DType::bf16, Scaling::mx, 4096, true, 85, DType::e2m1},
    {8, DType::e4m3fn, Scaling::block, 4096, false, 0},
});

void run(const Case& c, Stream stream) {
  const bool plain = size_of(c.dtype) == 1;
  const DType wide = plain ? DType::bf16 : c.dtype;
  const Shape shape{kSliceBytes / static_cast<std::int64_t>(size_of(wide)) / c.columns, c.columns};
  const Index extent = extent_of(shape);
  const std::int64_t count = volume(extent);
  const Recipe recipe{c.scaling, c.format};
  const std::int64_t codes = storage_bytes(c.format, extent);
  const std::int64_t scales = plain ? 0 : scale_bytes(extent, c.scaling);
  const std::size_t scales_at = sizeof(Header) + round_up(codes, kWireAlignment);
  const std::size_t slot = scales_at + round_up(scale_bytes(extent, c.scaling), kWireAlignment);

  Allocator& pool = *default_allocator();
  const Workspace own(pool, kSliceBytes, stream);
  const Workspace result(pool, kSliceBytes, stream);
  const Workspace messages(pool, c.ranks * slot, stream);
  fill_normal(own.data(), count, wide, stream);
  std::vector<Term> terms(c.ranks);
  for (int rank = 0; rank < c.ranks; ++rank) {
    std::byte* message = messages.data() + rank * slot;
    QuantizeItem item;
    item.input = {own.data(), wide, shape};
    item.output = {message + sizeof(Header), message + scales_at, shape, recipe};
    zero_bytes(message, slot, stream);  // A header of zeros is the default frame's.
    quantize(item, stream);
    if (rank > 0) terms[rank].message = message;
  }
  Sum sum{{plain ? messages.data() + sizeof(Header) : own.data(), 0, sizeof(Header), scales_at,
           c.dtype},
          cast_piece(result.data(), wide, extent, {{}, extent}, recipe)};
  if (c.requantizes) {
    sum.result.codes = result.data() + sizeof(Header);
    sum.result.scales = result.data() + scales_at;
  }

  const double copy_rate = 2.0 * kSliceBytes / median_seconds(stream, kRepeats, [&] {
                             copy_bytes(result.data(), own.data(), kSliceBytes, stream);
                           });
  const double seconds = median_seconds(stream, kRepeats, [&] {
    plain ? run_plain_reduce({&sum, 1}, {terms}, stream) : run_sum({sum}, {terms}, {}, stream);
  });
  const auto slice = static_cast<std::int64_t>(count * size_of(c.dtype));
  const std::int64_t bytes =
      (c.ranks - 1) * (codes + scales) + slice + (c.requantizes ? codes + scales : slice);
  const double share = 100 * static_cast<double>(bytes) / seconds / copy_rate;
  fmt::print("{:>5}  {:<8}{:<8}{:<8}{:>8}  {:<8}{:>10.1f}{:>9.1f}{:>6.1f}%{:>8}{}\n", c.ranks,
             name(c.dtype), name(c.format), plain ? "none" : name(c.scaling), c.columns,
             c.requantizes ? "codes" : name(c.dtype), copy_rate / 1e9, seconds * 1e6, share,
             c.target == 0 ? "-" : fmt::format("{}%", c.target),
             share < c.target ? "  missed" : "");
}

}  // namespace
}  // namespace fp8comm::bench

int main() try {
  using namespace fp8comm;
  if (cuda_device_count() == 0) {
    fmt::print("Skipped: there is no GPU.\n");
    return 77;
  }
  const Stream stream = Stream::cuda(0);
  fmt::print("{}: slices of 256 MiB, medians of {}\n", bench::device_name(stream), bench::kRepeats);
  fmt::print("{:>5}  {:<8}{:<8}{:<8}{:>8}  {:<8}{:>10}{:>9}{:>7}{:>8}\n", "ranks", "own", "format",
             "scaling", "columns", "result", "copy GB/s", "us", "share", "target");
  for (const bench::Case& c : bench::kCases) bench::run(c, stream);
} catch (const std::exception& error) {
  fmt::print(stderr, "fp8comm-bench-sums: {}\n", error.what());
  return 1;
}
