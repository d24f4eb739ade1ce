#pragma once

#include "fp8comm/cast.hpp"
#include "perf/sweep/memory.hpp"

namespace fp8comm::perf {

/// Owns the codes and scales of a tensor.
struct Scaled {
  Scaled() = default;
  Scaled(const Memory& memory, const Shape& shape, const Recipe& recipe)
      : codes(memory.allocate(numel(shape))),
        scales(memory.allocate(numel(scale_shape(shape, recipe.scaling)) *
                               size_of(scale_dtype(recipe.scaling)))),
        view{codes.data(), scales.data(), shape, recipe} {}

  Buffer codes;
  Buffer scales;
  ScaledTensor view;
};

inline Scaled quantize_on_host(const ConstTensor& input, const Recipe& recipe) {
  Scaled result(host_memory(), input.shape, recipe);
  quantize({input, result.view}, Stream::host());
  return result;
}

/// On the host, what `input` becomes by crossing the wire as a tensor of its own.
inline void round_trip(const ConstTensor& input, const Recipe& recipe, void* output, DType dtype) {
  const Scaled scaled = quantize_on_host(input, recipe);
  dequantize({scaled.view, Tensor{output, dtype, input.shape}}, Stream::host());
}

}  // namespace fp8comm::perf
