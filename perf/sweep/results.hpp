#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "perf/sweep/collective.hpp"

namespace fp8comm::perf {

struct Speed {
  double microseconds = 0;
  // In GB/s of unquantized bytes.
  double algbw = 0;
  double busbw = 0;
};

/// One placement at one point.
struct Comparison {
  Speed fp8;
  Speed baseline;
  /// Of an Exchange.
  std::optional<Speed> all_to_all;
  /// Elements, over all ranks. Unset if nothing was checked.
  std::optional<std::uint64_t> wrong;
  /// If not, there is no speed-up: see Environment::incomparable.
  bool comparable = true;

  [[nodiscard]] std::optional<double> speedup() const;
  [[nodiscard]] std::optional<double> speedup_over_all_to_all() const;
};

/// How many of the FP8 side's transfers went by peer memory.
enum class PeerUse : std::uint8_t { none, some, all };

std::string_view name(PeerUse use);

struct Row {
  Point point;
  /// As nccl-tests gives it.
  std::int64_t count = 0;
  Comparison out_of_place;
  std::optional<Comparison> in_place;
  // Of one call, over all ranks.
  Traffic traffic;
  Traffic baseline_traffic;
  // Relative, in the L2 norm.
  std::optional<double> error;
  std::optional<double> baseline_error;
  /// Over all of the row's calls and ranks. Unset unless peer memory was asked for.
  std::optional<PeerUse> by_peer_memory;

  [[nodiscard]] std::optional<double> wire_share() const;
  [[nodiscard]] std::optional<double> internode_share() const;
};

/// Unset if nothing was checked.
std::optional<std::uint64_t> total_wrong(std::span<const Row> rows);

double average_busbw(std::span<const Row> rows);

/// The size from which FP8 is the faster, out of place, at every size of `dtype` that was swept.
std::optional<std::size_t> pays_from(std::span<const Row> rows, DType dtype);

}  // namespace fp8comm::perf
