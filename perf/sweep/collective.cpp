#include "perf/sweep/collective.hpp"

#include <algorithm>
#include <array>

namespace fp8comm::perf {
namespace {

constexpr std::array kAllForms = {Form::both, Form::quantize, Form::dequantize, Form::bytes};
constexpr std::array kScaledOrBytes = {Form::both, Form::bytes};
constexpr std::array kBytes = {Form::bytes};

double once(int /*ranks*/) { return 1; }
double others(int ranks) { return (ranks - 1.0) / ranks; }
double others_twice(int ranks) { return 2 * others(ranks); }

using enum Collective::Count;
using enum Collective::Root;

constexpr auto kTable = std::to_array<Collective>({
    {"all_gather", Pattern::all_gather, &kAllGathers, kAllForms, kPart, kNoRoot, others},
    {"reduce_scatter", Pattern::reduce_scatter, &kReductions, kScaledOrBytes, kPart, kNoRoot,
     others},
    {"all_reduce", Pattern::all_reduce, &kReductions, kScaledOrBytes, kWhole, kNoRoot,
     others_twice},
    {"reduce", Pattern::reduce, &kReductions, kScaledOrBytes, kWhole, kRooted, once},
    {"broadcast", Pattern::broadcast, &kMoves, kScaledOrBytes, kWhole, kRooted, once},
    {"all_to_all", Pattern::all_to_all, &kMoves, kScaledOrBytes, kPart, kNoRoot, others},
    {"all_to_all_uneven", Pattern::all_to_all_uneven, &kMoves, kScaledOrBytes, kPart, kNoRoot,
     others},
    {"gather", Pattern::gather, &kMoves, kBytes, kPart, kRooted, others},
    {"scatter", Pattern::scatter, &kMoves, kBytes, kPart, kRooted, others},
    {"sendrecv", Pattern::sendrecv, &kMoves, kBytes, kWhole, kNoRoot, once},
});

}  // namespace

Point Point::nearest(std::size_t bytes, DType dtype, int ranks, std::int64_t columns) {
  const auto count = std::max<std::int64_t>(bytes / size_of(dtype) / ranks, 1);
  columns = std::min(columns, count);
  return {dtype, ranks, count / columns, columns};
}

std::span<const Collective> collectives() { return kTable; }

double scaled_bytes(const Point& point) {
  // A code, and a scale for every row or for every 32 elements.
  return static_cast<double>(point.count()) * point.ranks * (1 + 4.0 / point.columns + 1.0 / 32);
}

}  // namespace fp8comm::perf
