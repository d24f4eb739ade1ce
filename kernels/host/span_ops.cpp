#include "kernels/host/span_ops.hpp"

#include <array>
#include <cstdlib>

#include "src/runtime/require.hpp"

namespace fp8comm::detail::host {
namespace {

bool choose_avx2() {
  constexpr const char* kVariable = "FP8COMM_HOST_ISA";
  constexpr std::array<std::string_view, 3> kChoices = {"auto", "avx2", "portable"};
  const char* text = std::getenv(kVariable);
  const std::string_view choice =
      kChoices[text == nullptr ? 0 : parse_choice(text, kChoices, kVariable)];
  if (choice == "avx2" && !has_avx2()) {
    throw Unsupported("FP8COMM_HOST_ISA is 'avx2', but this processor lacks AVX2 or F16C");
  }
  return choice != "portable" && has_avx2();
}

}  // namespace

SpanOps chosen_ops(Element element) {
  static const bool avx2 = choose_avx2();
  return avx2 ? avx2_ops(element) : portable_ops(element);
}

}  // namespace fp8comm::detail::host
