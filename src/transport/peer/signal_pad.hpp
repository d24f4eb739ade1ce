#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "src/transport/peer/segment.hpp"

namespace fp8comm::detail::peer {

/// One batch of a stream's memory operations must wait for every rank, and holds fewer than 256.
constexpr int kMostRanks = 128;

/// Rounds are counted modulo 2^32 from here, so that every run soon passes the wrap.
constexpr std::uint32_t kInitialRound = 0U - 16;

inline bool has_reached(std::uint32_t counter, std::uint32_t round) {
  return static_cast<std::int32_t>(counter - round) >= 0;
}

inline std::uint32_t load(std::uint32_t& word) { return std::atomic_ref(word).load(); }
inline void store(std::uint32_t& word, std::uint32_t value) { std::atomic_ref(word).store(value); }

/// What one rank tells the others. The first three hold the number of the last round in which:
struct RankSignals {
  alignas(128) std::uint32_t arrived;   ///< Its stream has written its buffer.
  alignas(128) std::uint32_t finished;  ///< Its stream has read the others' buffers.
  alignas(128) std::uint32_t queued;    ///< Its thread has queued the store of `arrived`.
  std::uint32_t present;
  /// Held while it is present. The operating system marks this robust mutex when its holder dies.
  pthread_mutex_t alive;
  // Set by withdraw(): a flag, and the message of the error.
  std::uint32_t withdrawn;
  std::array<char, 250> withdrawal;
  // Set by fail().
  bool timed_out;
  std::array<char, 320> reason;
};

/// The signals that the ranks of a node exchange, in memory that they share. That is host memory,
/// so that a thread can end a stream's wait with a plain store, where a CUDA call might queue
/// behind that very wait.
class SignalPad {
 public:
  struct Words {
    /// Zero, or one more than the first rank that failed the group, whose signals have the reason.
    /// It is never cleared.
    alignas(128) std::uint32_t failed;
    std::array<RankSignals, kMostRanks> ranks;
  };
  static constexpr std::size_t kBytes = 2 << 16;
  static_assert(sizeof(Words) <= kBytes);

  /// It takes the first kBytes of the segment. `node` and `own` are ranks of the whole group, and
  /// all other ranks here are places in `node`.
  SignalPad(std::shared_ptr<Segment> segment, int own, std::vector<int> node);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(node_.size()); }
  /// The rank that errors name.
  [[nodiscard]] int in_group(int rank) const { return node_[rank]; }
  [[nodiscard]] Segment& segment() const { return *segment_; }
  [[nodiscard]] Words& words() const { return *reinterpret_cast<Words*>(segment_->data()); }
  [[nodiscard]] RankSignals& signals(int rank) const { return words().ranks[rank]; }

  // One thread calls both. In between, this rank is present.
  void enter() const;
  void leave() const;
  /// False once it has left, or died.
  [[nodiscard]] bool is_present(int rank) const;
  [[nodiscard]] bool is_anyone_present() const;

  /// Says that this rank will queue no more rounds. The group fails only if another rank then waits
  /// for it.
  void withdraw(const std::exception& error) const;

  [[nodiscard]] bool has_failed() const { return load(words().failed) != 0; }
  /// Fails the group, unless a rank already has. Safe from any thread.
  void fail(const std::exception& error) const;
  /// Throws the group's failure, which is the same on every rank.
  void check() const;

 private:
  std::shared_ptr<Segment> segment_;
  std::vector<int> node_;
  int rank_;
};

}  // namespace fp8comm::detail::peer
