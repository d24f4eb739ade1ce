#include "src/bridge/fsdp.hpp"

#include <cmath>

#include "src/fsdp/gradients.hpp"
#include "src/fsdp/traffic.hpp"
#include "src/fsdp/weight_gather.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::bridge {
namespace {

/// Without scales.
std::vector<detail::TensorPointers> pointers_of(std::span<void* const> data) {
  std::vector<detail::TensorPointers> pointers(data.size());
  for (std::size_t i = 0; i < data.size(); ++i) pointers[i].data = data[i];
  return pointers;
}

std::vector<detail::TensorPointers> pointers_of(std::span<const Whole> wholes) {
  std::vector<detail::TensorPointers> pointers;
  pointers.reserve(wholes.size());
  for (const auto& [data, scale] : wholes) pointers.push_back({data, scale});
  return pointers;
}

}  // namespace

struct PendingWeights::State {
  std::unique_ptr<detail::Message> message;
};

struct WeightGather::Impl {
  detail::WeightGather gather;

  [[nodiscard]] const detail::Message& message_of(const PendingWeights& pending) const {
    gather.require_own(pending.state->message->scales);
    return *pending.state->message;
  }
};

WeightGather::WeightGather(Communicator& communicator, std::string unit,
                           std::span<const fsdp::Parameter> parameters,
                           const WeightRecipes& recipes)
    : impl_(new Impl{{Communicator::Impl::of(communicator),
                      std::move(unit),
                      parameters,
                      {recipes.decoded, recipes.kept}}}) {}

PendingWeights WeightGather::start(std::span<void* const> shards, Stream stream,
                                   std::span<const Whole> wholes) const {
  auto state = std::make_shared<PendingWeights::State>();
  state->message = impl_->gather.start(pointers_of(shards), nullptr, stream, pointers_of(wholes));
  return {std::move(state), stream};
}

void WeightGather::finish(const PendingWeights& pending, std::span<const Whole> wholes,
                          Stream stream) const {
  detail::WeightGather::finish(impl_->message_of(pending), pointers_of(wholes), stream);
}

void WeightGather::read_amaxes(const PendingWeights& pending, Stream stream,
                               const std::function<void(std::span<const float>)>& read) const {
  const detail::Message& message = impl_->message_of(pending);
  const fsdp::Scales::State& scales = *message.scales;
  FP8COMM_REQUIRE(scales.memory, "unit '{}' has no table of amaxes", impl_->gather.unit());
  message.arrived.wait(stream);
  read({reinterpret_cast<const float*>(scales.table), impl_->gather.table_bytes() / sizeof(float)});
  scales.memory->note_use(stream);
}

std::int64_t WeightGather::amax_index(std::size_t parameter) const {
  return impl_->gather.entry_of(parameter);
}

struct GradientScatter::Impl {
  Communicator::Impl& communicator;
  std::string unit;
  std::vector<fsdp::Parameter> parameters;
  Recipe recipe;
};

GradientScatter::GradientScatter(Communicator& communicator, std::string unit,
                                 std::span<const fsdp::Parameter> parameters, const Recipe& recipe)
    : impl_(new Impl{Communicator::Impl::of(communicator),
                     std::move(unit),
                     {parameters.begin(), parameters.end()},
                     recipe}) {}

void GradientScatter::run(std::span<const std::size_t> present, const ConstTensor& input,
                          const Tensor& output, float divisor, Stream stream) const {
  const auto& [communicator, unit, parameters, recipe] = *impl_;
  FP8COMM_REQUIRE(std::isfinite(divisor) && divisor != 0,
                  "unit '{}': the gradient divide factor is {}", unit, divisor);
  const int ranks = communicator.size();
  const DType dtype = output.dtype;
  const std::size_t row = numel(output.shape) * size_of(dtype);
  const std::size_t given = numel(input.shape) * size_of(dtype);
  std::vector<detail::Gradient> gradients;
  std::size_t offset = 0;
  for (const std::size_t i : present) {
    const Shape padded = detail::padded_shape(parameters.at(i), ranks);
    gradients.push_back({&parameters[i], padded, static_cast<const std::byte*>(input.data) + offset,
                         dtype, static_cast<std::byte*>(output.data) + offset, dtype, row});
    offset += numel(padded) / ranks * size_of(dtype);
  }
  FP8COMM_REQUIRE(offset == row && given == row * ranks,
                  "unit '{}': the padded shards of its gradients have {} bytes, but it is given {} "
                  "for {} ranks and an output of {}",
                  unit, offset, given, ranks, row);
  detail::scatter_gradients(communicator, unit, gradients, recipe, {divisor}, stream);
}

std::size_t unshard_bytes(std::span<const fsdp::Parameter> parameters, int ranks,
                          const WeightRecipes& recipes) {
  return detail::unshard_bytes(parameters, ranks, {recipes.decoded, recipes.kept});
}

std::size_t reduce_scatter_bytes(std::span<const fsdp::Parameter> parameters, int ranks,
                                 const Recipe& recipe) {
  return detail::reduce_scatter_bytes(parameters, ranks, recipe);
}

}  // namespace fp8comm::bridge
