#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "fp8comm/dtype.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {

struct DTypeRow {
  std::string_view name;
  std::size_t size;  ///< Zero if an element is not a whole number of bytes.
  /// The bits that fill_empty() writes: a quiet NaN, or an integer's maximum. Zero if it has
  /// neither.
  std::uint64_t empty;
};

/// In the order of the enumerators of DType.
inline constexpr auto kDTypes = std::to_array<DTypeRow>({
    {"f32", 4, 0x7FC00000},
    {"bf16", 2, 0x7FC0},
    {"f16", 2, 0x7E00},
    {"e4m3fn", 1, 0x7F},
    {"e5m2", 1, 0x7F},
    {"e4m3fnuz", 1, 0x80},
    {"e5m2fnuz", 1, 0x80},
    {"e8m0fnu", 1, 0xFF},
    {"e2m1fn_x2", 1, 0},
    {"u8", 1, 0xFF},
    {"i8", 1, 0x7F},
    {"i32", 4, 0x7FFFFFFF},
    {"i64", 8, 0x7FFFFFFFFFFFFFFF},
    {"f64", 8, 0x7FF8000000000000},
    {"e2m5", 1, 0},
    {"e2m3", 0, 0},
    {"e2m1", 0, 0},
});

/// Throws InvalidArgument for a value that is no enumerator.
inline const DTypeRow& dtype_row(DType dtype) { return row_for(dtype, kDTypes, "DType"); }

inline void require_whole_bytes(DType dtype) {
  FP8COMM_REQUIRE(dtype_row(dtype).size != 0,
                  "{} is a format for the wire, whose codes share bytes; only quantize and "
                  "dequantize take a tensor of it, with its scales",
                  dtype_row(dtype).name);
}

}  // namespace fp8comm::detail
