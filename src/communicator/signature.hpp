#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "fp8comm/communicator.hpp"
#include "src/plan/call_spec.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm::detail {

/// What all ranks must agree on about a call, in words, for Options::check.
class Signature {
 public:
  /// `chunks` is Plan::agreed_chunks.
  Signature(const CallSpec& spec, std::size_t chunks, const Options& options, int ranks);

  /// Collective, and waits for the stream. Throws the same Mismatch on every rank.
  void compare(Transport& transport, const Call& call) const;

 private:
  // In the order in which differences are reported, so that a cause comes before its effects.
  enum Topic : std::uint8_t {
    kVersion,
    kOperation,
    kOp,
    kRoot,
    kOptions,
    kItems,
    kShape,
    kDim,
    kForm,
    kScaling,
    kDtype,
    kPow2,
    kBounds,
    kChunks,
    kTopics
  };

  struct Pair {
    std::uint64_t elements = 0;
    std::uint64_t hash = 0;
  };

  void append(Topic topic, std::string_view text);
  /// Where an item's elements for each rank start, and those from each: only pairs must agree.
  void add_pairs(std::span<const std::size_t> sent, std::span<const std::size_t> received);

  std::array<std::string, kTopics> texts_;
  std::vector<Pair> pairs_;  ///< To each rank, then from each.
};

}  // namespace fp8comm::detail
