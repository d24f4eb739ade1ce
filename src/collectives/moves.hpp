#pragma once

#include <span>
#include <vector>

#include "fp8comm/allocator.hpp"
#include "kernels/piece.hpp"
#include "kernels/poison.hpp"
#include "src/collectives/part.hpp"

// Turns parts into this rank's work for the kernels.

namespace fp8comm::detail {

/// A part as it lies in a tensor of this rank.
struct Place {
  End end;
  Index extent;
  Box box;
};

Place in_whole(const End& whole, const Sharding& item, const Part& part);
Place in_shard(const End& shard, const Sharding& item, const Part& part);

// Of a plain tensor.
std::byte* address_of(const Place& place);
Piece cast_at(const Place& place, const Recipe& recipe);

/// Gives each tensor that any rank quantizes its own random numbers.
struct RngStream {
  std::uint64_t key;   ///< RngKey::value of the call.
  std::uint64_t rank;  ///< Communicator::Impl::rng_rank().
  int stage = 0;

  void apply(Piece& piece, const Sharding& item, const Part& part) const {
    if (piece.stochastic)
      piece.rng_offset += hash_of(item.recipe.seed, key, rank, stage, part.item);
  }
};

/// Adds what puts a part into the slot at `slot`: a cast, or else copies. The first part of a slot
/// writes its header.
void add_packing(std::vector<Piece>& pieces, const Sharding& item, const Place& place,
                 const Part& part, std::byte* slot, const RngStream& rng, bool has_header);

/// The inverse. Each piece checks the header.
void add_unpacking(std::vector<Piece>& pieces, const Sharding& item, const Place& place,
                   const Part& part, std::byte* slot, bool has_header);

/// A piece that only checks the header of a slot.
Piece header_check(std::byte* slot, int sender);

/// What run_quantize() needs, at most, for any of a chunk's parts.
std::size_t amax_bytes(std::span<const Sharding> items, const Chunk& chunk);

/// The memory of each item's whole or, given a rank, of its shard.
std::vector<OutputRegion> regions_of(std::span<const End> ends, std::span<const Sharding> items,
                                     std::optional<int> rank = {});

/// A tensor without elements receives nothing, but may still have scales.
void write_empty_scales(const Output& output, Stream stream, Allocator& allocator);

}  // namespace fp8comm::detail
