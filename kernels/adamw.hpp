#pragma once

#include <cmath>
#include <span>

#include "fp8comm/stream.hpp"
#include "kernels/piece.hpp"

namespace fp8comm::detail {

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
  std::uint32_t first_task;
  Element parameter_element;
  Element gradient_element;
  Element mean_element;  ///< Byte for codes.
};

struct AdamWValues {
  float parameter;
  float mean;
  float square;
  float max_square;
};

/// The value that the stored mean must not keep, or NaN if it may.
///
/// Rounding to nearest can undo a small decay at every step. The second moment would still go to
/// zero, and an idle weight would then move without bound. So such a mean is stored one lower.
FP8COMM_BOTH float outdated_mean(float mean, float gradient) {
  return 2 * fabsf(gradient) < fabsf(mean) ? mean : float_of(kNanBits);
}

FP8COMM_BOTH void adamw_update(AdamWValues& x, float gradient, const AdamWRule& rule,
                               const AdamWJob& job) {
  gradient *= rule.sign;
  x.mean += rule.mean_rate * (gradient - x.mean);
  x.square = rule.square_keep * x.square + rule.square_rate * gradient * gradient;
  const bool rises =
      job.max_square == nullptr || magnitude_of(x.square) > magnitude_of(x.max_square);
  x.max_square = rises ? x.square : x.max_square;
  const float divisor = sqrtf(x.max_square) * job.root_correction + rule.eps;
  x.parameter = x.parameter * rule.keep - job.step_size * (x.mean / divisor);
}

// One launch. The stream's device must be current.

namespace host {
void run_adamw(std::span<const AdamWJob> jobs, const AdamWRule& rule);
}
namespace cuda {
void run_adamw(std::span<AdamWJob> jobs, const AdamWRule& rule, Stream stream);
}

}  // namespace fp8comm::detail
