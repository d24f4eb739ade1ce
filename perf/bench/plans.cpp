// The host time to plan the reduction of a Llama-3-8B block's gradients, as rank 0 of many.

#include <fmt/core.h>

#include <chrono>
#include <exception>
#include <vector>

#include "perf/bench/timing.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/fsdp/gradients.hpp"

namespace fp8comm::bench {
namespace {

constexpr double kTargetSeconds = 1e-3;

/// Stands in for nodes of eight ranks. Planning sends nothing.
class Absent final : public detail::Transport {
 public:
  explicit Absent(int ranks) {
    for (int rank = 0; rank < ranks; ++rank) nodes_.push_back(rank / 8);
  }

  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const override { return nodes_; }

  detail::Join all_gather(const detail::Call&, const std::byte*, std::byte*, std::size_t) override {
    refuse();
  }
  detail::Join all_gather_uneven(const detail::Call&, std::byte*,
                                 std::span<const std::size_t>) override {
    refuse();
  }
  void all_reduce_max(const detail::Call&, std::int32_t*, std::size_t) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { throw Unsupported("this benchmark has no other ranks"); }

  std::vector<std::uint64_t> nodes_;
};

void run(int ranks) {
  const Communicator communicator = detail::make_communicator(std::make_unique<Absent>(ranks), {});
  Communicator::Impl& group = Communicator::Impl::of(communicator);
  std::vector<fsdp::Parameter> parameters;
  for (const Shape& shape : std::vector<Shape>{{4096, 4096},
                                               {1024, 4096},
                                               {1024, 4096},
                                               {4096, 4096},
                                               {14336, 4096},
                                               {14336, 4096},
                                               {4096, 14336},
                                               {4096},
                                               {4096}})
    parameters.push_back({.shape = shape});

  // FSDP2 pads each gradient to equal shards, and lays them out in one row for each rank.
  std::size_t row_bytes = 0;
  for (const fsdp::Parameter& parameter : parameters)
    row_bytes += numel(detail::padded_shape(parameter, ranks)) / ranks * size_of(DType::bf16);
  std::size_t plan_bytes = 0;
  const auto plan = [&] {
    std::vector<detail::Gradient> gradients;
    gradients.reserve(parameters.size());
    for (const fsdp::Parameter& parameter : parameters) {
      gradients.push_back({&parameter, detail::padded_shape(parameter, ranks), nullptr, DType::bf16,
                           nullptr, DType::bf16, row_bytes});
    }
    plan_bytes =
        group.plan_for(detail::prepare_gradients(group, gradients, Recipe{}, {}), Stream::host())
            .host_bytes;
  };
  const auto start = std::chrono::steady_clock::now();
  plan();
  const std::chrono::duration<double> first = std::chrono::steady_clock::now() - start;
  const double later = median_seconds(Stream::host(), 21, plan);
  fmt::print("{:>6}{:>12.2f}{:>12.1f}{:>12.2f}{}\n", ranks, first.count() * 1e3, later * 1e6,
             static_cast<double>(plan_bytes) / (1 << 20), later < kTargetSeconds ? "" : "  missed");
}

}  // namespace
}  // namespace fp8comm::bench

int main() try {
  fmt::print("{}: planning a Llama-3-8B block's bf16 gradients, in nodes of 8\n",
             fp8comm::bench::device_name(fp8comm::Stream::host()));
  fmt::print("{:>6}{:>12}{:>12}{:>12}\n", "ranks", "first ms", "later us", "plan MiB");
  for (const int ranks : {8, 1024, 16384}) fp8comm::bench::run(ranks);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "fp8comm-bench-plans: {}\n", error.what());
  return 1;
}
