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
  /// It is the sum of another node. Parts without scales are then in f32, with this headroom.
  bool forwarded = false;
  std::uint8_t headroom = 0;

  [[nodiscard]] FP8COMM_HOST_DEVICE float headroom_factor() const { return power_of_two(headroom); }
};

/// Where the terms hold one dense part of a reduction: at the same offsets in every message.
struct TermLayout {
  const std::byte* own = nullptr;
  std::size_t header = 0;
  std::size_t codes = 0;
  std::size_t scales = 0;
  DType own_dtype = DType::f32;
  /// How much later the codes and scales lie in a forwarded message.
  std::size_t forwarded_offset = 0;
  // Both count multiples of the result's unit. See resolve_overflow().
  float largest = F32::kLargest;  ///< Of the output's type.
  float overflow_mark = 0;        ///< If not zero, it stands for a result that overflows.

  /// What `codes` and `scales` count from. Null for this rank's own term.
  [[nodiscard]] FP8COMM_HOST_DEVICE const std::byte* base_of(const Term& term) const {
    return term.forwarded ? term.message + forwarded_offset : term.message;
  }

  // Of a term that is not quantized.

  [[nodiscard]] FP8COMM_HOST_DEVICE Element wide_type_of(const Term& term) const {
    return term.forwarded ? Element::f32 : element_of(own_dtype);
  }
  [[nodiscard]] FP8COMM_HOST_DEVICE const std::byte* wide_values_of(const Term& term) const {
    return term.message != nullptr ? base_of(term) + codes : own;
  }
};

struct Sum : TermLayout {
  /// The part's extent and recipe. Where it has codes, the sum is quantized into them, with
  /// padding. Elsewhere it goes to `strided`, as it does where the terms have no scales: the codes
  /// are then that same memory. run_plain_reduce() uses only that pointer and the extent's volume.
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
  return has_run_groups(scaling) &&
         (row_count(extent) == 1 || extent[kColumnAxis] % group_extent(scaling)[kColumnAxis] == 0);
}

/// Whether a term framed another call than `frame`. If `report`, says so in its fault.
FP8COMM_HOST_DEVICE bool header_mismatches(const TermLayout& sum, const Term& term,
                                           const Frame& frame, bool report) {
  return term.message != nullptr &&
         header_mismatches(*reinterpret_cast<const Header*>(term.message + sum.header), term.sender,
                           frame, report);
}

}  // namespace fp8comm::detail
