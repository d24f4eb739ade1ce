#include "src/transport/threads.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>

#include "src/runtime/workspace.hpp"
#include "src/transport/mailbox.hpp"

namespace fp8comm::detail {
namespace {

/// What a rank lets the others read, and what it expects of them.
struct Contribution {
  const std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t total = 0;
  bool reduces = false;
  Stream stream;
};

/// Lets the ranks of a collective read each other's memory. Its first failure is thrown on every
/// rank.
class Rendezvous {
 public:
  Rendezvous(int size, std::chrono::milliseconds timeout)
      : contributions_(size), timeout_(timeout) {}

  /// Runs `read(contributions)` once every rank has given its own, and returns once all have read.
  template <class Read>
  void exchange(const Call& call, int rank, const Contribution& contribution, Read read) {
    std::unique_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    contributions_[rank] = contribution;
    const std::uint64_t opening = arrive();
    if (!changed_.wait_for(lock, timeout_,
                           [&] { return phase_ != opening || failure_ || gone_; })) {
      fail(std::make_exception_ptr(timed_out(call, timeout_)));
    } else if (phase_ == opening && gone_) {
      fail(std::make_exception_ptr(has_gone(call, *gone_)));
    }
    if (phase_ == opening) std::rethrow_exception(failure_);

    lock.unlock();
    std::exception_ptr error;
    try {
      read(contributions_);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) fail(error);
    // No timeout: all that is left is copying, and nobody may take away memory that is being read.
    const std::uint64_t closing = arrive();
    if (phase_ != closing) outcome_ = failure_;
    changed_.wait(lock, [&] { return phase_ != closing; });
    if (outcome_) std::rethrow_exception(outcome_);
  }

  void leave(int rank) {
    const std::scoped_lock lock(mutex_);
    gone_ = gone_.value_or(rank);
    changed_.notify_all();
  }

 private:
  std::uint64_t arrive() {
    if (++arrived_ < contributions_.size()) return phase_;
    arrived_ = 0;
    changed_.notify_all();
    return phase_++;
  }

  void fail(const std::exception_ptr& error) {
    if (!failure_) failure_ = error;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Contribution> contributions_;
  std::chrono::milliseconds timeout_;
  std::size_t arrived_ = 0;
  std::uint64_t phase_ = 0;
  std::optional<int> gone_;
  std::exception_ptr failure_;
  /// The failure at the end of the last exchange. A quick rank may since have failed the next one.
  std::exception_ptr outcome_;
};

/// What the ranks of a group share.
struct SharedState {
  SharedState(int size, std::chrono::milliseconds limit)
      : timeout(limit), rendezvous(size, limit), mailbox(limit) {}

  std::chrono::milliseconds timeout;
  Rendezvous rendezvous;
  Mailbox mailbox;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<SharedState> state, int rank, std::vector<std::uint64_t> nodes)
      : state_(std::move(state)), rank_(rank), nodes_(std::move(nodes)) {}
  ThreadTransport(const ThreadTransport&) = delete;
  ThreadTransport& operator=(const ThreadTransport&) = delete;
  ~ThreadTransport() override {
    state_->rendezvous.leave(rank_);
    state_->mailbox.leave(rank_);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const override { return nodes_; }
  [[nodiscard]] bool may_still_write() const override { return false; }

  Join all_gather(const Call& call, const std::byte* send, std::byte* receive,
                  std::size_t bytes_per_rank) override {
    return gather(call, send, receive, even_offsets(size(), bytes_per_rank));
  }

  Join all_gather_uneven(const Call& call, std::byte* buffer,
                         std::span<const std::size_t> offsets) override {
    return gather(call, buffer + offsets[rank_], buffer, offsets);
  }

  void all_reduce_max(const Call& call, std::int32_t* values, std::size_t count) override {
    const std::size_t bytes = count * sizeof *values;
    std::vector<std::int32_t> own(count);
    copy_bytes(own.data(), values, bytes, call.stream);
    synchronize(call.stream);
    std::vector<std::int32_t> most = own;
    const Contribution contribution{reinterpret_cast<const std::byte*>(own.data()), bytes, bytes,
                                    true};
    state_->rendezvous.exchange(
        call, rank_, contribution, [&](const std::vector<Contribution>& contributions) {
          for (int peer = 0; peer < size(); ++peer) {
            require_match(call, contribution, peer, contributions[peer], bytes);
            const auto* theirs = reinterpret_cast<const std::int32_t*>(contributions[peer].data);
            for (std::size_t i = 0; i < count; ++i) most[i] = std::max(most[i], theirs[i]);
          }
        });
    copy_bytes(values, most.data(), bytes, call.stream);
    synchronize(call.stream);
  }

  Join transfer(const Call& call, std::span<const PeerBuffer> sends,
                std::span<const PeerBuffer> receives) override {
    state_->mailbox.transfer(call, rank_, sends, receives);
    return {};
  }

  std::unique_ptr<Transport> split(const Call& call, std::span<const int> members,
                                   std::uint64_t node) override {
    struct Proposal {
      std::shared_ptr<SharedState> state;
      std::uint64_t node;
    };
    const auto count = static_cast<int>(members.size());
    const Proposal own{std::make_shared<SharedState>(count, state_->timeout), node};
    std::shared_ptr<SharedState> state;
    std::vector<std::uint64_t> nodes;
    state_->rendezvous.exchange(
        call, rank_, {reinterpret_cast<const std::byte*>(&own)},
        [&](const std::vector<Contribution>& contributions) {
          for (const int member : members) {
            const auto* theirs = reinterpret_cast<const Proposal*>(contributions[member].data);
            if (!state) state = theirs->state;
            nodes.push_back(theirs->node);
          }
        });
    if (!state) return nullptr;
    const int rank = rank_among(members);
    return std::make_unique<ThreadTransport>(std::move(state), rank, std::move(nodes));
  }

 private:
  Join gather(const Call& call, const std::byte* send, std::byte* receive,
              std::span<const std::size_t> offsets) {
    const auto bytes = [&](int rank) { return offsets[rank + 1] - offsets[rank]; };
    const Contribution contribution{send, bytes(rank_), offsets.back(), false, call.stream};
    synchronize(call.stream);
    state_->rendezvous.exchange(
        call, rank_, contribution, [&](const std::vector<Contribution>& contributions) {
          for (int peer = 0; peer < size(); ++peer) {
            require_match(call, contribution, peer, contributions[peer], bytes(peer));
          }
          for (int peer = 0; peer < size(); ++peer) {
            if (bytes(peer) == 0) continue;
            copy_between_devices(receive + offsets[peer], call.stream, contributions[peer].data,
                                 contributions[peer].stream, bytes(peer));
          }
          synchronize(call.stream);
        });
    return {};
  }

  void require_match(const Call& call, const Contribution& own, int peer,
                     const Contribution& theirs, std::size_t expected) const {
    const char* field = own.reduces != theirs.reduces ? "the scaling or the shards' sizes"
                        : own.total != theirs.total || theirs.bytes != expected
                            ? "the message's size, which follows from shapes and recipes"
                            : nullptr;
    if (field == nullptr) return;
    throw Mismatch(
        fmt::format("{}: rank {} and rank {} differ in {}", describe(call), rank_, peer, field));
  }

  std::shared_ptr<SharedState> state_;
  int rank_;
  std::vector<std::uint64_t> nodes_;
};

}  // namespace

std::vector<std::unique_ptr<Transport>> make_thread_transports(int size,
                                                               std::chrono::milliseconds timeout) {
  const auto state = std::make_shared<SharedState>(size, timeout);
  std::vector<std::unique_ptr<Transport>> transports;
  transports.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    transports.push_back(
        std::make_unique<ThreadTransport>(state, rank, std::vector<std::uint64_t>(size)));
  }
  return transports;
}

}  // namespace fp8comm::detail
