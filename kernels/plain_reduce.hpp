#pragma once

#include <cmath>
#include <type_traits>

#include "kernels/sum.hpp"

// The arithmetic of reductions of tensors that are not quantized, for host and device alike. For
// each dtype there is a type whose load() turns an element into the value to compute with, and
// whose store() does the reverse.

#ifdef __CUDA_ARCH__
#define FP8COMM_NO_UNROLL _Pragma("unroll 1")
#else
#define FP8COMM_NO_UNROLL
#endif

namespace fp8comm::detail {

struct PlainFp8 {
  using Storage = std::uint8_t;

  FloatFormat format;
  bool fnuz;  ///< The format has no Inf, and its NaN takes the code of -0.

  [[nodiscard]] FP8COMM_HOST_DEVICE float load(Storage code) const {
    return fnuz && code == 0x80 ? float_of(kNanBits) : widen(code, format);
  }

  [[nodiscard]] FP8COMM_HOST_DEVICE Storage store(float value) const {
    const Storage code = to_code(value, format);
    if (magnitude_of(value) == kInfBits && format.has_inf) return code + 1;
    if (!fnuz) return code;
    return magnitude_of(value) > kInfBits ? 0x80 : code == 0x80 ? 0 : code;
  }
};

struct F64 {
  using Storage = double;

  static FP8COMM_HOST_DEVICE double load(double value) { return value; }
  static FP8COMM_HOST_DEVICE double store(double value) {
    const std::uint64_t nan = ~std::uint64_t{0} >> 1;
    if (std::isnan(value)) memcpy(&value, &nan, sizeof value);
    return value;
  }
};

template <class Integer>
struct PlainInteger {
  using Storage = Integer;

  static FP8COMM_HOST_DEVICE std::int64_t load(Integer value) { return value; }
  static FP8COMM_HOST_DEVICE Integer store(std::int64_t value) {
    return static_cast<Integer>(value);
  }
};

FP8COMM_ANY_CALLEE
template <class Visit>
FP8COMM_HOST_DEVICE void visit_plain(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::f32:
    case DType::bf16:
    case DType::f16:
      return visit_wide(element_of(dtype), visit);
    case DType::f64:
      return visit(F64{});
    case DType::u8:
      return visit(PlainInteger<std::uint8_t>{});
    case DType::i8:
      return visit(PlainInteger<std::int8_t>{});
    case DType::i32:
      return visit(PlainInteger<std::int32_t>{});
    case DType::i64:
      return visit(PlainInteger<std::int64_t>{});
    case DType::e4m3fn:
    case DType::e5m2:
    case DType::e4m3fnuz:
    case DType::e5m2fnuz:
    case DType::e8m0fnu:  // The collectives refuse to reduce these three.
    case DType::e2m1fn_x2:
    case DType::e2m5:
    case DType::e2m3:
    case DType::e2m1:
      break;
  }
  const bool fnuz = dtype == DType::e4m3fnuz || dtype == DType::e5m2fnuz;
  const Format format = dtype == DType::e5m2 ? Format::e5m2 : Format::e4m3;
  visit(PlainFp8{fnuz ? fnuz_format(dtype) : format_row(format), fnuz});
}

/// Applies `op` to each total and its value. A NaN wins every comparison, and integers wrap.
template <class Value>
FP8COMM_HOST_DEVICE void fold_values(ReduceOp op, Value* totals, const Value* values, int count) {
  using Wrapping = std::conditional_t<std::is_integral_v<Value>, std::uint64_t, Value>;
  const auto each = [&](auto fold) {
    for (int i = 0; i < count; ++i) totals[i] = static_cast<Value>(fold(totals[i], values[i]));
  };
  // NOLINTNEXTLINE(misc-redundant-expression): std::isnan takes no integers on a device.
  const auto is_nan = [](Value value) { return value != value; };
  if (op == ReduceOp::min)
    return each([&](Value a, Value b) { return b < a || is_nan(b) ? b : a; });
  if (op == ReduceOp::max)
    return each([&](Value a, Value b) { return b > a || is_nan(b) ? b : a; });
  if (op == ReduceOp::prod) return each([](Wrapping a, Wrapping b) { return a * b; });
  if constexpr (std::is_integral_v<Value>) {
    if (op == ReduceOp::bit_and) return each([](Value a, Value b) { return a & b; });
    if (op == ReduceOp::bit_or) return each([](Value a, Value b) { return a | b; });
    if (op == ReduceOp::bit_xor) return each([](Value a, Value b) { return a ^ b; });
  }
  each([](Wrapping a, Wrapping b) { return a + b; });
}

template <class Storage>
FP8COMM_HOST_DEVICE const Storage* plain_values(const TermLayout& sum, const Term& term) {
  return reinterpret_cast<const Storage*>(sum.wide_values_of(term));
}

/// The sum or average of element `at`. If a partial sum overflows, the terms are scaled down before
/// they are added.
template <class Type>
FP8COMM_HOST_DEVICE auto add_with_headroom(const Type& type, const TermLayout& sum,
                                           const Terms& terms, std::int64_t at) {
  using Value = decltype(type.load({}));
  constexpr double kHeadroomFactor = 0x1p17;  // More than there can be ranks.
  Value total = -Value{0};
  double scaled = 0;
  FP8COMM_NO_UNROLL
  for (const Term& term : terms.list) {
    const Value value = type.load(plain_values<typename Type::Storage>(sum, term)[at]);
    total += value;
    scaled += value / kHeadroomFactor;
  }
  return std::isfinite(total) ? total / static_cast<Value>(terms.divisor)
                              : static_cast<Value>(scaled / terms.divisor * kHeadroomFactor);
}

/// Reduces up to `kCount` elements of a part, which start at `first` and lie `stride` apart.
template <int kCount, class Type>
FP8COMM_HOST_DEVICE void reduce_elements(const Type& type, const TermLayout& sum,
                                         const Piece& result, const Terms& terms,
                                         std::int64_t first, int stride) {
  using Storage = typename Type::Storage;
  using Value = decltype(type.load({}));
  const std::int64_t left = volume(result.extent) - first;
  const auto load = [&](const Term& term, Value* values) {
    const auto* from = plain_values<Storage>(sum, term);
    for (int i = 0; i < kCount; ++i) {
      values[i] = type.load(i * stride < left ? from[first + i * stride] : Storage{});
    }
  };
  Value totals[kCount];
  Value values[kCount];
  load(terms.list[0], totals);
  for (const Term& term : terms.list.subspan(1)) {
    load(term, values);
    fold_values(terms.op, totals, values, kCount);
  }
  auto* to = reinterpret_cast<Storage*>(result.strided);
  if constexpr (std::is_floating_point_v<Value>) {
    int not_finite = 0;
    for (const Value total : totals) not_finite += std::isfinite(total) ? 0 : 1;
    if (not_finite > 0 && (terms.op == ReduceOp::sum || terms.op == ReduceOp::avg)) {
      FP8COMM_NO_UNROLL
      for (int at = 0; at < kCount * stride && at < left; at += stride)
        to[first + at] = type.store(add_with_headroom(type, sum, terms, first + at));
      return;
    }
  }
  for (int i = 0; i < kCount; ++i) {
    if (i * stride >= left) continue;
    if constexpr (std::is_floating_point_v<Value>) totals[i] /= static_cast<Value>(terms.divisor);
    to[first + i * stride] = type.store(totals[i]);
  }
}

}  // namespace fp8comm::detail
