#pragma once

#include <span>

#include "fp8comm/allocator.hpp"
#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"

// Local casts between f32, bf16 or f16 and FP8. Host and GPU give the same bits. Each call takes a
// list, whose items may differ in shape, dtype and recipe, and serves it in one launch on `stream`.
// Outputs must not overlap each other or an input. InvalidArgument comes before anything is
// written.

namespace fp8comm {

struct AmaxItem {
  ConstTensor input;
  Scaling scaling = Scaling::block;
  /// Receives each group's largest magnitude, in scale_shape(); NaN if the group holds one.
  float* output = nullptr;
};

struct QuantizeItem {
  ConstTensor input;
  ScaledTensor output;
  /// Optional magnitudes, in scale_shape(), to use in place of the input's own. Finite values
  /// beyond them saturate, and a NaN or an Inf gets the NaN code. In a format that has none,
  /// its group gets a NaN scale.
  const float* amax = nullptr;
};

struct DequantizeItem {
  ConstScaledTensor input;
  Tensor output;
};

void amax(std::span<const AmaxItem> items, Stream stream);

/// `tensor` scaling and rows longer than 131,072 cost one more launch, and four bytes a group from
/// `allocator` (the library's own if null), unless the item brings its amax. In a format without
/// NaN, an item that brings one costs the same.
void quantize(std::span<const QuantizeItem> items, Stream stream, Allocator* allocator = nullptr);

void dequantize(std::span<const DequantizeItem> items, Stream stream);

inline void amax(const AmaxItem& item, Stream stream) { amax(std::span(&item, 1), stream); }

inline void quantize(const QuantizeItem& item, Stream stream, Allocator* allocator = nullptr) {
  quantize(std::span(&item, 1), stream, allocator);
}

inline void dequantize(const DequantizeItem& item, Stream stream) {
  dequantize(std::span(&item, 1), stream);
}

}  // namespace fp8comm
