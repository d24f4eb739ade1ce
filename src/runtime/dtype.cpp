#include "fp8comm/dtype.hpp"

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

}  // namespace

std::size_t size_of(DType dtype) { return detail::row_for(dtype, kDTypes, "DType").size; }

std::string_view name(DType dtype) { return detail::row_for(dtype, kDTypes, "DType").name; }

}  // namespace fp8comm
