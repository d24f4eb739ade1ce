#include <thread>

#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

TEST(LocalThreads, MessagesOfDifferentSizesAreNotCopied) {
  std::vector<Communicator> ranks = make_thread_communicators(2);
  const auto gather = [&](int rank) {
    EXPECT_TRUE(throws<Mismatch>("differ in the message's size", [&] {
      check_gather(pattern_case({2, rank == 0 ? 100 : 200}, ranks[rank]), ranks[rank],
                   Stream::host());
    }));
  };
  const std::jthread other(gather, 1);
  gather(0);
}

TEST(LocalThreads, APeerThatHasGoneIsNamedAtOnce) {
  std::vector<Communicator> ranks = make_thread_communicators(2);
  ranks.pop_back();
  EXPECT_TRUE(throws<CommunicationError>("rank 1 has destroyed its communicator", [&] {
    check_gather(pattern_case({2, 16}, ranks[0]), ranks[0], Stream::host());
  }));
}

TEST(LocalThreads, APeerThatHasGoneEndsAReceive) {
  std::vector<Communicator> ranks = make_thread_communicators(2);
  ranks.pop_back();
  float value = 0;
  const Tensor tensor{&value, DType::f32, {}};
  EXPECT_TRUE(throws<CommunicationError>("rank 1 has destroyed",
                                         [&] { ranks[0].receive(tensor, 1, Stream::host()); }));
}

}  // namespace
}  // namespace fp8comm::test
