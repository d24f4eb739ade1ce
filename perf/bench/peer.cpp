// Collectives over peer memory among threads on one GPU, against the rate at which it copies.

#include <fmt/format.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <future>

#include "perf/bench/timing.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/workspace.hpp"

namespace fp8comm::bench {
namespace {

using namespace detail;
using Clock = std::chrono::steady_clock;

constexpr int kRanks = 4;
constexpr int kBatches = 21;
constexpr std::int64_t kLarge = std::int64_t{512} << 20;
constexpr double kCodeBytes = (1 + 4.0 / 128) / 2;  ///< For each byte of bf16.

enum class Kind : std::uint8_t { all_gather, reduce_scatter, all_reduce };

struct Case {
  Kind kind;
  std::int64_t bytes;  ///< Of the whole tensor.
  int calls;           ///< Queued before the streams are awaited.
  const char* target = "";
};

constexpr std::array kCases = {
    Case{Kind::all_gather, kLarge, 10, "85%"}, Case{Kind::reduce_scatter, kLarge, 10, "85%"},
    Case{Kind::all_reduce, kLarge, 10},        Case{Kind::all_gather, 4096, 200, "60 us"},
    Case{Kind::all_gather, 4096, 1},           Case{Kind::reduce_scatter, 4096, 200},
    Case{Kind::all_reduce, 4096, 200}};

/// What all ranks together read and write, for each byte of the whole.
double traffic(Kind kind) {
  const double scatter = kRanks + 2 * (kRanks - 1) * kCodeBytes;
  const double gather = kCodeBytes + kRanks * (kCodeBytes + 1);
  return kind == Kind::all_gather       ? 1 + gather
         : kind == Kind::reduce_scatter ? scatter + 1
                                        : scatter + gather;
}

/// The seconds of a call in each batch, from a start together until the last stream is idle.
std::vector<double> time_rank(const Case& c, Communicator& communicator, std::barrier<>& together) {
  const auto handle = gpu::make_stream();
  const Stream stream = Stream::cuda(0, handle.get());
  if (const auto obstacle = communicator.peer_obstacle(stream)) throw Unsupported(*obstacle);
  const Workspace input(*default_allocator(), c.bytes, stream);
  const Workspace output(*default_allocator(), c.bytes, stream);
  fill_normal(input.data(), c.bytes / 2, DType::bf16, stream);
  const std::int64_t columns = std::min<std::int64_t>(4096, c.bytes / 2 / kRanks);
  const Shape whole{c.bytes / 2 / columns, columns};
  const Shape part{whole[0] / kRanks, columns};
  const GatherItem gather{ConstTensor{input.data(), DType::bf16, part},
                          Tensor{output.data(), DType::bf16, whole}, Recipe{}};
  const ReduceItem reduce{{input.data(), DType::bf16, whole},
                          {output.data(), DType::bf16, c.kind == Kind::all_reduce ? whole : part},
                          Recipe{}};
  const auto call = [&] {
    return c.kind == Kind::all_gather ? communicator.all_gather(gather, stream)
           : c.kind == Kind::reduce_scatter
               ? communicator.reduce_scatter(reduce, ReduceOp::sum, stream)
               : communicator.all_reduce(reduce, ReduceOp::sum, stream);
  };
  for (int i = 0; i < 20; ++i) call().wait();
  std::vector<double> seconds;
  for (int batch = 0; batch < kBatches; ++batch) {
    together.arrive_and_wait();
    const auto start = Clock::now();
    Work last;
    for (int i = 0; i < c.calls; ++i) last = call();
    synchronize(stream);
    together.arrive_and_wait();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count() / c.calls);
    last.wait();
  }
  if (const Stats stats = communicator.stats(); stats.peer_collectives != stats.collectives)
    throw Unsupported("some calls did not go by peer memory");
  return seconds;
}

double time_case(const Case& c) {
  std::vector<Communicator> ranks =
      make_thread_communicators(kRanks, {.timeout = std::chrono::seconds(20), .peer_memory = true});
  std::barrier together(kRanks);
  std::vector<std::future<std::vector<double>>> results;
  results.reserve(kRanks);
  for (Communicator& communicator : ranks) {
    results.push_back(std::async(std::launch::async, [&] {
      try {
        return time_rank(c, communicator, together);
      } catch (...) {
        together.arrive_and_drop();
        throw;
      }
    }));
  }
  std::vector<double> slowest(kBatches);
  for (auto& result : results)
    std::ranges::transform(result.get(), slowest, slowest.begin(), std::ranges::max);
  std::ranges::sort(slowest);
  return slowest[kBatches / 2];
}

double copy_rate() {
  const Stream stream = Stream::cuda(0);
  const Workspace memory(*default_allocator(), 2 * kLarge, stream);
  fill_normal(memory.data(), kLarge, DType::bf16, stream);
  return 2.0 * kLarge / median_seconds(stream, 15, [&] {
           copy_bytes(memory.data(), memory.data() + kLarge, kLarge, stream);
         });
}

void run() {
  constexpr std::array kNames = {"all-gather", "reduce-scatter", "all-reduce"};
  const double rate = copy_rate();
  fmt::print("{}: {} threads, bf16 and `block`, medians of {}; it copies {:.0f} GB/s\n",
             device_name(Stream::cuda(0)), kRanks, kBatches, rate / 1e9);
  constexpr std::string_view kRow = "{:<16}{:>10}{:>8}{:>10}{:>8}{:>8}\n";
  fmt::print(kRow, "collective", "bytes", "queued", "us a call", "share", "target");
  for (const Case& c : kCases) {
    const double seconds = time_case(c);
    const double share = 100 * traffic(c.kind) * static_cast<double>(c.bytes) / seconds / rate;
    fmt::print(kRow, kNames[static_cast<std::size_t>(c.kind)], c.bytes, c.calls,
               fmt::format("{:.1f}", seconds * 1e6),
               c.bytes == kLarge ? fmt::format("{:.1f}%", share) : "", c.target);
  }
}

}  // namespace
}  // namespace fp8comm::bench

int main() try {
  if (fp8comm::cuda_device_count() == 0) {
    fmt::print("Skipped: there is no GPU.\n");
    return 77;
  }
  fp8comm::bench::run();
} catch (const std::exception& error) {
  fmt::print(stderr, "fp8comm-bench-peer: {}\n", error.what());
  return 1;
}
