#pragma once

#include <array>
#include <initializer_list>
#include <random>
#include <string>

#include "tests/support/oracle.hpp"

namespace fp8comm::test {

inline constexpr std::array kScalings = {Scaling::tensor, Scaling::row, Scaling::block,
                                         Scaling::tile, Scaling::mx};
inline constexpr std::array kWideTypes = {DType::f32, DType::bf16, DType::f16};
inline constexpr std::array kFp8Formats = {DType::e4m3fn, DType::e5m2, DType::e2m5};
inline constexpr std::array kCodeTypes = {DType::e4m3fn, DType::e5m2, DType::e2m5, DType::e2m3,
                                          DType::e2m1};
inline constexpr std::array kByteTypes = {DType::e4m3fn,   DType::e5m2,    DType::e4m3fnuz,
                                          DType::e5m2fnuz, DType::e8m0fnu, DType::e2m1fn_x2,
                                          DType::u8,       DType::i8};

/// Element i is (i mod 15) - 7, which survives a round trip where a group holds a 7.
Floats pattern(std::int64_t count);

/// Whether its codes share bytes, so that only the casts take a ScaledTensor of it.
inline bool is_narrow(const Recipe& recipe) { return oracle::bits_of(recipe.dtype) < 8; }

std::string describe(const Shape& shape, const Recipe& recipe);

/// Seeded draws, which favour the lengths at which kernels change their ways.
class Sampler {
 public:
  explicit Sampler(std::uint64_t seed) : engine_(seed) {}

  /// From 0 to `bound` - 1.
  std::int64_t below(std::int64_t bound);

  template <class Choices>
  auto pick(const Choices& choices) {
    return *(choices.begin() + below(std::ssize(choices)));
  }

  Recipe recipe();
  Shape shape(int fewest_dims, std::int64_t most_elements);
  /// A byte offset that `dtype` can lie at.
  std::size_t offset(DType dtype);
  /// Values that `dtype` holds exactly, in runs of many magnitudes. Some samples have NaN and Inf.
  Floats values(std::int64_t count, DType dtype);
  Floats normal(std::int64_t count);
  /// Lengths, a rank each, that add up to `length`. All but the last are multiples of `step`.
  std::vector<std::int64_t> sizes(std::int64_t length, int ranks, std::int64_t step = 1);

 private:
  std::mt19937_64 engine_;
};

}  // namespace fp8comm::test
