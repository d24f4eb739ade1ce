#pragma once

#include <cfenv>
#include <span>

#include "kernels/sum.hpp"

namespace fp8comm::detail::host {

/// A caller may have changed the rounding mode, or asked for subnormals to be flushed.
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

// On the calling thread.

void run(Kernel kernel, std::span<const Piece> pieces, const Frame& frame);
void run_sum(std::span<const Sum> sums, const Terms& terms, const Frame& frame);
void run_combine(std::span<const Sum> sums, const Terms& terms);

}  // namespace fp8comm::detail::host
