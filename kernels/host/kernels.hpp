#pragma once

#include <cfenv>
#include <span>

#include "kernels/adamw.hpp"
#include "kernels/copy.hpp"
#include "kernels/sum.hpp"

namespace fp8comm::detail::host {

/// Restores the default floating-point environment for a scope. The caller may have changed the
/// rounding mode, or asked for subnormals to be flushed.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

// The host's side of each function in src/runtime/launch.hpp. They run on the calling thread.

void run(Kernel kernel, std::span<const Piece> pieces, const Frame& frame);
void run_sum(std::span<const Sum> sums, const Terms& terms, const Frame& frame);
void run_plain_reduce(std::span<const Sum> sums, const Terms& terms);
void run_copies(const CopyList& list);
void run_adamw(std::span<const AdamWJob> jobs, const AdamWRule& rule);
void convert_moment(const MomentJob& job);

}  // namespace fp8comm::detail::host
