// NCCL's watchdog without a GPU, and so under the sanitizers: this program's events are flags.

#include "src/transport/watchdog.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <vector>

namespace fp8comm::detail {

void gpu::set_device(int /*device*/) {}

bool gpu::is_done(const Event& event) { return *static_cast<std::atomic<bool>*>(event.get()); }

namespace {

using namespace std::chrono_literals;

constexpr Call kCall{"all_gather", 7};

auto mark(bool done) { return std::make_shared<std::atomic<bool>>(done); }

class LocalWatchdog : public testing::Test {
 protected:
  Watchdog::Hooks hooks(std::function<void(const Call&)> probe = [](const Call&) {}) {
    return {std::move(probe), [this] { ++releases; }};
  }

  static std::string failure_of(const Watchdog& watchdog) {
    try {
      watchdog.check();
    } catch (const std::exception& error) {
      return error.what();
    }
    return "";
  }

  std::atomic<int> releases = 0;
};

TEST_F(LocalWatchdog, TheClockStartsWhenTheStreamReachesTheTransfer) {
  Watchdog watchdog(0, 20ms, hooks());
  const auto start = mark(false);
  watchdog.watch(kCall, start, mark(false));
  std::this_thread::sleep_for(200ms);
  EXPECT_EQ(failure_of(watchdog), "");
  *start = true;
  watchdog.drain();
  EXPECT_TRUE(failure_of(watchdog).starts_with("all_gather #7 timed out after"));
  EXPECT_EQ(releases, 1);
}

TEST_F(LocalWatchdog, AnExceptionInItsThreadReachesTheCaller) {
  Watchdog watchdog(0, 30s, hooks([](const Call&) { throw std::bad_alloc(); }));
  watchdog.watch(kCall, mark(true), mark(false));
  watchdog.drain();
  EXPECT_THROW(watchdog.check(), std::bad_alloc);
  EXPECT_EQ(releases, 1);
}

TEST_F(LocalWatchdog, TheTransportsErrorGainsTheTimeWaited) {
  Watchdog watchdog(0, 30s, hooks([](const Call&) { throw CommunicationError("lost"); }));
  watchdog.watch(kCall, mark(true), mark(false));
  watchdog.drain();
  EXPECT_TRUE(failure_of(watchdog).starts_with("lost (after "));
}

TEST_F(LocalWatchdog, ThreadsWatchCheckAndFailAtOnce) {
  Watchdog watchdog(0, 30s, hooks());
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int call = 0; call < 500; ++call) {
        const auto end = mark(false);
        watchdog.watch(kCall, mark(true), end);
        *end = true;
        EXPECT_LE(failure_of(watchdog).size(), 4);
      }
      watchdog.drain();
      watchdog.fail(std::make_exception_ptr(std::runtime_error("lost")));
      watchdog.drain();
    });
  }
  threads.clear();
  EXPECT_EQ(failure_of(watchdog), "lost");
  EXPECT_EQ(releases, 1);
}

}  // namespace
}  // namespace fp8comm::detail
