#pragma once

#include <cmath>

#include "kernels/piece.hpp"

namespace fp8comm::detail {

/// The format of a first moment in FP8. Saved optimizer states depend on it.
constexpr Format kMomentFormat = Format::e4m3;

/// What all tensors of a step share.
struct AdamWRule {
  float sign;  ///< Of the gradient.
  float keep;  ///< What weight decay leaves.
  float mean_rate;
  float square_keep;
  float square_rate;
  float eps;
};

/// One flat tensor, which is not empty.
struct AdamWJob {
  std::byte* parameter;
  const std::byte* gradient;
  std::byte* mean;
  float* scales;  ///< Where the mean is e4m3 codes.
  float* square;
  float* max_square;
  std::int64_t count;
  float step_size;
  float root_correction;
  std::uint32_t step;  ///< For the draws.
  std::uint32_t first_task;
  Element parameter_element;
  Element gradient_element;
  Element mean_element;  ///< Byte for codes.
};

/// Converts a flat mean, which is not empty, from wide values to codes or back.
struct MomentJob {
  std::byte* wide;
  std::byte* codes;
  float* scales;
  const float* square;
  std::int64_t count;
  Element element;
  bool encodes;
};

// A block of codes holds the means themselves if it can hold them exactly. Otherwise it holds each
// divided by its mean_unit(), and its scale is stored negated. Those ratios are about the size of
// the steps, which are alike however far apart the gradients are.

/// A power of two within a factor of two of the root of `square`, from 2^-64 to 2^64.
FP8COMM_HOST_DEVICE float mean_unit(float square) {
  return float_of(((magnitude_of(square) >> 23) + 127) >> 1 << 23);
}

/// The mean divided by its unit.
FP8COMM_HOST_DEVICE float relative_mean(float mean, float square) {
  return mean * float_of((254U << 23) - bits_of(mean_unit(square)));
}

/// Takes the magnitude of a block's largest ratio. Beyond this limit a second moment is far too
/// small for its mean, as after it was cleared, and that ratio would round the others away.
FP8COMM_HOST_DEVICE bool ratios_fit(std::uint32_t amax) { return amax <= bits_of(1024.0F); }

struct AdamWValues {
  float parameter;
  float mean;
  float square;
  float max_square;
};

/// Rounds stochastically to the mantissa of the mean's type, since rounding to nearest would undo
/// every small change. The error is relative, so a tiny mean is never raised to the smallest code,
/// which its second moment would turn into a huge step.
FP8COMM_HOST_DEVICE float shorten_mean(float mean, std::int64_t index, const AdamWJob& job) {
  if (job.mean_element == Element::f32 || magnitude_of(mean) >= kInfBits) return mean;
  const int kept = job.mean_element == Element::byte   ? format_row(kMomentFormat).mantissa
                   : job.mean_element == Element::bf16 ? 7
                                                       : 10;
  const std::uint32_t draw = random_fraction((std::uint64_t{job.step} << 32) + index);
  return float_of((bits_of(mean) + (draw >> kept)) >> (23 - kept) << (23 - kept));
}

/// Returns the value that the stored mean must not keep, or NaN if it may keep any.
///
/// Subnormal codes are rounded to nearest, which can undo a decay at every step. As the second
/// moment still goes to zero, an idle weight would run away. So such a mean is stored one lower.
FP8COMM_HOST_DEVICE float adamw_update(AdamWValues& x, float gradient, std::int64_t index,
                                       const AdamWRule& rule, const AdamWJob& job) {
  const float old_mean = x.mean;
  gradient *= rule.sign;
  x.mean += rule.mean_rate * (gradient - x.mean);
  x.square = rule.square_keep * x.square + rule.square_rate * gradient * gradient;
  const bool rises =
      job.max_square == nullptr || magnitude_of(x.square) > magnitude_of(x.max_square);
  x.max_square = rises ? x.square : x.max_square;
  const float divisor = sqrtf(x.max_square) * job.root_correction + rule.eps;
  x.parameter = x.parameter * rule.keep - job.step_size * (x.mean / divisor);
  x.mean = shorten_mean(x.mean, index, job);
  return fabsf(x.mean) < fabsf(old_mean) ? old_mean : float_of(kNanBits);
}

}  // namespace fp8comm::detail
