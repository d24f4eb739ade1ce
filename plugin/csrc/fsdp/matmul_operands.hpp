#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>
#include <vector>

// The casts that feed a tile-wise FP8 matmul, on the current stream. kernels/operands.hpp has the
// layouts. All but the last dimension of an `x` count its rows.

namespace fp8comm::plugin {

using CodesAndScales = std::pair<at::Tensor, at::Tensor>;

/// The operand of a matrix and that of its transpose, each if it was asked for.
using BothOperands = std::pair<std::optional<CodesAndScales>, std::optional<CodesAndScales>>;

BothOperands cast_operands(const at::Tensor& x, bool upright, bool transposed);

/// Their codes and scales in one list, which is how operators take them.
std::vector<at::Tensor> parts_of(const BothOperands& operands);

CodesAndScales transpose_operand(const at::Tensor& codes, const at::Tensor& scales);

/// The cast of an input that further layers may read.
class SharedCast {
 public:
  SharedCast(const at::Tensor& x, bool both_ways);

  /// Reads `x` again, and casts in place any tile that has changed.
  void refresh(const at::Tensor& x) const;

  [[nodiscard]] std::vector<at::Tensor> parts() const { return parts_of(operands_); }

 private:
  BothOperands operands_;
  at::Tensor fingerprints_;
};

}  // namespace fp8comm::plugin
