#pragma once

#include <variant>

#include "plugin/csrc/ops/views.hpp"

namespace fp8comm::plugin {

/// The input or the output of a collective.
using Operand = std::variant<at::Tensor, Scaled>;

/// Its values or codes, and then any scales.
c10::SmallVector<at::Tensor, 2> tensors_of(const Operand& operand);

/// Copies, on the current stream, those of its tensors that are not contiguous.
Operand contiguous(Operand operand);

/// Undoes contiguous(), on the current stream. Returns whether there was anything to copy.
bool copy_back(const Operand& original, const Operand& dense);

/// The core's view of a contiguous operand, as the variant that an item holds.
template <typename View>
View view_as(const Operand& operand) {
  return std::visit([](const auto& tensors) { return View(view_of(tensors)); }, operand);
}

}  // namespace fp8comm::plugin
