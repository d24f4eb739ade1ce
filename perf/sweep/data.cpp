#include "perf/sweep/data.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/numerics.hpp"

namespace fp8comm::perf {
namespace {

template <class Visit>
void visit_wide(DType dtype, Visit visit) {
  if (dtype == DType::bf16) return visit(detail::BF16{});
  if (dtype == DType::f16) return visit(detail::F16{});
  return visit(detail::F32{});
}

template <class Wide>
float load(const std::byte* element) {
  typename Wide::Storage value{};
  std::memcpy(&value, element, sizeof value);
  return Wide::load(value);
}

/// Brings `actual` to the host a piece at a time, and visits each beside its part of `reference`.
template <class Visit>
void for_each_piece(const Memory& memory, const std::byte* actual,
                    std::span<const std::byte> reference, Visit visit) {
  std::vector<std::byte> piece(std::min(reference.size(), std::size_t{16} << 20));
  for (std::size_t at = 0; at < reference.size(); at += piece.size()) {
    const std::size_t bytes = std::min(piece.size(), reference.size() - at);
    memory.copy(piece.data(), {actual + at, bytes});
    memory.synchronize();
    visit(piece.data(), &reference[at], bytes);
  }
}

}  // namespace

void fill_gaussian(std::span<std::byte> target, DType dtype, std::uint64_t seed) {
  constexpr float kSmallest = 0x1p-14F;
  constexpr int kIndexBits = 12;
  visit_wide(dtype, [&]<class Wide>(Wide) {
    // A fresh Gaussian for each element would take seconds a size.
    std::array<typename Wide::Storage, 1 << kIndexBits> palette{};
    std::mt19937_64 engine(seed);
    std::normal_distribution<float> gaussian;
    for (auto& entry : palette) {
      const float value = gaussian(engine);
      entry = Wide::store(value + std::copysign(kSmallest, value));
    }
    std::uint64_t state = engine();
    const std::byte* const end = target.data() + target.size();
    for (std::byte* at = target.data(); at < end; at += sizeof palette[0]) {
      // Knuth's linear congruential generator, whose high bits are its good ones.
      state = state * 6364136223846793005U + 1442695040888963407U;
      std::memcpy(at, &palette[state >> (64 - kIndexBits)], sizeof palette[0]);
    }
  });
}

std::uint64_t count_wrong(const Memory& memory, const std::byte* actual,
                          std::span<const std::byte> expected, DType dtype) {
  const std::size_t width = size_of(dtype);
  std::uint64_t wrong = 0;
  for_each_piece(memory, actual, expected,
                 [&](const std::byte* got, const std::byte* wanted, std::size_t bytes) {
                   if (std::memcmp(got, wanted, bytes) == 0) return;
                   for (std::size_t at = 0; at < bytes; at += width) {
                     if (std::memcmp(got + at, wanted + at, width) != 0) ++wrong;
                   }
                 });
  return wrong;
}

Squares sum_squares(const Memory& memory, const std::byte* actual, std::span<const std::byte> exact,
                    DType dtype) {
  Squares total;
  visit_wide(dtype, [&]<class Wide>(Wide) {
    const auto add = [&](const std::byte* got, const std::byte* wanted, std::size_t bytes) {
      Squares sums = total;
      for (std::size_t at = 0; at < bytes; at += sizeof(typename Wide::Storage)) {
        const double value = load<Wide>(wanted + at);
        const double error = load<Wide>(got + at) - value;
        sums.error += error * error;
        sums.exact += value * value;
      }
      total = sums;
    };
    for_each_piece(memory, actual, exact, add);
  });
  return total;
}

}  // namespace fp8comm::perf
