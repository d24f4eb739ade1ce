#include "plugin/csrc/ops/operand.hpp"

#include <ATen/core/LegacyTypeDispatch.h>

namespace fp8comm::plugin {
namespace {

// PyTorch can neither copy nor fill every one-byte dtype.
at::Tensor copyable(const at::Tensor& tensor) {
  return tensor.itemsize() == 1 ? tensor.view(at::kByte) : tensor;
}

void make_contiguous(at::Tensor& tensor) {
  if (tensor.is_contiguous()) return;
  require_storage(tensor);
  tensor = copyable(tensor).contiguous().view(tensor.scalar_type());
}

}  // namespace

c10::SmallVector<at::Tensor, 2> tensors_of(const Operand& operand) {
  if (const auto* scaled = std::get_if<Scaled>(&operand)) {
    return {std::get<0>(*scaled), std::get<1>(*scaled)};
  }
  return {std::get<at::Tensor>(operand)};
}

Operand contiguous(Operand operand) {
  if (auto* scaled = std::get_if<Scaled>(&operand)) {
    make_contiguous(std::get<0>(*scaled));
    make_contiguous(std::get<1>(*scaled));
  } else {
    make_contiguous(std::get<at::Tensor>(operand));
  }
  return operand;
}

bool copy_back(const Operand& original, const Operand& dense) {
  // Autograd has no say in the kernels' writes, so it has none in these.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto to = tensors_of(original);
  const auto from = tensors_of(dense);
  bool copied = false;
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (to[i].is_same(from[i])) continue;
    copyable(to[i]).copy_(copyable(from[i]));
    copied = true;
  }
  return copied;
}

}  // namespace fp8comm::plugin
