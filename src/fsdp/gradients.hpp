#pragma once

#include <optional>
#include <span>

#include "src/collectives/reducer.hpp"
#include "src/fsdp/layout.hpp"

namespace fp8comm::detail {

/// One parameter's gradient, checked. Both ends are of wide types.
struct Gradient {
  const Parameter* parameter;
  Shape shape;  ///< The parameter's, or with padding along its dim.
  End whole;
  End shard;
};

struct GradientEnding {
  float divisor = 1;
  bool accumulate = false;
  std::span<const Tensor> zeroed;  ///< Sharded gradients to which no rank contributes.
};

/// Collective. Reduce-scatters a unit's gradients in one message, whether quantized or not.
Work scatter_gradients(Communicator::Impl& communicator, std::string_view unit,
                       std::span<const Gradient> gradients, const std::optional<Recipe>& recipe,
                       const GradientEnding& ending, Stream stream);

}  // namespace fp8comm::detail
