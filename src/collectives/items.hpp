#pragma once

#include <optional>
#include <string_view>
#include <variant>

#include "src/communicator/group.hpp"
#include "src/plan/planners.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

// What the collectives share in reading their items. The checks throw InvalidArgument.
//
// A collective has three steps. It describes its items as a CallSpec, which checks their shapes and
// is skipped for a call that is cached. It checks their pointers. Then the group executes its plan.

namespace fp8comm::detail {

using Input = std::variant<ConstTensor, ConstScaledTensor>;
using Output = std::variant<Tensor, ScaledTensor>;

template <class Variant>
const Shape& shape_of(const Variant& tensor) {
  return std::visit([](const auto& held) -> const Shape& { return held.shape; }, tensor);
}

template <class Variant>
TensorPointers pointers_of(const Variant& tensor) {
  if (const auto* plain = std::get_if<0>(&tensor)) return {plain->data};
  return {std::get<1>(tensor).data, std::get<1>(tensor).scale};
}

/// Gives `spec` the operands of the item numbered `item`, and the encoding that the table at
/// GatherItem chooses for them. Errors call them `from` and `to`.
void set_operands(TensorSpec& spec, std::size_t item, const Input& input, const Output& output,
                  const std::optional<Recipe>& recipe, std::string_view from, std::string_view to);

/// Whether `shard` is this rank's own part of `whole`.
bool is_in_place(const void* shard, const void* whole, const TensorSpec& spec, int rank);

}  // namespace fp8comm::detail
