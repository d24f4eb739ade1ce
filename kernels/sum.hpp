#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fp8comm/items.hpp"
#include "kernels/piece.hpp"

namespace fp8comm::detail {

/// One contributor to every sum of a launch.
struct Term {
  const std::byte* message = nullptr;  ///< Null for this rank's own, unquantized.
  std::uint32_t sender = 0;
};

/// Where the terms hold one dense part of a reduction: at the same offsets in every message.
struct Sources {
  const std::byte* own = nullptr;
  std::size_t header = 0;
  std::size_t codes = 0;
  std::size_t scales = 0;
  DType own_dtype = DType::f32;
};

struct Sum : Sources {
  /// The part's extent and recipe. Where it has codes, the sum is quantized into them, with
  /// padding. Elsewhere it goes to `strided`, as it does where the terms have no scales: the codes
  /// are then that same memory. run_combine() uses only that pointer and the extent's volume.
  Piece result;
};

/// What the sums of a launch share.
struct Terms {
  std::span<const Term> list;  ///< In the order in which they are taken.
  ReduceOp op = ReduceOp::sum;
  float divisor = 1;
  bool accumulates = false;  ///< run_sum() adds the quotient to what `strided` holds.
};

/// Whether the kernel that sums can quantize too: groups must be runs of one length.
inline bool can_requantize(Scaling scaling, const Index& extent) {
  return (scaling == Scaling::block || scaling == Scaling::mx) &&
         (row_count(extent) == 1 || extent[kColumnAxis] % group_extent(scaling)[kColumnAxis] == 0);
}

FP8COMM_BOTH Element element_of(DType wide) {
  return wide == DType::f32 ? Element::f32 : wide == DType::bf16 ? Element::bf16 : Element::f16;
}

/// Whether a term framed another call than `frame`. If `report`, says so in its fault.
FP8COMM_BOTH bool is_foreign(const Sources& sum, const Term& term, const Frame& frame,
                             bool report) {
  return term.message != nullptr &&
         is_foreign(*reinterpret_cast<const Header*>(term.message + sum.header), term.sender, frame,
                    report);
}

}  // namespace fp8comm::detail
