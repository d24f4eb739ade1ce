#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

// The inputs or the outputs of a c10d call: a tensor, or a list with one part for each rank.

namespace fp8comm::plugin {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

/// Refuses an empty list.
const at::Tensor& first(const Tensors& tensors);
Tensors flatten(const TensorLists& lists);
std::vector<std::int64_t> element_counts(const Tensors& tensors);

/// FP8 or packed FP4, which neither Gloo nor NCCL before sm90 takes.
inline bool is_byte_float(at::ScalarType dtype) {
  return c10::isFloat8Type(dtype) || dtype == at::kFloat4_e2m1fn_x2;
}

/// Views one-byte floats as bytes, and leaves the others.
at::Tensor as_bytes(const at::Tensor& tensor);

template <typename Item>
std::vector<Item> as_bytes(std::vector<Item> list) {
  for (Item& item : list) item = as_bytes(item);
  return list;
}

/// Refuses two different dtypes, as Gloo and NCCL would if as_bytes() did not hide them.
void check_same_format(const char* operation, std::span<const at::Tensor> outputs,
                       std::span<const at::Tensor> inputs);

// These three work on the current stream, and on as_bytes() of the parts.

/// The elements of the parts in order, as a contiguous vector. A view where it can be.
at::Tensor joined(const Tensors& parts);
/// A vector with room for all the parts, into which nothing is copied. A view where it can be.
at::Tensor result_buffer_for(const Tensors& parts);
/// Copies what result_buffer_for() gave into the parts, unless it is their own memory.
void copy_result(const at::Tensor& buffer, const Tensors& parts);

}  // namespace fp8comm::plugin
