#include "src/runtime/names.hpp"

#include <array>

#include "kernels/formats.hpp"
#include "kernels/scalings.hpp"
#include "src/runtime/dtypes.hpp"

namespace fp8comm {
namespace {

// In the order of the enumerators.
constexpr std::array<std::string_view, 8> kOps = {"sum",  "avg",     "min",    "max",
                                                  "prod", "bit_and", "bit_or", "bit_xor"};

}  // namespace

std::string_view name(DType dtype) { return detail::dtype_row(dtype).name; }

std::string_view name(Scaling scaling) {
  return detail::row_for(scaling, detail::kScalings, "Scaling").name;
}

std::string_view name(ReduceOp op) { return detail::row_for(op, kOps, "ReduceOp"); }

Scaling detail::parse_scaling(std::string_view text) {
  std::array<std::string_view, kScalings.size()> names;
  std::ranges::transform(kScalings, names.begin(), &ScalingRow::name);
  return static_cast<Scaling>(parse_choice(text, names, "the scaling"));
}

DType detail::parse_format(std::string_view text) {
  std::array<std::string_view, kFormats.size()> names;
  std::ranges::transform(kFormats, names.begin(), [](const auto& row) { return name(row.dtype); });
  return kFormats.at(parse_choice(text, names, "the format")).dtype;
}

ReduceOp detail::parse_reduce_op(std::string_view text) {
  return static_cast<ReduceOp>(parse_choice(text, kOps, "op"));
}

}  // namespace fp8comm
