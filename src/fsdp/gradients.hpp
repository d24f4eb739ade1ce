#pragma once

#include <optional>
#include <span>

#include "src/communicator/group.hpp"
#include "src/fsdp/layout.hpp"

namespace fp8comm::detail {

/// One parameter's gradient, checked. Both dtypes are wide.
struct Gradient {
  const Parameter* parameter;
  Shape shape;  ///< The parameter's, or with padding along its dim.
  const void* whole;
  DType whole_dtype;
  void* shard;
  DType shard_dtype;
  std::size_t slice_stride = 0;  ///< See Operand.
};

struct GradientEnding {
  float divisor = 1;
  bool accumulate = false;
  std::span<const Tensor> zeroed;  ///< Sharded gradients to which no rank contributes.
};

/// The cached call behind scatter_gradients(). Names are not part of it, so alike units share one.
PreparedCall& prepare_gradients(Communicator::Impl& communicator,
                                std::span<const Gradient> gradients,
                                const std::optional<Recipe>& recipe, const GradientEnding& ending);

/// Collective. Reduce-scatters a unit's gradients in one message, whether quantized or not.
Work scatter_gradients(Communicator::Impl& communicator, std::string_view unit,
                       std::span<const Gradient> gradients, const std::optional<Recipe>& recipe,
                       const GradientEnding& ending, Stream stream);

}  // namespace fp8comm::detail
