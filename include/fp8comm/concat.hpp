#pragma once

#include <cstdint>
#include <span>

#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"

// Local concatenation and its inverse, for any dtype. Inputs may be strided, and outputs are dense.
// A negative `dim` counts from the end. Each call is one launch on `stream`, however long its list.
// Outputs must not overlap each other, or lie between the first and last bytes of an input.
// InvalidArgument comes before anything is written.

namespace fp8comm {

/// A view that borrows even its shape, so that a long list of them allocates nothing. The shape and
/// strides need last only until the call returns.
struct StridedTensor {
  const void* data = nullptr;
  DType dtype = DType::f32;
  std::span<const std::int64_t> shape;
  /// In elements, and not negative. None at all means dense and row-major.
  std::span<const std::int64_t> strides;
};

/// The same for a ConstScaledTensor.
struct StridedScaledTensor {
  const void* data = nullptr;
  const void* scale = nullptr;
  std::span<const std::int64_t> shape;
  Recipe recipe;
  std::span<const std::int64_t> strides;
  std::span<const std::int64_t> scale_strides;
};

/// The shape of concat()'s output. Throws InvalidArgument where the shapes do not fit together.
Shape concat_shape(std::span<const StridedTensor> inputs, int dim);
Shape concat_shape(std::span<const StridedScaledTensor> inputs, int dim);

void concat(std::span<const StridedTensor> inputs, int dim, const Tensor& output, Stream stream);

/// The outputs' shapes say where to cut.
void split(const StridedTensor& input, int dim, std::span<const Tensor> outputs, Stream stream);

// These copy codes and scales, so every value stays as it was. All recipes must agree in scaling,
// dtype and pow2, and no cut may fall inside a group of 32 or 128. Where one group spans all of
// `dim` (`tensor`, and `row` on the last dimension), split() gives each output a copy of the
// scales, and concat() needs the inputs that are not empty to point to the same ones.

void concat(std::span<const StridedScaledTensor> inputs, int dim, const ScaledTensor& output,
            Stream stream);

void split(const StridedScaledTensor& input, int dim, std::span<const ScaledTensor> outputs,
           Stream stream);

}  // namespace fp8comm
