#include "kernels/adamw.hpp"

#include "kernels/host/kernels.hpp"
#include "kernels/host/strip.hpp"

namespace fp8comm::detail::host {
namespace {

constexpr Piece kMomentPiece{.element = Element::f32, .scaling = Scaling::block, .pow2 = true};

void step_strip(const AdamWJob& job, const AdamWRule& rule, std::int64_t first,
                std::int64_t count) {
  std::array<float, kStripColumns> parameters;
  std::array<float, kStripColumns> gradients;
  std::array<float, kStripColumns> means;
  std::array<float, kStripColumns> outdated;
  const SpanOps ops = chosen_ops(Element::f32);
  const Span span{.wide = reinterpret_cast<std::byte*>(means.data()),
                  .codes = reinterpret_cast<std::uint8_t*>(job.mean) + first,
                  .count = count,
                  .group = kBlock};
  load_wide(job.parameter_element, job.parameter, first, count, parameters.data());
  load_wide(job.gradient_element, job.gradient, first, count, gradients.data());
  const auto load_means = [&] {
    if (job.scales != nullptr) return ops.decode(span, job.scales + first / kBlock);
    load_wide(job.mean_element, job.mean, first, count, means.data());
  };
  load_means();

  for (std::int64_t i = 0; i < count; ++i) {
    AdamWValues x{parameters[i], means[i], job.square[first + i],
                  job.max_square != nullptr ? job.max_square[first + i] : 0};
    outdated[i] = adamw_update(x, gradients[i], first + i, rule, job);
    parameters[i] = x.parameter;
    means[i] = x.mean;
    job.square[first + i] = F32::store(x.square);
    if (job.max_square != nullptr) job.max_square[first + i] = F32::store(x.max_square);
  }

  store_wide(job.parameter_element, job.parameter, first, count, parameters.data());
  if (job.scales == nullptr) {
    store_wide(job.mean_element, job.mean, first, count, means.data());
    if (job.mean_element == Element::f32) return;
  } else {
    Piece piece = kMomentPiece;
    piece.scales = reinterpret_cast<std::byte*>(job.scales);
    encode_groups(ops, span, piece, first / kBlock);
  }

  load_means();
  for (std::int64_t i = 0; i < count; ++i) {
    if (means[i] != outdated[i]) continue;
    job.scales != nullptr ? --span.codes[i]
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

}  // namespace fp8comm::detail::host
