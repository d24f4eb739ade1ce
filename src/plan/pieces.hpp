#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "src/plan/message_layout.hpp"
#include "src/plan/plan.hpp"

// Turns the parts of messages into this rank's work for the kernels.

namespace fp8comm::detail {

/// A part as it lies in a tensor of this rank.
struct Place {
  Operand tensor;
  Index extent;
  Box box;
};

Place in_whole(const Operand& whole, const TensorSpec& item, const Part& part);
Place in_shard(const Operand& shard, const TensorSpec& item, const Part& part);

/// Of a place in a plain tensor.
Address address_of(const Place& place);

// These lack the addresses of the message's side.

/// The copy of a box of the dense tensor at `data`.
PlannedPiece copy_at(Address data, DType dtype, const Index& whole, const Box& box);
/// The cast or the copy between a place and a message.
PlannedPiece piece_at(const TensorSpec& item, const Place& place);

/// The memory of each item's output, which is its whole or, given a rank, that rank's shard.
std::vector<PlannedRegion> output_regions(std::span<const TensorSpec> items,
                                          std::optional<int> rank = {});

/// The pieces of one launch. Those at the same offset in several ranks' messages become one, where
/// they lie at equal steps in one buffer. The buffers of peer memory are separate.
class PieceList {
 public:
  /// `amax_table` is what Part::amax counts from.
  PieceList(std::span<const TensorSpec> items, bool has_header, Address amax_table = {})
      : items_(items), has_header_(has_header), amax_table_(amax_table) {}

  void measure(const Part& part, const Place& place);

  /// Into the message at `slot`. With `has_header`, the message's first part writes that too.
  /// `tag` is what the header holds besides the call's own.
  void pack(const Part& part, const Place& place, Address slot, std::uint32_t tag = 0);

  /// The inverse. Each piece checks the header, and reports one that differs as from `sender`.
  void unpack(const Part& part, const Place& place, Address slot, int sender,
              std::uint32_t tag = 0);

  /// For a message that holds nothing else.
  void check_header(int sender, Address slot);

  std::vector<PlannedPiece> take() { return std::move(pieces_); }

 private:
  [[nodiscard]] PlannedPiece piece_of(const Part& part, const Place& place, Address slot) const;
  [[nodiscard]] PlannedPiece scale_piece_of(const Part& part, const Place& place,
                                            Address slot) const;
  void add(PlannedPiece piece, std::size_t offset_in_slot);

  std::span<const TensorSpec> items_;
  bool has_header_;
  Address amax_table_;
  std::vector<PlannedPiece> pieces_;
  std::unordered_map<std::size_t, std::size_t> latest_;  ///< By offset in its message.
};

}  // namespace fp8comm::detail
