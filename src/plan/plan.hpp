#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <variant>
#include <vector>

#include "kernels/sum.hpp"
#include "src/plan/address.hpp"
#include "src/transport/transport.hpp"

// A plan is all that one rank does in one collective, as plain data without pointers.
//
//   Plan    phases, one after another
//   Phase   chunks, of which up to `depth` are in flight at once
//   Chunk   stages, one after another
//   Stage   steps on the call's stream, then one transfer on a link

namespace fp8comm::detail {

/// A Piece with addresses in place of its pointers. It stands for `piece.senders` pieces that are
/// alike but for equal steps in memory, so that a list does not grow with the count of ranks.
struct PlannedPiece {
  Piece piece;
  Address strided;
  Address codes;
  Address scales;
  Address amax;
  Address header;
  // For stochastic rounding: what sets its random numbers apart, and their step between repeats.
  std::uint64_t seed = 0;
  std::uint32_t item = 0;
  std::uint32_t rounding = 0;  ///< Which of the roundings that a value meets on its way.
  std::uint64_t rng_step = 0;
};

struct PlannedRegion {
  Address start;
  std::size_t bytes = 0;
  std::byte nan{0xFF};  ///< Repeated, it is NaN in the region's type.
};

namespace step {

struct Fill {
  Address to;
  std::size_t bytes = 0;
  int value = 0;
};

struct Copy {
  Address to;
  Address from;
  std::size_t bytes = 0;
};

/// Finds the largest magnitudes of scale groups.
struct Measure {
  std::vector<PlannedPiece> pieces;
};

/// Quantizes or copies tensors into messages.
struct Pack {
  std::vector<PlannedPiece> pieces;
  /// A gather's one message gets its header and its trailing zeros here, even without pieces.
  Address header;
  PlannedRegion padding;
  bool is_message = true;  ///< False for a plain copy, which writes no padding between pieces.
};

/// The inverse of Pack. It checks the headers.
struct Unpack {
  std::vector<PlannedPiece> pieces;
};

/// Reduces one contribution of each term, for each output.
struct Reduce {
  struct Output {
    TermLayout sources;
    Address own;
    PlannedPiece result;
  };
  struct Input {
    Term term;
    Address message;
  };

  std::vector<Output> outputs;
  std::vector<Input> inputs;
  ReduceOp op = ReduceOp::sum;
  float divisor = 1;
  bool accumulates = false;
  bool is_plain = false;  ///< Without headers or scales, and in the tensors' own dtype.
};

/// A scaled tensor without elements receives nothing, but may still have scales.
struct EmptyScales {
  Address scales;
  Shape shape;
  Recipe recipe;
};

/// Follows the last read of peer memory. If a rank was lost by then, the outputs become NaN.
struct ReleasePeers {
  std::vector<PlannedRegion> outputs;
};

}  // namespace step

using Step = std::variant<step::Fill, step::Copy, step::Measure, step::Pack, step::Unpack,
                          step::Reduce, step::EmptyScales, step::ReleasePeers>;

// The operations of a Transport, with addresses for pointers.
namespace transfer {

struct AllGather {
  Address send;
  Address receive;
  std::size_t bytes_per_rank = 0;
};

struct UnevenGather {
  Address buffer;
  std::vector<std::size_t> offsets;
};

struct AllToAll {
  Address send;
  std::vector<std::size_t> send_offsets;
  Address receive;
  std::vector<std::size_t> receive_offsets;
};

/// One message to several ranks, and at most one from each.
struct Sends {
  struct Message {
    Address data;
    std::size_t bytes = 0;
    int peer = 0;
  };

  std::vector<Message> sends;
  std::vector<Message> receives;
  bool relays = false;  ///< It passes on what Stats has counted at its first sender.
};

struct Broadcast {
  Address buffer;
  std::size_t bytes = 0;
  int root = 0;
};

struct Maximum {
  Address int32s;
  std::size_t bytes = 0;
};

/// Those that the transport does by itself.
struct Reductions {
  struct One {
    Reduction reduction;
    Address send;
    Address receive;
  };

  std::vector<One> list;
  std::size_t bytes = 0;
};

/// Over peer memory nothing moves: the ranks wait until all have written their buffers.
struct PeerExchange {
  std::size_t bytes = 0;
  bool relays = false;  ///< See Sends.
};

}  // namespace transfer

using Transfer = std::variant<transfer::AllGather, transfer::UnevenGather, transfer::AllToAll,
                              transfer::Sends, transfer::Broadcast, transfer::Maximum,
                              transfer::Reductions, transfer::PeerExchange>;

enum class Link : std::uint8_t { none, transport, peer_memory };

/// What a transfer adds to Stats.
struct Traffic {
  std::size_t wire_bytes = 0;
  std::size_t internode_bytes = 0;

  void add(std::size_t bytes, bool leaves_node) {
    wire_bytes += bytes;
    internode_bytes += leaves_node ? bytes : 0;
  }
};

struct Stage {
  std::vector<Step> steps;
  Link link = Link::none;
  Level level = Level::group;  ///< Which of the transport's links.
  Transfer transfer;           ///< Unless there is no link.
  Traffic traffic;
};

struct Chunk {
  /// The same on all ranks. It enters the header: an aborted transfer leaves its buffer as it was,
  /// and an earlier chunk's message there must not pass for this one's.
  std::size_t number = 0;
  std::vector<Stage> stages;
};

struct Phase {
  std::size_t depth = 1;
  std::vector<Chunk> chunks;
};

struct Plan {
  std::vector<Phase> phases;
  /// The last steps, which may run later and on another stream. If they do, they use no workspace.
  std::vector<Step> finish;

  /// Of the buffers of the workspace. That of Buffer::messages is for each chunk in flight.
  std::array<std::size_t, kWorkspaceBuffers> buffer_bytes{};
  std::size_t chunks_in_flight = 0;
  /// Of the messages that it leaves for `finish`, in memory that the caller holds.
  std::size_t kept_bytes = 0;
  /// The most that any rank writes to peer memory at once. Zero if the plan does not use it.
  std::size_t peer_bytes = 0;
  /// The levels whose links it uses, besides the group's. They are the same on all ranks.
  std::bitset<kLevels> levels;

  std::optional<Header> header;  ///< All but its sequence number. Plain bytes travel without.
  /// Of an all-to-all, whose ranks know only their own sizes and must yet agree on it.
  std::size_t agreed_chunks = 0;
  std::size_t host_bytes = 0;  ///< Roughly the memory of this plan itself.

  [[nodiscard]] std::size_t workspace_bytes() const {
    std::size_t bytes = chunks_in_flight * buffer_bytes.front();
    for (std::size_t i = 1; i < kWorkspaceBuffers; ++i) bytes += buffer_bytes[i];
    return bytes;
  }
};

}  // namespace fp8comm::detail
