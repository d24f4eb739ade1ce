#pragma once

#include <cstdint>
#include <span>
#include <variant>

#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"

namespace fp8comm::optim {

/// A first moment in FP8: an e4m3 code an element, and a power of two for each block of 128.
///
/// Where a block's scale is positive, a value is code x scale. A block whose magnitudes lie too far
/// apart for that has a negative scale, and each of its values is stored relative to the root of
/// its own second moment. So read it with decode_moment(), and if you change the second moment
/// yourself, decode before and encode after.
struct Fp8Moment {
  void* codes = nullptr;
  float* scales = nullptr;
};

struct AdamWOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  bool maximize = false;
};

/// One parameter, or this rank's shard of it. All its tensors have one count of elements, and none
/// overlaps another. Before the first step, every byte of the state is zero.
struct AdamWItem {
  Tensor parameter;      ///< f32, bf16 or f16.
  ConstTensor gradient;  ///< f32, bf16 or f16, with the parameter's shape.
  /// In FP8, or else in f32, bf16 or f16.
  std::variant<Fp8Moment, Tensor> first_moment;
  float* second_moment = nullptr;
  float* max_second_moment = nullptr;  ///< Given for AMSGrad.
  std::int64_t step = 1;               ///< This step's number, from 1.
};

/// Not collective. Updates the parameters and their state in one launch on `stream`. It works in
/// f32, and host and GPU give the same bits. A gradient that is not finite turns its whole block of
/// an FP8 moment into NaN. InvalidArgument comes before anything is written, as does Unsupported
/// for a stream that is capturing a CUDA graph.
///
/// A narrow first moment is rounded stochastically, by a hash of `step` and the element's index.
void adamw_step(std::span<const AdamWItem> items, const AdamWOptions& options, Stream stream);

/// Not collective. Writes the values of `moment` to `values` on `stream`, exactly if that is f32 or
/// bf16. All have one count of elements, and none overlaps another. Throws InvalidArgument.
void decode_moment(const Fp8Moment& moment, const float* second_moment, const Tensor& values,
                   Stream stream);

/// The inverse of decode_moment(). Values that it gave with the same second moment are stored
/// exactly, and others are rounded to nearest.
void encode_moment(const ConstTensor& values, const float* second_moment, const Fp8Moment& moment,
                   Stream stream);

}  // namespace fp8comm::optim
