#include "fp8comm/recipe.hpp"

#include <array>

#include "src/runtime/require.hpp"

namespace fp8comm {
namespace {

// In the order of the enumerators.
constexpr std::array<std::string_view, 5> kScalings = {"tensor", "row", "block", "tile", "mx"};

}  // namespace

std::string_view name(Scaling scaling) {
  const auto index = static_cast<std::size_t>(scaling);
  FP8COMM_REQUIRE(index < kScalings.size(), "{} is no Scaling", index);
  return kScalings[index];
}

Scaling parse_scaling(std::string_view text) {
  return static_cast<Scaling>(detail::parse_choice(text, kScalings, "the scaling"));
}

DType scale_dtype(Scaling scaling) { return scaling == Scaling::mx ? DType::e8m0fnu : DType::f32; }

}  // namespace fp8comm
