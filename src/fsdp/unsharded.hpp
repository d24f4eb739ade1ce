#pragma once

#include <vector>

#include "src/collectives/items.hpp"
#include "src/fsdp/parameters.hpp"
#include "src/fsdp/weight_gather.hpp"

namespace fp8comm::detail {

/// The whole parameters of one unshard: all that reshard frees. It shares its snapshot.
class Unsharded {
 public:
  /// Allocates, on the stream that will decode.
  Unsharded(std::span<const Parameter> parameters, const std::optional<Recipe>& recipe,
            std::shared_ptr<Allocator> allocator, Stream stream);
  Unsharded(const Unsharded&) = delete;
  Unsharded& operator=(const Unsharded&) = delete;
  ~Unsharded();

  [[nodiscard]] std::vector<TensorPointers> pointers() const;
  void decode(const Message& message);

  /// Orders `reader` after the decode, and the memory's release after `reader`.
  const Output& read(std::size_t parameter, Stream reader);

  [[nodiscard]] const Snapshot& scales() const { return scales_; }

 private:
  std::unique_ptr<MultiStreamBuffer> memory_;
  std::vector<Output> wholes_;
  Snapshot scales_;
  LastWrite decoded_;
  std::vector<Stream> readers_;
};

}  // namespace fp8comm::detail
