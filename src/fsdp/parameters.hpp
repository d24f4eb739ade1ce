#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "src/communicator/group.hpp"
#include "src/fsdp/layout.hpp"
#include "src/runtime/multi_stream_buffer.hpp"

namespace fp8comm::detail {

/// Places tensors one behind another in a single allocation.
class Arena {
 public:
  std::size_t place(std::size_t bytes) {
    return std::exchange(bytes_, bytes_ + round_up<std::size_t>(bytes, 256));
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

/// A unit's parameters with this rank's shards and gradients, which last as long as the unit.
class ShardedParameters {
 public:
  /// Checks the names and the borrowed memory, allocates the rest, and waits for `stream`.
  ShardedParameters(Communicator::Impl& communicator, std::string_view unit,
                    std::vector<Parameter> parameters, Stream stream);

  /// With every pointer filled in.
  [[nodiscard]] const std::vector<Parameter>& list() const { return list_; }
  [[nodiscard]] std::span<const TensorPointers> pointers() const { return pointers_; }

  /// Throws InvalidArgument, which lists the names.
  [[nodiscard]] std::size_t find(std::string_view name) const;

  [[nodiscard]] Tensor shard(std::size_t i) const {
    return {list_[i].shard, list_[i].shard_dtype, shapes_[i]};
  }
  [[nodiscard]] Tensor gradient(std::size_t i) const {
    return {list_[i].gradient, list_[i].shard_dtype, shapes_[i]};
  }

  // See MultiStreamBuffer. They cover borrowed memory too.
  void note_use(Stream stream) const { owned_->note_use(stream); }
  void await_uses(Stream stream) const { owned_->await_uses(stream); }

 private:
  void allocate(std::shared_ptr<Allocator> allocator, Stream stream);

  std::vector<Parameter> list_;
  std::vector<Shape> shapes_;
  std::vector<TensorPointers> pointers_;
  std::map<std::string, std::size_t, std::less<>> numbers_;
  std::unique_ptr<MultiStreamBuffer> owned_;
};

}  // namespace fp8comm::detail
