#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fp8comm/items.hpp"
#include "kernels/piece.hpp"

// What the kernels that reduce are given. A launch computes several sums, one for each part of a
// tensor, and all of them have the same terms, one for each contributing rank or node.

namespace fp8comm::detail {

/// One contributor to every sum of a launch.
struct Term {
  const std::byte* message = nullptr;  ///< Null for this rank's own term, which is not quantized.
  std::uint32_t sender = 0;
  /// The message holds the sum of another node, divided by 2^headroom. Its parts without scales are
  /// then in f32.
  bool forwarded = false;
  std::uint8_t headroom = 0;

  [[nodiscard]] FP8COMM_HOST_DEVICE float headroom_factor() const { return power_of_two(headroom); }
};

/// Where the terms of one sum lie. `header`, `codes` and `scales` are offsets in bytes, and are the
/// same in every message.
struct TermLayout {
  const std::byte* own = nullptr;
  std::size_t header = 0;
  std::size_t codes = 0;
  std::size_t scales = 0;
  DType own_dtype = DType::f32;
  /// How much later the codes and scales lie in a forwarded message.
  std::size_t forwarded_offset = 0;
  // For resolve_overflow(). Both are already divided by the result's headroom factor.
  float largest = F32::kLargest;  ///< The largest finite value of the output's type.
  float overflow_mark = 0;        ///< If not zero, it replaces a result that overflows.

  /// The address to which `codes` and `scales` are added. Null for this rank's own term.
  [[nodiscard]] FP8COMM_HOST_DEVICE const std::byte* base_of(const Term& term) const {
    return term.forwarded ? term.message + forwarded_offset : term.message;
  }

  // The type and the address of a term that is not quantized.

  [[nodiscard]] FP8COMM_HOST_DEVICE Element wide_type_of(const Term& term) const {
    return term.forwarded ? Element::f32 : element_of(own_dtype);
  }
  [[nodiscard]] FP8COMM_HOST_DEVICE const std::byte* wide_values_of(const Term& term) const {
    return term.message != nullptr ? base_of(term) + codes : own;
  }
};

struct Sum : TermLayout {
  /// The part's extent and recipe, and where the sum goes. If `codes` is set, the sum is quantized
  /// into them, with padding, and otherwise it is stored at `strided`. Where the terms have no
  /// scales, `codes` and `strided` are the same memory. run_plain_reduce() uses only `strided` and
  /// the extent's volume.
  Piece result;
};

/// What the sums of a launch share.
struct Terms {
  std::span<const Term> list;  ///< In the order in which they are taken.
  ReduceOp op = ReduceOp::sum;
  float divisor = 1;
  bool accumulates = false;  ///< run_sum() adds the quotient to what `strided` holds.
};

/// Whether the kernel that sums can also quantize the result. Its groups must be runs that follow
/// each other at one distance.
inline bool can_requantize(Scaling scaling, const Index& extent) {
  return has_run_groups(scaling) &&
         (row_count(extent) == 1 || extent[kColumnAxis] % group_extent(scaling)[kColumnAxis] == 0);
}

/// Whether a term's header differs from the frame's. If `report` is set, the fault records that.
FP8COMM_HOST_DEVICE bool header_mismatches(const TermLayout& sum, const Term& term,
                                           const Frame& frame, bool report) {
  return term.message != nullptr &&
         header_mismatches(*reinterpret_cast<const Header*>(term.message + sum.header), term.sender,
                           frame, report);
}

}  // namespace fp8comm::detail
