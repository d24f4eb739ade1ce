#include "kernels/adamw.hpp"

#include "kernels/host/kernels.hpp"
#include "kernels/host/strip.hpp"

namespace fp8comm::detail::host {
namespace {

constexpr Piece kMomentPiece{
    .element = Element::f32, .scaling = Scaling::block, .format = kMomentFormat, .pow2 = true};

using Floats = std::array<float, kStripColumns>;

/// A stretch of an FP8 first moment that starts on a block, and is no longer than a strip.
class CodedStrip {
 public:
  template <class Job>
  CodedStrip(const Job& job, std::byte* codes, std::int64_t first, std::int64_t count)
      : codes_(reinterpret_cast<std::uint8_t*>(codes) + first),
        scales_(job.scales + first / kBlock),
        squares_(job.square + first),
        count_(count) {}

  void decode(Floats& means) const {
    std::array<float, kStripGroups> scales;
    std::transform(scales_, scales_ + ceil_div<std::int64_t>(count_, kBlock), scales.begin(),
                   [](float scale) { return std::abs(scale); });
    ops_.decode(span(means.data(), 0, count_), scales.data());
    each_block([&](std::int64_t begin, std::int64_t end) {
      if (!(scales_[begin / kBlock] < 0)) return;
      for (std::int64_t i = begin; i < end; ++i) means[i] *= mean_divisor(squares_[i]);
    });
  }

  /// Leaves in `stored` what decode() would now give.
  void encode(Floats& means, Floats& stored) const {
    encode_blocks(means.data(), 0, count_);
    decode(stored);
    bool any_relative = false;
    each_block([&](std::int64_t begin, std::int64_t end) {
      int inexact = 0;
      for (std::int64_t i = begin; i < end; ++i) inexact += stored[i] != means[i] ? 1 : 0;
      if (inexact == 0) return;
      std::array<float, kBlock> ratios;
      std::uint32_t amax = 0;
      for (std::int64_t i = begin; i < end; ++i) {
        ratios[i - begin] = relative_mean(means[i], squares_[i]);
        amax = std::max(amax, magnitude_of(ratios[i - begin]));
      }
      if (!ratios_fit(amax)) return;
      encode_blocks(ratios.data(), begin, end);
      scales_[begin / kBlock] *= -1;
      any_relative = true;
    });
    if (any_relative) decode(stored);
  }

 private:
  template <class Visit>
  void each_block(Visit visit) const {
    for (std::int64_t begin = 0; begin < count_; begin += kBlock)
      visit(begin, std::min(begin + kBlock, count_));
  }

  [[nodiscard]] Span span(float* values, std::int64_t begin, std::int64_t end) const {
    return {.wide = reinterpret_cast<std::byte*>(values),
            .codes = codes_ + begin,
            .count = end - begin,
            .group = kBlock,
            .format = kMomentFormat};
  }

  void encode_blocks(float* values, std::int64_t begin, std::int64_t end) const {
    Piece piece = kMomentPiece;
    piece.scales = reinterpret_cast<std::byte*>(scales_);
    encode_groups(ops_, span(values, begin, end), piece, begin / kBlock);
  }

  SpanOps ops_ = span_ops_for(Element::f32);
  std::uint8_t* codes_;
  float* scales_;
  const float* squares_;
  std::int64_t count_;
};

void step_strip(const AdamWJob& job, const AdamWRule& rule, std::int64_t first,
                std::int64_t count) {
  Floats parameters;
  Floats gradients;
  Floats means;
  Floats stale;
  const bool coded = job.scales != nullptr;
  load_wide(job.parameter_element, job.parameter, first, count, parameters.data());
  load_wide(job.gradient_element, job.gradient, first, count, gradients.data());
  coded ? CodedStrip(job, job.mean, first, count).decode(means)
        : load_wide(job.mean_element, job.mean, first, count, means.data());

  for (std::int64_t i = 0; i < count; ++i) {
    AdamWValues x{parameters[i], means[i], job.square[first + i],
                  job.max_square != nullptr ? job.max_square[first + i] : 0};
    stale[i] = adamw_update(x, gradients[i], first + i, rule, job);
    parameters[i] = x.parameter;
    means[i] = x.mean;
    job.square[first + i] = F32::store(x.square);
    if (job.max_square != nullptr) job.max_square[first + i] = F32::store(x.max_square);
  }

  store_wide(job.parameter_element, job.parameter, first, count, parameters.data());
  Floats stored;
  if (coded) {
    CodedStrip(job, job.mean, first, count).encode(means, stored);
  } else {
    store_wide(job.mean_element, job.mean, first, count, means.data());
    if (job.mean_element == Element::f32) return;
    load_wide(job.mean_element, job.mean, first, count, stored.data());
  }

  for (std::int64_t i = 0; i < count; ++i) {
    if (stored[i] != stale[i]) continue;
    coded ? --reinterpret_cast<std::uint8_t*>(job.mean)[first + i]
          : --reinterpret_cast<std::uint16_t*>(job.mean)[first + i];
  }
}

}  // namespace

void run_adamw(std::span<const AdamWJob> jobs, const AdamWRule& rule) {
  const DefaultFloatEnvironment environment;
  for (const AdamWJob& job : jobs) {
    for (std::int64_t first = 0; first < job.count; first += kStripColumns)
      step_strip(job, rule, first, std::min(kStripColumns, job.count - first));
  }
}

void convert_moment(const MomentJob& job) {
  const DefaultFloatEnvironment environment;
  Floats means;
  Floats stored;
  for (std::int64_t first = 0; first < job.count; first += kStripColumns) {
    const std::int64_t count = std::min(kStripColumns, job.count - first);
    const CodedStrip strip(job, job.codes, first, count);
    if (job.encodes) {
      load_wide(job.element, job.wide, first, count, means.data());
      strip.encode(means, stored);
    } else {
      strip.decode(means);
      store_wide(job.element, job.wide, first, count, means.data());
    }
  }
}

}  // namespace fp8comm::detail::host
