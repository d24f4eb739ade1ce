#include "kernels/host/span_ops.hpp"

#include <cstdlib>
#include <string>

#include "fp8comm/error.hpp"

namespace fp8comm::detail::host {
namespace {

bool choose_avx2() {
  const char* text = std::getenv("FP8COMM_HOST_ISA");
  const std::string choice = text == nullptr ? "auto" : text;
  if (choice != "auto" && choice != "avx2" && choice != "portable") {
    throw InvalidArgument("FP8COMM_HOST_ISA is '" + choice +
                          "'; it takes one of auto, avx2, portable");
  }
  if (choice == "avx2" && !has_avx2()) {
    throw Unsupported("FP8COMM_HOST_ISA is 'avx2', but this processor lacks AVX2 or F16C");
  }
  return choice != "portable" && has_avx2();
}

}  // namespace

SpanOps span_ops_for(Element element) {
  static const bool avx2 = choose_avx2();
  return avx2 ? avx2_ops(element) : portable_ops(element);
}

}  // namespace fp8comm::detail::host
