#pragma once

#include <optional>
#include <span>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "kernels/header.hpp"
#include "kernels/layout.hpp"

namespace fp8comm::detail {

/// What a rank does to its shard to put it on the wire.
enum class Source : std::uint8_t { bytes, quantize, scaled };

/// How one tensor is divided and encoded: the same on every rank.
struct Sharding {
  Source source = Source::bytes;
  Recipe recipe;
  std::int64_t width = 1;  ///< Bytes an element on the wire.
  Index whole{};
  int axis = 0;
  std::vector<std::int64_t> bounds;  ///< Rank r holds bounds[r] to bounds[r + 1] along `axis`.

  [[nodiscard]] Box box_of(int rank) const;

  /// Whether each shard is one run of the whole's memory.
  [[nodiscard]] bool has_dense_shards() const;

  /// The boundaries that lie inside a scale group, in order.
  [[nodiscard]] std::vector<std::int64_t> cuts() const;
};

/// This rank's memory at one end of a gather. `dtype` is that of a plain tensor.
struct End {
  const void* data = nullptr;
  const void* scale = nullptr;
  std::optional<DType> dtype;
};

/// The items of a call, checked.
struct Gather {
  std::vector<Sharding> shardings;
  std::vector<End> shards;
  std::vector<End> wholes;
  /// All but its sequence number. None where all items are plain bytes.
  std::optional<Header> header;
  std::size_t original_bytes = 0;
};

/// Throws InvalidArgument or Unsupported.
Gather check_gather(std::span<const GatherItem> items, int rank, int size, std::size_t chunk_bytes);

}  // namespace fp8comm::detail
