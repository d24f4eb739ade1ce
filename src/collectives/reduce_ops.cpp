#include "src/collectives/reduce_ops.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "src/runtime/require.hpp"

namespace fp8comm {
namespace {

using enum ReduceOp;

struct Row {
  std::vector<DType> dtypes;
  std::vector<ReduceOp> ops;
  std::vector<ReduceOp> native;
};

const Row& row_of(DType dtype) {
  using enum DType;
  static const std::array<Row, 4> kTable = {{
      {{e4m3fn, e5m2, e4m3fnuz, e5m2fnuz}, {sum, avg, min, max}, {}},
      {{e8m0fnu, e2m1fn_x2, e2m5, e2m3, e2m1}, {}, {}},
      {{f64, f32, bf16, f16}, {sum, avg, min, max, prod}, {sum, avg, prod}},
      {{u8, i8, i32, i64}, {sum, min, max, prod, bit_and, bit_or, bit_xor}, {sum, min, max, prod}},
  }};
  name(dtype);
  return *std::ranges::find_if(
      kTable, [&](const Row& row) { return std::ranges::count(row.dtypes, dtype) > 0; });
}

}  // namespace

void detail::require_reducible(DType dtype, ReduceOp op) {
  const std::vector<ReduceOp>& ops = row_of(dtype).ops;
  if (std::ranges::count(ops, op) > 0) return;
  std::string taken;
  for (const ReduceOp each : ops)
    taken += fmt::format("{}{}", taken.empty() ? "" : ", ", name(each));
  throw InvalidArgument(fmt::format("{} of {} has no meaning; that dtype {}", name(op), name(dtype),
                                    ops.empty() ? "can only be moved" : "takes " + taken));
}

bool detail::may_reduce_natively(DType dtype, ReduceOp op) {
  return std::ranges::count(row_of(dtype).native, op) > 0;
}

}  // namespace fp8comm
