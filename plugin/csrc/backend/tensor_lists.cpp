#include "plugin/csrc/backend/tensor_lists.hpp"

#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

namespace fp8comm::plugin {
namespace {

bool is_one_array(const Tensors& parts) { return parts.size() == 1 && parts[0].is_contiguous(); }

}  // namespace

const at::Tensor& first(const Tensors& tensors) {
  TORCH_CHECK_VALUE(!tensors.empty(), "backend \"fp8\": the list of tensors is empty");
  return tensors.front();
}

Tensors flatten(const TensorLists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

std::vector<std::int64_t> element_counts(const Tensors& tensors) {
  std::vector<std::int64_t> counts;
  counts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) counts.push_back(tensor.numel());
  return counts;
}

at::Tensor as_bytes(const at::Tensor& tensor) {
  return is_byte_float(tensor.scalar_type()) ? tensor.view(at::kByte) : tensor;
}

void check_same_format(const char* operation, std::span<const at::Tensor> outputs,
                       std::span<const at::Tensor> inputs) {
  if (outputs.empty() || inputs.empty()) return;
  const auto check = [&](at::ScalarType to, at::ScalarType from) {
    TORCH_CHECK_TYPE(to == from || !(is_byte_float(to) || is_byte_float(from)), operation,
                     ": the output is ", to, "; it must be ", from, ", as the input is");
  };
  for (const at::Tensor& output : outputs) check(output.scalar_type(), inputs[0].scalar_type());
  for (const at::Tensor& input : inputs) check(outputs[0].scalar_type(), input.scalar_type());
}

at::Tensor joined(const Tensors& parts) {
  Tensors vectors;
  for (const at::Tensor& part : parts) vectors.push_back(as_bytes(part).contiguous().view(-1));
  return vectors.size() == 1 ? vectors[0] : at::cat(vectors);
}

at::Tensor result_buffer_for(const Tensors& parts) {
  if (is_one_array(parts)) return joined(parts);
  return as_bytes(parts[0]).new_empty(c10::sum_integers(element_counts(parts)));
}

void copy_result(const at::Tensor& buffer, const Tensors& parts) {
  if (is_one_array(parts)) return;
  const Tensors pieces = buffer.split_with_sizes(element_counts(parts));
  for (std::size_t i = 0; i < parts.size(); ++i) {
    as_bytes(parts[i]).copy_(pieces[i].view(parts[i].sizes()));
  }
}

}  // namespace fp8comm::plugin
