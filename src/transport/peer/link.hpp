#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <span>
#include <vector>

#include "kernels/poison.hpp"
#include "src/runtime/gpu.hpp"
#include "src/transport/peer/peer_watchdog.hpp"

namespace fp8comm::detail::peer {

/// Every rank's two buffers, end to end, as this rank's device addresses them.
struct Buffers {
  int device = -1;
  std::size_t capacity = 0;  ///< The bytes of one buffer.
  std::vector<std::byte*> starts;
  // These own the memory on a GPU. On the host, the buffers are in the signal pad's segment.
  std::shared_ptr<std::byte> own;
  std::vector<std::shared_ptr<std::byte>> imported;
  std::vector<int> threads;  ///< The other ranks of this process.
};

/// One rank's access to the others' memory, in rounds. In each round, every rank writes its own
/// buffer, passes a barrier, and then reads the others' buffers. Rounds use two buffers by turns,
/// so a rank may write the next round's while it reads, but must queue all reads before its next
/// barrier.
///
/// docs/peer.md says why that is sound. Streams belong to the link's device, which must be current.
class Link {
 public:
  Link(SignalPad pad, Buffers buffers, std::chrono::milliseconds timeout, AbortFlag aborted);
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  /// Waits for its own calls, and for the others' reads.
  ~Link();

  [[nodiscard]] const SignalPad& signal_pad() const { return pad_; }
  [[nodiscard]] int device() const { return buffers_.device; }
  [[nodiscard]] std::size_t capacity() const { return buffers_.capacity; }
  /// It holds for the rounds that follow.
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  /// Backs the first `bytes` of its own buffers with memory, or throws OutOfMemory.
  void reserve(std::size_t bytes);

  /// This rank's buffer of the next round, for work on `stream`.
  std::byte* next_buffer(Stream stream);

  /// Orders the call's stream after every rank's writes of that round, and returns all their
  /// buffers.
  std::span<std::byte* const> barrier(const Call& call);

  /// Queue it after a call's last read. If the group has failed by then, the outputs become NaN.
  void poison_on_failure(std::span<const OutputRegion> outputs, Stream stream);

  /// `done` follows the call that has just been queued. A later call on another stream waits for
  /// it.
  void end_call(const gpu::Event& done);

  /// Blocks until all calls have ended.
  void drain() const;

 private:
  void await(const Call& call, const std::vector<int>& ranks,
             std::uint32_t RankSignals::* counter) const;
  void await_readers() const;

  SignalPad pad_;
  Buffers buffers_;
  std::chrono::milliseconds timeout_;
  SignalPad::Words* words_;  ///< As the device addresses them.
  std::vector<int> others_;
  std::vector<std::uint32_t*> arrivals_;  ///< The other ranks' counters `arrived`.
  std::array<std::vector<std::byte*>, 2> tables_;
  std::size_t reserved_ = 0;
  std::uint32_t round_ = kInitialRound;
  bool in_call_ = false;
  std::uint64_t last_stream_ = 0;
  gpu::Event last_call_;
  std::unique_ptr<PeerWatchdog> watchdog_;
};

/// Frees the buffers of destroyed links that no rank has mapped any more.
void free_retired();

}  // namespace fp8comm::detail::peer
