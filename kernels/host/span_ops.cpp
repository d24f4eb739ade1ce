#include "kernels/host/span_ops.hpp"

#include <cstdlib>
#include <string>

#include "fp8comm/error.hpp"
#include "kernels/host/scalar_loops.hpp"

namespace fp8comm::detail::host {
namespace {

template <class Wide>
void measure_span(const Span& span, std::uint32_t* amax) {
  const auto* wide = reinterpret_cast<const typename Wide::Storage*>(span.wide);
  for (std::int64_t at = 0; at < span.count; at += span.group, ++amax) {
    *amax =
        std::max(*amax, measure_scalars<Wide>(wide + at, std::min(span.group, span.count - at)));
  }
}

template <class Wide>
void encode_span(const Span& span, const float* scales, bool /*checked*/) {
  encode_scalars<Wide>(span, scales, 0, span.count);
}

template <class Wide>
void decode_span(const Span& span, const float* scales) {
  decode_scalars<Wide>(span, scales, 0, span.count);
}

SpanOps portable_ops(Element element) {
  SpanOps ops{};
  visit_wide(element, [&]<class Wide>(Wide) {
    ops = {measure_span<Wide>, scale_scalars, encode_span<Wide>, decode_span<Wide>};
  });
  return ops;
}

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
