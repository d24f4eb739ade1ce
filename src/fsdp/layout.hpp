#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "fp8comm/fsdp.hpp"
#include "src/plan/call_spec.hpp"
#include "src/runtime/arguments.hpp"

// How a parameter is divided, and in which format it travels.

namespace fp8comm::detail {

using fsdp::Parameter;

/// Whether a tensor travels quantized.
struct Route {
  bool quantized = false;
  std::string fallback;  ///< Why not, if it was asked for and has elements.
};

Route weight_route(const Parameter& parameter, const std::optional<Recipe>& recipe);
Route gradient_route(const Parameter& parameter, DType dtype, const std::optional<Recipe>& recipe);

/// Of a tensor that takes `route`, and has `dtype` unless it is quantized.
Encoding encoding_of(const Route& route, DType dtype, const std::optional<Recipe>& recipe);

/// Throws InvalidArgument for a parameter that cannot be divided.
TensorSpec shard_parameter(const Shape& shape, int dim, int ranks);
Shape shard_shape(const Parameter& parameter, int rank, int ranks);
/// Of the whole, if every rank's shard were as long as the first.
Shape padded_shape(const Parameter& parameter, int ranks);

/// Runs `check`, and adds the unit and the parameter, if there is one, to a refusal.
template <class Check>
auto in_unit(std::string_view unit, const Parameter* parameter, Check check) {
  const auto prefix = [&] {
    return "unit '" + std::string(unit) +
           (parameter != nullptr ? "', parameter '" + parameter->name : "") + "': ";
  };
  return with_error_prefix(prefix, check);
}

}  // namespace fp8comm::detail
