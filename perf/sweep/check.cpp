#include "perf/sweep/check.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/numerics.hpp"
#include "perf/sweep/data.hpp"

namespace fp8comm::perf {
namespace {

/// Brings `actual` to the host a piece at a time, and visits each with its offset.
template <class Visit>
void for_each_piece(const Memory& memory, std::span<const std::byte> actual, Visit visit) {
  std::vector<std::byte> piece(std::min(actual.size(), std::size_t{16} << 20));
  for (std::size_t at = 0; at < actual.size(); at += piece.size()) {
    const std::size_t bytes = std::min(piece.size(), actual.size() - at);
    memory.copy(piece.data(), actual.subspan(at, bytes));
    memory.synchronize();
    visit(std::span(piece).first(bytes), at);
  }
}

/// Visits runs of both sides as f32, each with the index of its first element.
template <class Visit>
void for_each_run(const Memory& memory, const std::byte* actual, DType dtype,
                  const ConstTensor& exact, Visit visit) {
  constexpr std::int64_t kRun = 2048;
  std::array<float, kRun> got{};
  std::array<float, kRun> wanted{};
  const std::size_t width = size_of(dtype);
  const auto* reference = static_cast<const std::byte*>(exact.data);
  for_each_piece(memory, {actual, numel(exact.shape) * width}, [&](auto piece, std::size_t at) {
    const std::int64_t total = piece.size() / width;
    for (std::int64_t done = 0; done < total; done += kRun) {
      const std::int64_t count = std::min(kRun, total - done);
      const std::size_t first = at / width + done;
      convert({&piece[done * width], dtype, {count}}, got.data(), DType::f32);
      convert({reference + first * size_of(exact.dtype), exact.dtype, {count}}, wanted.data(),
              DType::f32);
      visit(got.data(), wanted.data(), count, first);
    }
  });
}

std::uint64_t digest(const Memory& memory, std::span<const std::byte> actual) {
  std::uint64_t total = 0;
  for_each_piece(memory, actual, [&](auto piece, std::size_t) {
    const std::string_view text(reinterpret_cast<const char*>(piece.data()), piece.size());
    total = total * 31 + std::hash<std::string_view>()(text);
  });
  return total;
}

/// `dtype` is f16, or one that a recipe takes.
detail::FloatFormat float_format(DType dtype) {
  const auto format = detail::find_format(dtype);
  return format ? detail::format_row(*format) : detail::f16_format();
}

}  // namespace

std::uint64_t count_wrong(const Memory& memory, const std::byte* actual,
                          std::span<const std::byte> expected, DType dtype) {
  const std::size_t width = size_of(dtype);
  std::uint64_t wrong = 0;
  for_each_piece(memory, {actual, expected.size()}, [&](auto got, std::size_t offset) {
    const std::byte* wanted = &expected[offset];
    if (std::memcmp(got.data(), wanted, got.size()) == 0) return;
    for (std::size_t at = 0; at < got.size(); at += width) {
      if (std::memcmp(&got[at], wanted + at, width) != 0) ++wrong;
    }
  });
  return wrong;
}

Rounding Rounding::to(DType dtype) {
  if (dtype == DType::f32) return {0x1p-24, 0x1p-150};
  if (dtype == DType::bf16) return {0x1p-8, 0x1p-134};
  const detail::FloatFormat format = float_format(dtype);
  return {std::ldexp(0.5, -format.mantissa), std::ldexp(1.0, -format.bias - format.mantissa)};
}

Rounding Rounding::by(const Recipe& recipe, double largest) {
  const Rounding nearest = to(recipe.dtype);
  const double reach = recipe.stochastic ? 2 : 1;
  // A scale that is a power of two may leave half of the format's range unused.
  const double scale = 2 * largest / float_format(recipe.dtype).largest;
  // The scale's inverse and the two products are rounded too.
  return {reach * nearest.relative + 4 * to(DType::f32).relative, reach * nearest.absolute * scale};
}

void Tolerance::round_terms(const Rounding& rounding, int count) {
  of_terms += rounding.relative * (1 + of_terms);
  absolute += rounding.relative * absolute + count * rounding.absolute;
}

void Tolerance::round_result(const Rounding& rounding) {
  of_terms += rounding.relative * of_terms;
  of_result += rounding.relative * (1 + of_result);
  absolute += rounding.relative * absolute + rounding.absolute;
}

Tolerance Tolerance::of_round_trip(const Recipe& recipe, DType dtype) {
  Tolerance tolerance;
  tolerance.round_result(Rounding::by(recipe, kLargestValue));
  tolerance.round_result(Rounding::to(dtype));
  return tolerance;
}

std::uint64_t count_beyond(const Memory& memory, const std::byte* actual, DType dtype,
                           const ConstTensor& exact, const float* magnitudes,
                           const Tolerance& tolerance) {
  std::uint64_t wrong = 0;
  const auto add = [&](const float* got, const float* wanted, int count, std::size_t first) {
    const float* terms = magnitudes == nullptr ? wanted : magnitudes + first;
    int within = 0;
    for (int i = 0; i < count; ++i) {
      const double bound = tolerance.of_terms * std::abs(terms[i]) +
                           tolerance.of_result * std::abs(wanted[i]) + tolerance.absolute;
      within += std::abs(double{got[i]} - wanted[i]) <= bound ? 1 : 0;
    }
    wrong += count - within;
  };
  for_each_run(memory, actual, dtype, exact, add);
  return wrong;
}

bool differs_from(int other, const Job& job, const Memory& memory,
                  std::span<const std::byte> actual) {
  const auto digests = job.gather(std::to_string(digest(memory, actual)));
  return digests[job.rank()] != digests[other];
}

Squares sum_squares(const Memory& memory, const std::byte* actual, DType dtype,
                    const ConstTensor& exact) {
  Squares total;
  const auto add = [&](const float* got, const float* wanted, int count, std::size_t) {
    for (int i = 0; i < count; ++i) {
      const double value = wanted[i];
      total.error += (got[i] - value) * (got[i] - value);
      total.exact += value * value;
    }
  };
  for_each_run(memory, actual, dtype, exact, add);
  return total;
}

}  // namespace fp8comm::perf
