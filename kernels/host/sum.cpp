#include "kernels/host/kernels.hpp"
#include "kernels/host/strip.hpp"
#include "kernels/overflow.hpp"
#include "kernels/plain_reduce.hpp"

namespace fp8comm::detail::host {
namespace {

using Floats = std::array<float, kStripColumns>;

/// The sum of one strip.
class Total {
 public:
  Total(const Sum& sum, const Strip& strip)
      : sum_(sum),
        strip_(strip),
        first_(strip.first_row * sum.result.extent[kColumnAxis] + strip.corner[kColumnAxis]),
        count_(strip.columns) {}

  void compute(const Terms& terms, bool mismatch) {
    std::fill_n(total_.begin(), count_, mismatch ? float_of(kNanBits) : -0.0F);
    for (const Term& term : terms.list) {
      if (term.message != nullptr && sum_.result.has_scales()) {
        decode(sum_.base_of(term), term.headroom_factor());
        add_term(1);
      } else {
        load(sum_.wide_type_of(term), sum_.wide_values_of(term));
        add_term(term.headroom_factor());
      }
    }
    const float divisor = terms.divisor * sum_.result.headroom_factor();
    for (std::int64_t i = 0; divisor != 1 && i < count_; ++i) total_[i] /= divisor;
    if (terms.accumulates) {
      load(sum_.result.element, sum_.result.strided);
      add_term(1);
    }
    if (!mismatch) resolve_overflows(terms);
  }

  void store() const {
    store_wide(sum_.result.element, sum_.result.strided, first_, count_, total_.data());
  }

  void requantize() {
    encode_groups(ops_, over(total_, sum_.result.codes), sum_.result, strip_.first_group);
  }

 private:
  [[nodiscard]] Span over(Floats& values, const std::byte* codes) const {
    Span span = strip_.span(0);
    span.wide = reinterpret_cast<std::byte*>(values.data());
    span.codes =
        reinterpret_cast<std::uint8_t*>(const_cast<std::byte*>(codes)) + strip_.wire_offset(0);
    return span;
  }

  void decode(const std::byte* message, float factor) {
    std::array<float, kStripGroups> scales;
    for (std::int64_t group = 0; group < strip_.groups; ++group) {
      scales[group] =
          read_scale(message + sum_.scales, sum_.result.scaling, strip_.first_group + group) *
          factor;
    }
    Span span = over(term_, message + sum_.codes);
    span.tolerance = 0;  // A term beyond f32 must show in the total.
    ops_.decode(span, scales.data());
  }

  void add_term(double factor) {
    if (factor == 1) {
      for (std::int64_t i = 0; i < count_; ++i) total_[i] += term_[i];
      return;
    }
    // This has the bits of the GPU's fused multiply-add, since `factor` is a power of two.
    for (std::int64_t i = 0; i < count_; ++i)
      total_[i] = static_cast<float>(total_[i] + term_[i] * factor);
  }

  void resolve_overflows(const Terms& terms) {
    int outliers = 0;
    for (std::int64_t i = 0; i < count_; ++i) outliers += is_out_of_range(sum_, total_[i]) ? 1 : 0;
    for (std::int64_t i = 0; outliers > 0 && i < count_; ++i) {
      if (is_out_of_range(sum_, total_[i]))
        total_[i] = resolve_overflow(sum_, sum_.result, terms, first_ + i, total_[i]);
    }
  }

  void load(Element element, const std::byte* values) {
    load_wide(element, values, first_, count_, term_.data());
  }

  const Sum& sum_;
  const Strip& strip_;
  std::int64_t first_;
  std::int64_t count_;
  SpanOps ops_ = span_ops_for(Element::f32);
  Floats total_;
  Floats term_;
};

void add(const Sum& sum, const Terms& terms, const Frame& frame) {
  const bool mismatch = std::ranges::any_of(
      terms.list, [&](const Term& term) { return header_mismatches(sum, term, frame, true); });
  each_strip(sum.result, 1, false, [&](const Strip& strip) {
    Total total(sum, strip);
    total.compute(terms, mismatch);
    if (sum.result.codes != nullptr && sum.result.has_scales()) return total.requantize();
    total.store();
  });
  for (int i = 0; sum.result.codes != nullptr && i < kWireAlignment; ++i)
    write_framing(sum.result, frame, i);
}

}  // namespace

void run_sum(std::span<const Sum> sums, const Terms& terms, const Frame& frame) {
  const DefaultFloatEnvironment environment;
  for (const Sum& sum : sums) add(sum, terms, frame);
}

void run_plain_reduce(std::span<const Sum> sums, const Terms& terms) {
  constexpr int kStep = 256;
  const DefaultFloatEnvironment environment;
  for (const Sum& sum : sums) {
    visit_plain(sum.own_dtype, [&](const auto& type) {
      for (std::int64_t at = 0; at < volume(sum.result.extent); at += kStep) {
        reduce_elements<kStep>(type, sum, sum.result, terms, at, 1);
      }
    });
  }
}

}  // namespace fp8comm::detail::host
