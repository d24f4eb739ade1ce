#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "fp8comm/items.hpp"
#include "fp8comm/stream.hpp"
#include "src/transport/call.hpp"

namespace fp8comm::detail {

/// What starting a transfer returns. Calling it orders the call's stream after the transfer. It is
/// empty where the stream is ordered already.
using Join = std::function<void()>;

inline void wait_for(const Join& join) {
  if (join) join();
}

/// A number that is equal for the processes of one machine.
std::uint64_t node_id();

/// The offsets of `size` parts of equal length, and their end.
std::vector<std::size_t> even_offsets(int size, std::size_t bytes_per_rank);

/// Bytes to send to another rank, or to receive from it. It is never empty.
struct PeerBuffer {
  std::byte* data;
  std::size_t bytes;
  int peer;
};

/// A reduction of one dense tensor: an all-reduce, a reduce-scatter, or a reduction to a root.
struct Reduction {
  enum Kind : std::uint8_t { kAll, kScatter, kRoot };

  Kind kind;
  const void* send;
  void* receive;
  std::size_t count;  ///< The count of elements to receive.
  DType dtype;
  ReduceOp op;
  int root;
};

/// The ranks of one level's link, as ranks of the group and in order.
struct LinkRanks {
  std::vector<int> members;  ///< This rank is one of them.
  std::vector<int> peers;    ///< The members with which this rank exchanges messages.

  /// A member's rank within the link.
  [[nodiscard]] int place_of(int rank) const;
};

/// Moves bytes among ranks. A transfer starts after what is queued on the call's stream, and a
/// group of one rank makes none. Gathers and all_reduce_max() are never empty as a whole, and a
/// gather's counts and offsets are multiples of 16 bytes.
class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  /// Every rank's node_id().
  [[nodiscard]] virtual const std::vector<std::uint64_t>& nodes() const = 0;
  [[nodiscard]] int size() const { return static_cast<int>(nodes().size()); }

  /// Throws Unsupported if the call's device is not one that this transport serves.
  virtual void accept(const Call& /*call*/) const {}

  /// Whether a transfer on a CUDA stream returns without waiting for the stream.
  [[nodiscard]] virtual bool queues_transfers() const { return can_be_captured(); }

  /// Whether a CUDA graph can capture its transfers.
  [[nodiscard]] virtual bool can_be_captured() const { return false; }

  /// A stream that it accepts, for calls that bring none.
  [[nodiscard]] virtual Stream own_stream() const { return Stream::host(); }

  /// Throws a failure that came to light after its call had returned. Safe from any thread.
  virtual void check() const {}

  // Where a framework owns the transport, these tell the waits of peer memory its present timeout,
  // and whether it has aborted the group.
  [[nodiscard]] virtual std::optional<std::chrono::milliseconds> owners_timeout(
      Stream /*stream*/) const {
    return {};
  }
  [[nodiscard]] virtual AbortFlag abort_flag() const { return nullptr; }

  /// Whether a transfer that has failed, or was never joined, may yet write to its buffers.
  [[nodiscard]] virtual bool may_still_write() const { return true; }

  /// Blocks until every transfer has ended, or one has failed.
  virtual void drain() noexcept {}

  /// `send` is this rank's part of `receive`, or lies apart from it.
  [[nodiscard]] virtual Join all_gather(const Call& call, const std::byte* send, std::byte* receive,
                                        std::size_t bytes_per_rank) = 0;

  /// In place. Rank r holds the bytes from offsets[r] to offsets[r + 1].
  [[nodiscard]] virtual Join all_gather_uneven(const Call& call, std::byte* buffer,
                                               std::span<const std::size_t> offsets) = 0;

  /// In place, and ordered on the call's stream.
  virtual void all_reduce_max(const Call& call, std::int32_t* values, std::size_t count) = 0;

  /// Rank r gets the bytes of `send` from send_offsets[r] to send_offsets[r + 1], and its own land
  /// likewise in `receive`. Any part may be empty, or all. By default it is a transfer().
  [[nodiscard]] virtual Join all_to_all(const Call& call, const std::byte* send,
                                        std::span<const std::size_t> send_offsets,
                                        std::byte* receive,
                                        std::span<const std::size_t> receive_offsets);

  /// `bytes` is never zero. By default it is a transfer().
  [[nodiscard]] virtual Join broadcast(const Call& call, std::byte* buffer, std::size_t bytes,
                                       int root);

  /// Involves only the peers named. By default it throws Unsupported, as split() does.
  [[nodiscard]] virtual Join transfer(const Call& call, std::span<const PeerBuffer> sends,
                                      std::span<const PeerBuffer> receives);

  /// Whether transfer() and all_to_all() take calls on `stream` whose level is not the group. They
  /// still name ranks of the group then, and only those of the level's link have data.
  [[nodiscard]] virtual bool has_links(Stream /*stream*/) const { return true; }

  /// Collective over the whole group, and may block. It precedes the first transfer of the call's
  /// level on its kind of device. By default a link needs nothing of its own.
  virtual void connect_link(const Call& /*call*/, const LinkRanks& /*ranks*/) {}

  /// Whether reduce() takes this dtype and op. The library does all other reductions with its own
  /// kernels.
  [[nodiscard]] virtual bool reduces(DType /*dtype*/, ReduceOp /*op*/) const { return false; }
  /// Ordered on the call's stream.
  virtual void reduce(const Call& call, std::span<const Reduction> reductions);

  /// Collective. `members` are the result's ranks in order, or none for a null result. `node` is
  /// this rank's entry in its nodes().
  [[nodiscard]] virtual std::unique_ptr<Transport> split(const Call& call,
                                                         std::span<const int> members,
                                                         std::uint64_t node);

 protected:
  /// This rank's place in the result of a split().
  [[nodiscard]] int rank_among(std::span<const int> members) const;
};

/// Exchanges a few bytes with each peer. NCCL connects two ranks at their first message, and must
/// not do so while a transfer of another link is waiting for one of them.
void greet(Transport& transport, const Call& call, std::span<const int> peers);

/// Gathers a few host bytes from each rank, and waits for them.
void share(Transport& transport, const Call& call, std::span<const std::byte> own,
           std::span<std::byte> all);

template <class Value>
std::vector<Value> share(Transport& transport, const Call& call, const Value& own) {
  std::vector<Value> all(transport.size());
  share(transport, call, std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
  return all;
}

}  // namespace fp8comm::detail
