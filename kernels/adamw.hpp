#pragma once

#include <cmath>

#include "kernels/piece.hpp"

// The arithmetic of AdamW, for host and device alike. `mean` is the first moment, and `square` the
// second.

namespace fp8comm::detail {

/// The format of a first moment in FP8. Saved optimizer states depend on it.
constexpr Format kMomentFormat = Format::e4m3;

/// What all tensors of a step share.
struct AdamWRule {
  float sign;         ///< It multiplies the gradient, and is -1 to maximize.
  float keep;         ///< The fraction of a parameter that weight decay leaves.
  float mean_rate;    ///< 1 - beta1.
  float square_keep;  ///< beta2.
  float square_rate;  ///< 1 - beta2.
  float eps;
};

/// One flat tensor, which is not empty.
struct AdamWJob {
  std::byte* parameter;
  const std::byte* gradient;
  std::byte* mean;
  float* scales;  ///< Null unless the mean is stored as codes.
  float* square;
  float* max_square;
  std::int64_t count;
  float step_size;
  float root_correction;
  std::uint32_t step;  ///< It selects the random numbers.
  std::uint32_t first_task;
  Element parameter_element;
  Element gradient_element;
  Element mean_element;  ///< It is `byte` where the mean is stored as codes.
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
// mean divided by its mean_divisor(), and its scale is stored negated. Those ratios are about the
// size of the updates, which are alike however far apart the gradients are.

/// A power of two within a factor of two of the root of `square`, from 2^-64 to 2^64.
FP8COMM_HOST_DEVICE float mean_divisor(float square) {
  return float_of(((magnitude_of(square) >> 23) + 127) >> 1 << 23);
}

/// The mean divided by its mean_divisor().
FP8COMM_HOST_DEVICE float relative_mean(float mean, float square) {
  return mean * float_of((254U << 23) - bits_of(mean_divisor(square)));
}

/// Whether a block may be stored as ratios, given the magnitude of its largest one. Beyond this
/// limit a second moment is far too small for its mean, as after it was cleared, and that one ratio
/// would round the others to zero.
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
FP8COMM_HOST_DEVICE float round_mean(float mean, std::int64_t index, const AdamWJob& job) {
  if (job.mean_element == Element::f32 || magnitude_of(mean) >= kInfBits) return mean;
  const int kept = job.mean_element == Element::byte   ? format_row(kMomentFormat).mantissa
                   : job.mean_element == Element::bf16 ? 7
                                                       : 10;
  // From step to step an element's counter jumps, so its high bits are mixed in first.
  const auto counter = static_cast<std::uint32_t>(index + (job.step + (index >> 32)) * 0x9E3779B9U);
  const std::uint32_t random = random_fraction(counter ^ counter >> 16);
  return float_of((bits_of(mean) + (random >> kept)) >> (23 - kept) << (23 - kept));
}

/// Updates one element. If the mean shrank, it returns the old mean, which is now stale, and
/// otherwise NaN.
///
/// Subnormal codes are rounded to nearest, which can undo the decay at every step. As the second
/// moment still goes to zero, an idle weight would then run away. So where the stored mean would
/// equal the stale one, the caller stores the next code towards zero.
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
  x.mean = round_mean(x.mean, index, job);
  return fabsf(x.mean) < fabsf(old_mean) ? old_mean : float_of(kNanBits);
}

}  // namespace fp8comm::detail
