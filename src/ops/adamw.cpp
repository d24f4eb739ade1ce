#include <vector>

#include "fp8comm/optim.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::optim {
namespace {

using detail::AdamWJob;
using detail::TensorChecker;

detail::AdamWRule rule_of(const AdamWOptions& options) {
  // A schedule that ends at zero may round to just below it.
  FP8COMM_REQUIRE(std::isfinite(options.lr), "adamw_step: lr is {}; it takes a finite value",
                  options.lr);
  for (const auto& [what, value] :
       {std::pair{"eps", options.eps}, std::pair{"weight_decay", options.weight_decay}}) {
    FP8COMM_REQUIRE(std::isfinite(value) && value >= 0,
                    "adamw_step: {} is {}; it takes a finite value of at least 0", what, value);
  }
  for (const auto& [what, value] :
       {std::pair{"beta1", options.beta1}, std::pair{"beta2", options.beta2}}) {
    FP8COMM_REQUIRE(value >= 0 && value < 1, "adamw_step: {} is {}; it takes 0 to under 1", what,
                    value);
  }
  return {options.maximize ? -1.0F : 1.0F,
          static_cast<float>(1 - options.lr * options.weight_decay),
          static_cast<float>(1 - options.beta1),
          static_cast<float>(options.beta2),
          static_cast<float>(1 - options.beta2),
          static_cast<float>(options.eps)};
}

/// Adds flat arrays to a checker. It reuses one shape for all of them, to spare an allocation for
/// each.
class FlatArrays {
 public:
  explicit FlatArrays(TensorChecker& checker) : checker_(checker) {}

  void add(const void* data, DType dtype, std::int64_t count, TensorChecker::Access access,
           std::string_view argument) {
    view_.data = data;
    view_.dtype = dtype;
    view_.shape[0] = count;
    checker_.add(view_, access, argument);
  }

  void add(const Fp8Moment& moment, std::int64_t count, TensorChecker::Access access) {
    const auto blocks = detail::ceil_div<std::int64_t>(count, detail::kBlock);
    add(moment.codes, format_row(detail::kMomentFormat).dtype, count, access, "the moment's codes");
    add(moment.scales, DType::f32, blocks, access, "the moment's scales");
  }

 private:
  TensorChecker& checker_;
  ConstTensor view_{.shape = {0}};
};

void check_moment(const AdamWItem& item, AdamWJob& job, FlatArrays& arrays) {
  if (const auto* coded = std::get_if<Fp8Moment>(&item.first_moment)) {
    arrays.add(*coded, job.count, TensorChecker::kWrite);
    job.mean = static_cast<std::byte*>(coded->codes);
    job.scales = coded->scales;
    job.mean_element = detail::Element::byte;
    return;
  }
  const auto& wide = std::get<Tensor>(item.first_moment);
  detail::require_wide(wide.dtype, "first_moment");
  FP8COMM_REQUIRE(numel(wide.shape) == job.count, "first_moment has {} elements, and parameter {}",
                  numel(wide.shape), job.count);
  arrays.add(wide.data, wide.dtype, job.count, TensorChecker::kWrite, "first_moment");
  job.mean = static_cast<std::byte*>(wide.data);
  job.mean_element = detail::element_of(wide.dtype);
}

AdamWJob job_of(const AdamWItem& item, const AdamWOptions& options, FlatArrays& arrays) {
  const Shape& shape = item.parameter.shape;
  detail::require_wide(item.parameter.dtype, "parameter");
  detail::require_wide(item.gradient.dtype, "gradient");
  FP8COMM_REQUIRE(item.gradient.shape == shape, "gradient has shape {}, and parameter {}",
                  detail::describe(item.gradient.shape), detail::describe(shape));
  FP8COMM_REQUIRE(item.step >= 1, "step is {}; it counts from 1", item.step);
  const auto step = static_cast<double>(item.step);
  AdamWJob job{
      .parameter = static_cast<std::byte*>(item.parameter.data),
      .gradient = static_cast<const std::byte*>(item.gradient.data),
      .square = item.second_moment,
      .max_square = item.max_second_moment,
      .count = numel(shape),
      .step_size = static_cast<float>(options.lr / (1 - std::pow(options.beta1, step))),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(options.beta2, step))),
      .step = static_cast<std::uint32_t>(item.step),
      .parameter_element = detail::element_of(item.parameter.dtype),
      .gradient_element = detail::element_of(item.gradient.dtype)};
  arrays.add(job.parameter, item.parameter.dtype, job.count, TensorChecker::kWrite, "parameter");
  arrays.add(job.gradient, item.gradient.dtype, job.count, TensorChecker::kRead, "gradient");
  check_moment(item, job, arrays);
  arrays.add(job.square, DType::f32, job.count, TensorChecker::kWrite, "second_moment");
  if (job.max_square != nullptr)
    arrays.add(job.max_square, DType::f32, job.count, TensorChecker::kWrite, "max_second_moment");
  return job;
}

void convert(const ConstTensor& values, const float* second_moment, const Fp8Moment& moment,
             bool encodes, Stream stream) {
  TensorChecker checker(encodes ? "encode_moment" : "decode_moment", stream);
  checker.check_one([&] {
    detail::require_wide(values.dtype, "values");
    checker.add(values, encodes ? TensorChecker::kRead : TensorChecker::kWrite, "values");
    checker.add(ConstTensor{second_moment, DType::f32, values.shape}, TensorChecker::kRead,
                "second_moment");
    FlatArrays(checker).add(moment, numel(values.shape),
                            encodes ? TensorChecker::kWrite : TensorChecker::kRead);
  });
  const detail::MomentJob job{.wide = static_cast<std::byte*>(const_cast<void*>(values.data)),
                              .codes = static_cast<std::byte*>(moment.codes),
                              .scales = moment.scales,
                              .square = second_moment,
                              .count = numel(values.shape),
                              .element = detail::element_of(values.dtype),
                              .encodes = encodes};
  if (job.count == 0) return;
  const detail::gpu::DeviceGuard guard(stream);
  detail::run_convert_moment(job, stream);
}

}  // namespace

void decode_moment(const Fp8Moment& moment, const float* second_moment, const Tensor& values,
                   Stream stream) {
  convert(values, second_moment, moment, false, stream);
}

void encode_moment(const ConstTensor& values, const float* second_moment, const Fp8Moment& moment,
                   Stream stream) {
  convert(values, second_moment, moment, true, stream);
}

void adamw_step(std::span<const AdamWItem> items, const AdamWOptions& options, Stream stream) {
  const detail::AdamWRule rule = rule_of(options);
  std::vector<AdamWJob> jobs;
  jobs.reserve(items.size());
  TensorChecker checker("adamw_step", stream);
  FlatArrays arrays(checker);
  checker.check_items(items.size(), [&](std::size_t i) {
    if (const AdamWJob job = job_of(items[i], options, arrays); job.count > 0) jobs.push_back(job);
  });
  const detail::gpu::DeviceGuard guard(stream);
  if (stream.is_cuda() && detail::gpu::is_capturing(stream)) {
    throw Unsupported("adamw_step: a CUDA graph would replay one step's number; call it outside");
  }
  detail::run_adamw(jobs, rule, stream);
}

}  // namespace fp8comm::optim
