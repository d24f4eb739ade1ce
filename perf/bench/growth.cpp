// How time and workspace grow at ten times the size, and at ten times the count of tensors.

#include <fmt/format.h>

#include <future>

#include "perf/bench/meter.hpp"
#include "perf/bench/timing.hpp"

namespace fp8comm::bench {
namespace {

constexpr int kRanks = 2;
constexpr std::int64_t kColumns = 1024;
constexpr std::array<std::string_view, 4> kCalls = {"all-gather", "all-to-all", "all-reduce",
                                                    "unshard"};

struct Cost {
  double seconds;
  std::size_t workspace;
};

double time_rank(std::string_view call, Communicator& communicator, int tensors,
                 std::int64_t rows) {
  const Stream host = Stream::host();
  const std::int64_t bytes = rows * kColumns * 2;
  std::vector<std::byte> memory(std::size_t{2} * tensors * bytes);
  fill_normal(memory.data(), tensors * bytes, DType::bf16, host);
  std::vector<GatherItem> gathers;
  std::vector<AllToAllItem> exchanges;
  std::vector<ReduceItem> sums;
  std::vector<fsdp::Parameter> parameters;
  for (int i = 0; i < tensors; ++i) {
    const Tensor in{memory.data() + i * bytes, DType::bf16, {rows, kColumns}};
    const Tensor out{memory.data() + (tensors + i) * bytes, in.dtype, in.shape};
    gathers.push_back({ConstTensor{in.data, in.dtype, {rows / kRanks, kColumns}}, out, Recipe{}});
    exchanges.push_back({ConstTensor(in), out, Recipe{}});
    sums.push_back({in, out, Recipe{}});
    parameters.push_back({.name = std::to_string(i),
                          .shape = in.shape,
                          .shard_dtype = in.dtype,
                          .role = fsdp::Role::frozen,
                          .shard = in.data});
  }
  return median_seconds(host, 5, [&] {
    if (call == kCalls[0]) communicator.all_gather(gathers, host);
    if (call == kCalls[1]) communicator.all_to_all(exchanges, host);
    if (call == kCalls[2]) communicator.all_reduce(sums, ReduceOp::sum, host);
    if (call == kCalls[3]) fsdp::Unit(communicator, "unit", parameters, {}, host).unshard(host);
  });
}

Cost measure(std::string_view call, int tensors, std::int64_t rows) {
  const auto meter = std::make_shared<Meter>();
  std::vector<Communicator> ranks = make_thread_communicators(kRanks, {.allocator = meter});
  auto other = std::async(std::launch::async, [&] { time_rank(call, ranks[1], tensors, rows); });
  const double seconds = time_rank(call, ranks[0], tensors, rows);
  other.get();
  return {seconds, meter->peak()};
}

void run() {
  fmt::print("Two threads, each on {}; medians of 5\n", device_name(Stream::host()));
  constexpr std::string_view kRow = "{:<12}{:<34}{:>8}{:>11}\n";
  fmt::print(kRow, "call", "from", "time", "workspace");
  for (const std::string_view call : kCalls) {
    const auto compare = [&](std::string_view what, Cost usual, Cost tenfold) {
      const double memory =
          static_cast<double>(tenfold.workspace) / static_cast<double>(usual.workspace);
      fmt::print(kRow, call, what, fmt::format("{:.1f}x", tenfold.seconds / usual.seconds),
                 fmt::format("{:.1f}x", memory));
    };
    compare("64 MiB to 640 MiB", measure(call, 1, 32768), measure(call, 1, 327680));
    compare("1,000 to 10,000 tensors of 4 KiB", measure(call, 1000, 2), measure(call, 10000, 2));
  }
}

}  // namespace
}  // namespace fp8comm::bench

int main() try { fp8comm::bench::run(); } catch (const std::exception& error) {
  fmt::print(stderr, "fp8comm-bench-growth: {}\n", error.what());
  return 1;
}
