#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "fp8comm/allocator.hpp"
#include "fp8comm/items.hpp"
#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"
#include "fp8comm/work.hpp"

namespace fp8comm {

struct Options {
  /// How long a transfer may take once its stream has reached it. It bounds creation too.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// About how many wire bytes, of all ranks together, a call holds at once; larger calls go in
  /// chunks (docs/collectives.md has the exceptions). The same on every rank, and at least 4 KiB.
  /// If unset: FP8COMM_CHUNK_BYTES, or else 256 MiB.
  std::optional<std::size_t> chunk_bytes;

  /// The source of workspace. If null: a pool of the library's.
  std::shared_ptr<Allocator> allocator;

  /// Treats each run of this many ranks as one node, whatever machines they are on. The same on
  /// every rank. If unset: FP8COMM_RANKS_PER_NODE, or else nodes are detected.
  std::optional<int> ranks_per_node;

  /// The ranks compare the arguments of each collective before any data moves, which waits for the
  /// stream. The same on every rank. If unset: FP8COMM_CHECK, or else false.
  std::optional<bool> check;

  /// Workspace starts with every bit set, which is NaN. If unset: FP8COMM_DETERMINISTIC, or else
  /// false.
  std::optional<bool> deterministic;

  /// Ranks of one node read each other's memory where they can: see docs/peer.md. The same on every
  /// rank. If unset: whether FP8COMM_TRANSPORT is `peer`.
  std::optional<bool> peer_memory;
};

/// This rank's totals. A message counts once, however many ranks receive it, and what a rank keeps
/// for itself does not count.
struct Stats {
  std::uint64_t collectives = 0;      ///< Operations handed to the transport.
  std::uint64_t original_bytes = 0;   ///< What this rank would have sent unquantized.
  std::uint64_t wire_bytes = 0;       ///< What it sent, with scales, headers and padding.
  std::uint64_t internode_bytes = 0;  ///< The part of wire_bytes with a receiver on another node.
  /// Tensors that were asked for in FP8 and travelled wider, by reason.
  std::map<std::string, std::uint64_t> fallbacks;
  std::uint64_t peer_collectives = 0;  ///< The part of `collectives` that went by peer memory.
};

/// One rank of a group of up to 65,536. Create it with mpi.hpp, nccl.hpp, nccl_mpi.hpp or
/// threads.hpp.
///
/// All ranks make the same collective calls in the same order, each from one thread at a time.
/// Destruction waits for transfers in flight, until they end or time out.
///
/// Calls are ordered on `stream`, and borrow their tensors until it has passed them. The lists and
/// shapes need last only until the call returns. A stream that is capturing a CUDA graph is
/// Unsupported.
///
/// InvalidArgument, Unsupported and OutOfMemory come before anything is sent, and only on the rank
/// concerned: the others wait for it. After a CommunicationError the communicator has failed.
class Communicator {
 public:
  class Impl;  ///< Not part of the API.

  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] std::chrono::milliseconds timeout() const;

  /// Safe from any thread.
  [[nodiscard]] Stats stats() const;

  /// Identifies the rank's node: two ranks get the same number if they share one. Quantized
  /// gathers and reductions take two levels where there are several nodes and one has several
  /// ranks.
  [[nodiscard]] std::uint64_t node_of(int rank) const;

  /// Why calls on the device of `stream` cannot go by peer memory, or nothing if they can. All
  /// ranks get the same answer. Unless a collective has already run on that device, this call is
  /// collective, and blocks.
  [[nodiscard]] std::optional<std::string> peer_obstacle(Stream stream);

  // These are collective, and move all items together.

  Work all_gather(std::span<const GatherItem> items, Stream stream);
  Work broadcast(std::span<const BroadcastItem> items, int root, Stream stream);
  Work all_to_all(std::span<const AllToAllItem> items, Stream stream);
  /// It divides each input along dimension 0.
  Work reduce_scatter(std::span<const ReduceItem> items, ReduceOp op, Stream stream);
  /// Every rank ends with the same bits.
  Work all_reduce(std::span<const ReduceItem> items, ReduceOp op, Stream stream);
  /// The outputs are ignored except at the root.
  Work reduce(std::span<const ReduceItem> items, ReduceOp op, int root, Stream stream);

  Work all_gather(const GatherItem& item, Stream stream) { return all_gather({&item, 1}, stream); }
  Work broadcast(const BroadcastItem& item, int root, Stream stream) {
    return broadcast({&item, 1}, root, stream);
  }
  Work all_to_all(const AllToAllItem& item, Stream stream) {
    return all_to_all({&item, 1}, stream);
  }
  Work reduce_scatter(const ReduceItem& item, ReduceOp op, Stream stream) {
    return reduce_scatter({&item, 1}, op, stream);
  }
  Work all_reduce(const ReduceItem& item, ReduceOp op, Stream stream) {
    return all_reduce({&item, 1}, op, stream);
  }
  Work reduce(const ReduceItem& item, ReduceOp op, int root, Stream stream) {
    return reduce({&item, 1}, op, root, stream);
  }

  // These are collective, divide along dimension 0, and never quantize. `whole` and `sizes` are
  // ignored except at the root. `sizes` has every rank's length, or is empty where all are equal.

  Work gather(const ConstTensor& shard, const Tensor& whole, int root, Stream stream,
              std::span<const std::int64_t> sizes = {});
  Work scatter(const ConstTensor& whole, const Tensor& shard, int root, Stream stream,
               std::span<const std::int64_t> sizes = {});

  /// Collective. Later work on `stream` starts only once every rank's stream has reached the
  /// barrier.
  Work barrier(Stream stream);

  /// Collective, and blocks. Ranks of one `color` form a communicator with the same options, in the
  /// order of `key` and then of rank. A negative color joins none.
  std::optional<Communicator> split(int color, int key = 0);

  /// Not collective: it involves only the ranks named, and never quantizes. Transfers between two
  /// ranks match in order. A send may wait for its receive, so a rank that both sends and receives
  /// must do so in one call. Sender and receiver must make the call between the same two
  /// collectives; over NCCL, a mistake in that is not detected.
  Work send_receive(std::span<const SendItem> sends, std::span<const ReceiveItem> receives,
                    Stream stream);
  Work send(const ConstTensor& tensor, int to, Stream stream);
  Work receive(const Tensor& tensor, int from, Stream stream);

 private:
  explicit Communicator(std::unique_ptr<Impl> impl);

  [[nodiscard]] Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace fp8comm
