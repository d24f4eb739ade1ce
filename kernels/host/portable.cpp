#include "kernels/host/scalar_loops.hpp"
#include "kernels/host/span_ops.hpp"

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

}  // namespace

SpanOps portable_ops(Element element) {
  SpanOps ops{};
  visit_wide(element, [&]<class Wide>(Wide) {
    ops = {measure_span<Wide>, scale_scalars, encode_span<Wide>, decode_span<Wide>};
  });
  return ops;
}

}  // namespace fp8comm::detail::host
