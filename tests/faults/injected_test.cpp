// Faults put into a transport and an allocator, at each place where they can strike.

#include <cmath>
#include <thread>

#include "src/communicator/make_communicator.hpp"
#include "src/transport/threads.hpp"
#include "tests/collectives/gather_check.hpp"
#include "tests/faults/workload.hpp"

namespace fp8comm::test {
namespace {

using namespace std::chrono_literals;
using detail::Call;
using detail::Join;

struct Tamper {
  /// Sees what each transfer is about to send.
  std::function<void(std::span<std::byte>)> sending = [](std::span<std::byte>) {};
  /// Whether the next message is lost, as in an aborted transfer, which leaves the old bytes.
  std::function<bool()> loses = [] { return false; };
};

/// For one of two ranks.
class Tampered final : public detail::Transport {
 public:
  Tampered(std::unique_ptr<Transport> inner, Tamper tamper)
      : inner_(std::move(inner)), tamper_(std::move(tamper)) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] const std::vector<std::uint64_t>& nodes() const override { return inner_->nodes(); }
  [[nodiscard]] bool may_still_write() const override { return inner_->may_still_write(); }

  Join all_gather(const Call& call, const std::byte* send, std::byte* receive,
                  std::size_t bytes) override {
    return pass({const_cast<std::byte*>(send), bytes}, {receive + other() * bytes, bytes},
                [&] { return inner_->all_gather(call, send, receive, bytes); });
  }

  Join all_gather_uneven(const Call& call, std::byte* buffer,
                         std::span<const std::size_t> offsets) override {
    const auto part = [&](int of) {
      return std::span(buffer + offsets[of], buffer + offsets[of + 1]);
    };
    return pass(part(rank()), part(other()),
                [&] { return inner_->all_gather_uneven(call, buffer, offsets); });
  }

  void all_reduce_max(const Call& call, std::int32_t* values, std::size_t count) override {
    tamper_.sending({});
    inner_->all_reduce_max(call, values, count);
  }

  Join transfer(const Call& call, std::span<const detail::PeerBuffer> sends,
                std::span<const detail::PeerBuffer> receives) override {
    const auto first = [](std::span<const detail::PeerBuffer> list) {
      return list.empty() ? std::span<std::byte>() : std::span(list[0].data, list[0].bytes);
    };
    return pass(first(sends), first(receives),
                [&] { return inner_->transfer(call, sends, receives); });
  }

 private:
  [[nodiscard]] int other() const { return 1 - rank(); }

  Join pass(std::span<std::byte> sent, std::span<std::byte> received,
            const std::function<Join()>& transfer) const {
    tamper_.sending(sent);
    if (received.empty() || !tamper_.loses()) return transfer();
    const std::vector<std::byte> old(received.begin(), received.end());
    detail::wait_for(transfer());
    std::ranges::copy(old, received.begin());
    return {};
  }

  std::unique_ptr<Transport> inner_;
  Tamper tamper_;
};

/// Two ranks on the host, of which rank 1 is tampered with. Each is destroyed when it is done.
void with_tampering(const Options& options, const Tamper& tamper,
                    const std::function<void(Communicator&)>& body) {
  auto transports = detail::make_thread_transports(2, options.timeout);
  transports[1] = std::make_unique<Tampered>(std::move(transports[1]), tamper);
  const auto run = [&](int rank) {
    Communicator communicator = detail::make_communicator(std::move(transports[rank]), options);
    body(communicator);
  };
  const std::jthread other(run, 1);
  run(0);
}

TEST(LocalInjected, ATransferThatThrowsFailsBothRanksForGood) {
  int failing = 0;
  for (bool struck = true; struck;) {
    SCOPED_TRACE("transfer " + std::to_string(++failing));
    int transfers = 0;
    const auto tamper = [&](std::span<std::byte>) {
      if (++transfers == failing) throw std::runtime_error("the link is down");
    };
    std::array<std::string, 2> errors;
    with_tampering({30s}, {tamper}, [&](Communicator& communicator) {
      Workload workload(communicator, Stream::host());
      std::string& first = errors[communicator.rank()];
      try {
        for (int call = 0; call < Workload::kCalls; ++call) workload.call(call).wait();
        return workload.check();
      } catch (const CommunicationError& error) {
        first = error.what();
      }
      for (int call = 0; call < Workload::kCalls; ++call)
        EXPECT_TRUE(throws<CommunicationError>(first, [&] { workload.call(call); }));
    });
    struck = transfers >= failing;
    EXPECT_EQ(errors[0].find("rank 1 has destroyed") != std::string::npos, struck) << errors[0];
    EXPECT_EQ(errors[1].ends_with(": the link is down"), struck) << errors[1];
    EXPECT_EQ(errors[1].find(" #") != std::string::npos, struck) << errors[1];
  }
  EXPECT_GT(failing, Workload::kCalls);
}

TEST(LocalInjected, AnyFlippedBitOfAHeaderGivesNanAndAnError) {
  for (int bit = 0; bit < 128; ++bit) {
    const auto flip = [&](std::span<std::byte> sent) { sent[bit / 8] ^= std::byte{1} << bit % 8; };
    with_tampering({30s}, {flip}, [](Communicator& communicator) {
      const Gathering gathering(pattern_case({4, 128}, communicator), communicator, Stream::host());
      EXPECT_TRUE(throws<Mismatch>("and rank 1 differ in", [&] {
        communicator.all_gather(gathering.item, Stream::host());
      }));
      EXPECT_TRUE(std::isnan(gathering.values().back()));
    });
  }
}

TEST(LocalInjected, NoEarlierMessageOfACallPassesForALostOne) {
  // Deterministic, so that no earlier communicator's message is in the workspace.
  const Options options{.timeout = 30s, .chunk_bytes = 4096, .deterministic = true};
  for (const int scaled_call : {0, 1, 2, 3, 5}) {
    int lost = 0;
    for (bool struck = true; struck;) {
      SCOPED_TRACE(testing::Message() << "call " << scaled_call << ", message " << ++lost);
      int messages = 0;
      bool noticed = false;
      const Tamper tamper{.loses = [&] { return ++messages == lost; }};
      with_tampering(options, tamper, [&](Communicator& communicator) {
        try {
          Workload(communicator, Stream::host(), 256).call(scaled_call, Recipe{Scaling::block});
        } catch (const Mismatch&) {
          if (communicator.rank() == 1) noticed = true;
        }
      });
      struck = messages >= lost;
      EXPECT_EQ(noticed, struck);
    }
    EXPECT_GT(lost, 3) << "no buffer was used twice";
  }
}

TEST(LocalInjected, TheCheckCatchesAnotherVersion) {
  // A version's hash and text open the first message of the check, in every version.
  const auto age = [](std::span<std::byte> sent) {
    sent[0] ^= std::byte{1};
    std::ranges::copy(std::as_bytes(std::span("0.0.0")), sent.begin() + 8);
  };
  const auto allocator = std::make_shared<CountingAllocator>();
  with_tampering(
      {.timeout = 30s, .allocator = allocator, .check = true}, {age},
      [](Communicator& communicator) {
        EXPECT_TRUE(throws<Mismatch>(
            "rank 0 and rank 1 differ in the library's version: " FP8COMM_VERSION " against 0.0.0",
            [&] { communicator.barrier(Stream::host()); }));
        EXPECT_EQ(communicator.stats().wire_bytes, 0);
      });
  EXPECT_EQ(allocator->calls, 2);
  EXPECT_EQ(allocator->held, 0);
}

class Exhaustion : public OnEachFabric {};
INSTANTIATE_TEST_SUITE_P(Local, Exhaustion, testing::ValuesIn(thread_fabrics()),
                         testing::PrintToStringParamName());

TEST_P(Exhaustion, AnyAllocationMayFailAndItsCallBeMadeAgain) {
  const auto allocator = std::make_shared<CountingAllocator>();
  std::atomic<int> refusals = 0;
  const auto retry = [&](auto step) {
    try {
      step();
    } catch (const OutOfMemory&) {
      ++refusals;
      step();
    }
  };
  int rounds = 0;
  each_new_rank({.timeout = 30s, .allocator = allocator},
                [&](Communicator& communicator, Stream stream) {
                  // One allocation of one rank fails in each round, until there is no later one.
                  for (int failing = 1;; ++failing) {
                    if (communicator.rank() == 0) {
                      allocator->calls = 0;
                      allocator->failing = rounds = failing;
                    }
                    barrier();
                    {
                      std::optional<Workload> workload;
                      retry([&] { workload.emplace(communicator, stream); });
                      for (int call = 0; call < Workload::kCalls; ++call)
                        retry([&] { workload->call(call).wait(); });
                      workload->check();
                    }
                    barrier();
                    EXPECT_EQ(allocator->held, 0);
                    const bool struck = allocator->calls >= failing;
                    barrier();
                    if (!struck) return;
                  }
                });
  EXPECT_EQ(refusals, rounds - 1);
  EXPECT_GT(rounds, Workload::kCalls);
}

}  // namespace
}  // namespace fp8comm::test
