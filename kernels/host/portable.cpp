#include "kernels/host/scalar_loops.hpp"
#include "kernels/host/span_ops.hpp"

namespace fp8comm::detail::host {
namespace {

/// Calls `visit(wide, codes' offset, count, group's number)` for each group.
template <class Wide, class Visit>
void each_group(const Span& span, Visit visit) {
  auto* wide = reinterpret_cast<typename Wide::Storage*>(span.wide);
  for (std::int64_t at = 0, group = 0; at < span.count; at += span.group, ++group) {
    visit(wide + at, at, std::min(span.group, span.count - at), group);
  }
}

template <class Wide>
void measure_span(const Span& span, std::uint32_t* amax) {
  each_group<Wide>(span, [&](auto* wide, std::int64_t, std::int64_t count, std::int64_t group) {
    amax[group] = std::max(amax[group], measure_scalars<Wide>(wide, count));
  });
}

template <class Wide>
void encode_span(const Span& span, const float* scales, bool /*checked*/) {
  each_group<Wide>(span, [&](auto* wide, std::int64_t at, std::int64_t count, std::int64_t group) {
    encode_scalars<Wide>(wide, span.codes + at, count, scales[group], fp8_format(span.e5m2));
  });
}

template <class Wide>
void decode_span(const Span& span, const float* scales) {
  each_group<Wide>(span, [&](auto* wide, std::int64_t at, std::int64_t count, std::int64_t group) {
    decode_scalars<Wide>(span.codes + at, wide, count, scales[group], fp8_format(span.e5m2));
  });
}

}  // namespace

SpanOps portable_ops(Element element) {
  SpanOps ops{};
  visit_wide(element, [&]<class Wide>(Wide) {
    ops = {measure_span<Wide>, encode_span<Wide>, decode_span<Wide>};
  });
  return ops;
}

}  // namespace fp8comm::detail::host
