#include "src/fsdp/parameters.hpp"

#include "src/runtime/arguments.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail {

ShardedParameters::ShardedParameters(Communicator::Impl& communicator, std::string_view unit,
                                     std::vector<Parameter> parameters, Stream stream)
    : list_(std::move(parameters)) {
  const Transport& transport = communicator.transport();
  for (const Parameter& parameter : list_) {
    in_unit(unit, &parameter, [&] {
      std::vector names = parameter.aliases;
      names.push_back(parameter.name);
      for (const std::string& name : names) {
        FP8COMM_REQUIRE(numbers_.emplace(name, shapes_.size()).second,
                        "the name '{}' is given twice", name);
      }
      const bool trained = parameter.role == fsdp::Role::trained;
      FP8COMM_REQUIRE(!trained || is_wide(parameter.shard_dtype),
                      "its shard has dtype {}; a trained one takes f32, bf16 or f16",
                      name(parameter.shard_dtype));
      FP8COMM_REQUIRE(trained || parameter.gradient == nullptr,
                      "it has memory for a gradient, but is not trained");
      shapes_.push_back(shard_shape(parameter, transport.rank(), transport.size()));
    });
  }
  in_unit(unit, nullptr, [&] {
    require_fixed_stream(stream);
    TensorChecker checker("borrowing", stream);
    checker.check_items(list_.size(), [&](std::size_t i) {
      if (list_[i].shard != nullptr) checker.add(shard(i), TensorChecker::kWrite, "shard");
      if (list_[i].gradient != nullptr) checker.add(gradient(i), TensorChecker::kWrite, "gradient");
    });
    transport.accept({"creation", 0, stream});
  });
  allocate(communicator.options().allocator, stream);
  for (const Parameter& parameter : list_) pointers_.push_back({parameter.shard});
}

void ShardedParameters::allocate(std::shared_ptr<Allocator> allocator, Stream stream) {
  Arena arena;
  std::vector<std::pair<void**, std::size_t>> places;
  for (std::size_t i = 0; i < list_.size(); ++i) {
    Parameter& parameter = list_[i];
    const std::size_t bytes = numel(shapes_[i]) * size_of(parameter.shard_dtype);
    if (bytes == 0) continue;
    if (parameter.shard == nullptr) places.emplace_back(&parameter.shard, arena.place(bytes));
    if (parameter.gradient == nullptr && parameter.role == fsdp::Role::trained)
      places.emplace_back(&parameter.gradient, arena.place(bytes));
  }
  owned_ = std::make_unique<MultiStreamBuffer>(std::move(allocator), arena.bytes(), stream);
  for (const auto& [pointer, offset] : places) *pointer = owned_->data() + offset;
  const gpu::DeviceGuard guard(stream);
  zero_bytes(owned_->data(), arena.bytes(), stream);
  synchronize(stream);
}

std::size_t ShardedParameters::find(std::string_view name) const {
  if (const auto found = numbers_.find(name); found != numbers_.end()) return found->second;
  std::vector<std::string_view> names;
  names.reserve(numbers_.size());
  for (const auto& [known, number] : numbers_) names.push_back(known);
  throw InvalidArgument(
      fmt::format("it has no parameter '{}'; it has {}", name, fmt::join(names, ", ")));
}

}  // namespace fp8comm::detail
