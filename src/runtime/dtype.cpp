#include "fp8comm/dtype.hpp"

#include <algorithm>
#include <array>

#include "src/runtime/require.hpp"

namespace fp8comm {
namespace {

struct DTypeRow {
  std::string_view name;
  std::size_t size;
};

// In the order of the enumerators.
constexpr auto kDTypes = std::to_array<DTypeRow>({
    {"f32", 4},
    {"bf16", 2},
    {"f16", 2},
    {"e4m3fn", 1},
    {"e5m2", 1},
    {"e4m3fnuz", 1},
    {"e5m2fnuz", 1},
    {"e8m0fnu", 1},
    {"e2m1fn_x2", 1},
    {"u8", 1},
    {"i8", 1},
    {"i32", 4},
    {"i64", 8},
    {"f64", 8},
});

const DTypeRow& row(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  FP8COMM_REQUIRE(index < kDTypes.size(), "{} is no DType", index);
  return kDTypes[index];
}

}  // namespace

std::size_t size_of(DType dtype) { return row(dtype).size; }

std::string_view name(DType dtype) { return row(dtype).name; }

DType parse_dtype(std::string_view text) {
  std::array<std::string_view, kDTypes.size()> names;
  std::transform(kDTypes.begin(), kDTypes.end(), names.begin(), [](DTypeRow r) { return r.name; });
  return static_cast<DType>(detail::parse_choice(text, names, "the dtype"));
}

}  // namespace fp8comm
