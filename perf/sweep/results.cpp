#include "perf/sweep/results.hpp"

#include <vector>

namespace fp8comm::perf {
namespace {

std::vector<Comparison> comparisons(std::span<const Row> rows) {
  std::vector<Comparison> all;
  for (const Row& row : rows) {
    all.push_back(row.out_of_place);
    if (row.in_place) all.push_back(*row.in_place);
  }
  return all;
}

std::optional<double> share(std::uint64_t part, std::uint64_t whole) {
  if (whole == 0) return std::nullopt;
  return static_cast<double>(part) / whole;
}

}  // namespace

std::string_view name(PeerUse use) {
  if (use == PeerUse::some) return "some";
  return use == PeerUse::all ? "all" : "none";
}

std::optional<double> Comparison::speedup() const {
  if (!comparable) return std::nullopt;
  return baseline.microseconds / fp8.microseconds;
}

std::optional<double> Comparison::speedup_over_all_to_all() const {
  if (!comparable || !all_to_all) return std::nullopt;
  return all_to_all->microseconds / fp8.microseconds;
}

std::optional<double> Row::wire_share() const {
  return share(traffic.bytes, baseline_traffic.bytes);
}

std::optional<double> Row::internode_share() const {
  return share(traffic.internode, baseline_traffic.internode);
}

std::optional<std::uint64_t> total_wrong(std::span<const Row> rows) {
  std::optional<std::uint64_t> total;
  for (const Comparison& comparison : comparisons(rows)) {
    if (comparison.wrong) total = total.value_or(0) + *comparison.wrong;
  }
  return total;
}

double average_busbw(std::span<const Row> rows) {
  const auto all = comparisons(rows);
  double sum = 0;
  for (const Comparison& comparison : all) sum += comparison.fp8.busbw;
  return sum / all.size();
}

std::optional<std::size_t> pays_from(std::span<const Row> rows, DType dtype) {
  std::optional<std::size_t> from;
  for (const Row& row : rows) {
    if (row.point.dtype != dtype) continue;
    if (row.out_of_place.speedup().value_or(0) <= 1) {
      from.reset();
    } else if (!from) {
      from = row.point.bytes();
    }
  }
  return from;
}

}  // namespace fp8comm::perf
