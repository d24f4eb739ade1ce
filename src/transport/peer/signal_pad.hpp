#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>

#include "src/transport/peer/segment.hpp"

namespace fp8comm::detail::peer {

/// One batch of a stream's memory operations waits for all of them, and holds fewer than 256.
constexpr int kMostRanks = 128;

/// Rounds are counted modulo 2^32 from here, so that every run soon passes the wrap.
constexpr std::uint32_t kFirstEpoch = 0U - 16;

inline bool has_reached(std::uint32_t counter, std::uint32_t round) {
  return static_cast<std::int32_t>(counter - round) >= 0;
}

inline std::uint32_t load(std::uint32_t& word) { return std::atomic_ref(word).load(); }
inline void store(std::uint32_t& word, std::uint32_t value) { std::atomic_ref(word).store(value); }

/// What one rank tells the others. The first three are rounds.
struct RankSignals {
  alignas(128) std::uint32_t arrived;   ///< Its buffer is written. From its stream.
  alignas(128) std::uint32_t finished;  ///< It has read the others'. From its stream.
  alignas(128) std::uint32_t queued;    ///< Its thread has put the arrival on the stream.
  std::uint32_t present;
  pthread_mutex_t alive;  ///< Robust, so that the kernel marks it when its holder dies.
  std::uint32_t withdrawn;
  std::array<char, 250> withdrawal;
  // If it has failed the group.
  bool timed_out;
  std::array<char, 320> reason;
};

/// The signals of a group. They are in host memory, so that a thread can end a stream's wait with
/// a plain store, where a CUDA call might queue behind that very wait.
class SignalPad {
 public:
  struct Words {
    /// One more than the first rank to give up, whose signals has the reason. It is never cleared.
    alignas(128) std::uint32_t failed;
    std::array<RankSignals, kMostRanks> ranks;
  };
  static constexpr std::size_t kBytes = 2 << 16;
  static_assert(sizeof(Words) <= kBytes);

  /// On the first kBytes of the segment.
  SignalPad(std::shared_ptr<Segment> segment, int rank, int size);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Segment& segment() const { return *segment_; }
  [[nodiscard]] Words& words() const { return *reinterpret_cast<Words*>(segment_->data()); }
  [[nodiscard]] RankSignals& signals(int rank) const { return words().ranks[rank]; }

  // One thread calls both. In between, this rank is present.
  void enter() const;
  void leave() const;
  /// False once it has left, or died.
  [[nodiscard]] bool is_present(int rank) const;
  [[nodiscard]] bool is_anyone_present() const;

  /// This rank will queue no more rounds, which fails the group if another comes to wait for it.
  void withdraw(const std::exception& error) const;

  [[nodiscard]] bool has_failed() const { return load(words().failed) != 0; }
  /// Fails the group, unless a rank has. Safe from any thread.
  void fail(const std::exception& error) const;
  /// Throws the group's failure, which is the same on every rank.
  void check() const;

 private:
  std::shared_ptr<Segment> segment_;
  int rank_;
  int size_;
};

}  // namespace fp8comm::detail::peer
