#pragma once

#include <cstdint>
#include <span>
#include <variant>

#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"

namespace fp8comm::optim {

/// Of a first moment in FP8. Its scales are powers of two, so that it decodes to bf16 exactly, and
/// quantizing that again gives the same values.
inline constexpr Recipe kMomentRecipe{Scaling::block, DType::e4m3fn, true};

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
  ConstTensor gradient;  ///< Any of the three, with the parameter's shape.
  /// Flat and with kMomentRecipe, or else of any of the three.
  std::variant<ScaledTensor, Tensor> first_moment;
  float* second_moment = nullptr;
  float* max_second_moment = nullptr;  ///< Given for AMSGrad.
  std::int64_t step = 1;               ///< The number of this one, from 1.
};

/// Not collective. Updates the parameters and their state in one launch on `stream`. It works in
/// f32, and host and GPU give the same bits. A gradient that is not finite turns its whole block of
/// an FP8 moment into NaN. InvalidArgument comes before anything is written, as does Unsupported
/// for a stream that is capturing a CUDA graph.
///
/// A narrow first moment is rounded stochastically, by a hash of `step` and the element's index.
void adamw_step(std::span<const AdamWItem> items, const AdamWOptions& options, Stream stream);

}  // namespace fp8comm::optim
