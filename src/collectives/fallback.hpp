#pragma once

#include <cstddef>
#include <string_view>

#include "fp8comm/tensor.hpp"
#include "kernels/packing.hpp"
#include "src/runtime/arguments.hpp"

// The one rule for whether a tensor that was asked for in FP8 is quantized. FSDP, DDP and compress
// all follow it. It does not look at the count of ranks, so results do not depend on that either.

namespace fp8comm::detail {

/// A whole tensor, as all ranks know it.
struct Payload {
  Shape shape;
  DType from = DType::f32;
  DType to = DType::f32;  ///< What the receivers get.
  /// If not empty, the caller's own reason to keep it exact.
  std::string_view exemption;
  /// A parameter with one dimension is a norm or a bias. Any other such tensor may be a bucket.
  bool is_parameter = true;
  std::size_t min_bytes = 0;
};

/// The reason under which Stats counts a tensor that stays exact, or empty if it is quantized.
inline std::string_view fallback_reason(const Payload& tensor, const Recipe& recipe) {
  if (!tensor.exemption.empty()) return tensor.exemption;
  if (!is_wide(tensor.from) || !is_wide(tensor.to)) return "dtype";
  const std::size_t bytes = numel(tensor.shape) * size_of(tensor.to);
  if (bytes == 0 || bytes < tensor.min_bytes) return "small";
  if (tensor.is_parameter && tensor.shape.size() < 2) return "vector";
  const std::size_t quantized =
      storage_bytes(recipe.dtype, tensor.shape) +
      storage_bytes(scale_dtype(recipe.scaling), scale_shape(tensor.shape, recipe.scaling));
  return quantized < bytes ? "" : "no_gain";
}

}  // namespace fp8comm::detail
