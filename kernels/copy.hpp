#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/host_device.hpp"

// Copies between strided tensors with any number of dimensions. Unlike a Piece, a Copy is strided
// on both sides, and small enough that a launch can take thousands. It is a run of contiguous
// bytes, and loops around that. A granule is the most that one load or store of it can move.

namespace fp8comm::detail {

/// A loop around a copy's run. Its strides are in bytes.
struct CopyAxis {
  std::int64_t length;
  std::int64_t from;
  std::int64_t to;
};

enum class CopyMethod : std::uint8_t {
  runs,  ///< For long runs, or a single one. It ignores the granule.
  /// For runs of one granule, where the target is dense on axis 0 and the source on axis 1.
  transposed,
  granules,  ///< For all the rest.
};

struct Copy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::int64_t run = 0;  ///< Bytes that are contiguous on both sides.
  /// An index into the list's axes, which go from the innermost outwards.
  std::uint32_t first_axis = 0;
  std::uint32_t axis_count = 0;
  std::uint32_t first_task = 0;  ///< Set by the CUDA launcher.
  CopyMethod method = CopyMethod::runs;
  std::uint8_t granule = 1;  ///< A power of two, up to 16, that divides addresses and steps.
};

struct alignas(16) WidestGranule {
  std::uint64_t low;
  std::uint64_t high;
};

/// Calls `visit` with a type of `granule` bytes.
FP8COMM_ANY_CALLEE
template <class Visit>
FP8COMM_HOST_DEVICE void visit_granule(int granule, Visit visit) {
  switch (granule) {
    case 1:
      return visit(std::uint8_t{});
    case 2:
      return visit(std::uint16_t{});
    case 4:
      return visit(std::uint32_t{});
    case 8:
      return visit(std::uint64_t{});
    default:
      return visit(WidestGranule{});
  }
}

struct CopyList {
  /// A source or a target. Strides count elements, and are empty for a dense tensor.
  struct Side {
    const void* data;
    std::span<const std::int64_t> strides;
  };

  /// Adds the copy of a tensor that is not empty, and whose elements have `width` bytes. The
  /// target's strides must be in falling order.
  void add(const Side& from, const Side& to, std::span<const std::int64_t> shape,
           std::int64_t width);

  std::vector<Copy> copies;
  std::vector<CopyAxis> axes;
};

}  // namespace fp8comm::detail
