#include "src/fsdp/unsharded.hpp"

#include <algorithm>

namespace fp8comm::detail {

Unsharded::Unsharded(std::span<const Parameter> parameters, const std::optional<Recipe>& recipe,
                     std::shared_ptr<Allocator> allocator, Stream stream) {
  Arena arena;
  std::vector<std::size_t> data;
  std::vector<std::size_t> scales;
  for (const Parameter& parameter : parameters) {
    const bool scaled = parameter.keep_fp8 && recipe;
    data.push_back(
        arena.place(storage_bytes(scaled ? recipe->dtype : parameter.dtype, parameter.shape)));
    scales.push_back(
        arena.place(scaled ? scale_bytes(extent_of(parameter.shape), recipe->scaling) : 0));
  }
  memory_ = std::make_unique<MultiStreamBuffer>(std::move(allocator), arena.bytes(), stream);
  std::byte* base = memory_->data();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i];
    if (parameter.keep_fp8 && recipe) {
      wholes_.emplace_back(
          ScaledTensor{base + data[i], base + scales[i], parameter.shape, *recipe});
    } else {
      wholes_.emplace_back(Tensor{base + data[i], parameter.dtype, parameter.shape});
    }
  }
}

Unsharded::~Unsharded() {
  try {
    for (const Stream reader : readers_) memory_->note_use(reader);
  } catch (...) {
    memory_->abandon();
  }
}

std::vector<TensorPointers> Unsharded::pointers() const {
  std::vector<TensorPointers> list;
  list.reserve(wholes_.size());
  for (const Output& whole : wholes_) list.push_back(pointers_of(whole));
  return list;
}

void Unsharded::decode(const Message& message) {
  const Stream stream = memory_->home();
  WeightGather::finish(message, pointers(), stream);
  decoded_.record(stream);
  scales_ = message.scales;
}

const Output& Unsharded::read(std::size_t parameter, Stream reader) {
  if (reader.is_cuda() && reader != memory_->home() &&
      std::ranges::find(readers_, reader) == readers_.end()) {
    decoded_.await(reader);
    readers_.push_back(reader);
  }
  return wholes_[parameter];
}

}  // namespace fp8comm::detail
