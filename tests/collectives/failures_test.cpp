#include <cmath>
#include <cstdlib>

#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

using namespace std::chrono_literals;

class Failures : public OnEachFabric {
 protected:
  /// Rank 0 gathers `usual` as `odd` instead. Messages are of one size, so only headers can tell.
  static void expect_mismatch(const Recipe& odd, const Shape& odd_shard, const std::string& field) {
    if (GetParam().size() == 1) GTEST_SKIP() << "it takes two ranks to disagree";
    each_new_rank({30s}, [&](Communicator& communicator, Stream stream) {
      const bool first = communicator.rank() == 0;
      Shape shape = first ? odd_shard : Shape{2, 256};
      shape[0] *= communicator.size();
      const Gathering gathering(pattern_case(shape, communicator, first ? odd : Recipe{}),
                                communicator, stream);
      const auto gather = [&] { communicator.all_gather(gathering.item, stream).wait(); };
      const std::string own = "all_gather #1: rank " + std::to_string(communicator.rank());
      EXPECT_TRUE(throws<Mismatch>(first ? field : "and rank 0 differ in " + field, gather));
      EXPECT_TRUE(throws<Mismatch>(own, gather));
      EXPECT_TRUE(std::isnan(first ? gathering.values().back() : gathering.values().front()));
      barrier();
    });
  }
};
FP8COMM_ON_EACH_FABRIC(Failures);

TEST_P(Failures, RanksDisagreeOnTheDtype) {
  expect_mismatch({Scaling::block, DType::e5m2}, {2, 256}, "the recipe's dtype");
}

TEST_P(Failures, RanksDisagreeOnTheScaling) {
  expect_mismatch({Scaling::mx}, {2, 256}, "the recipe's scaling");
}

TEST_P(Failures, RanksDisagreeOnTheShape) { expect_mismatch({}, {4, 128}, "a shape"); }

TEST_P(Failures, ARefusedCallLeavesTheCommunicatorUsable) {
  each_rank([](Communicator& communicator, Stream stream) {
    const int size = communicator.size();
    const Gathering good(pattern_case({2 * size, 16}, communicator), communicator, stream);
    const Tensor whole = std::get<Tensor>(good.item.whole);
    const auto refuses = [&](const std::string& text, auto spoil) {
      GatherItem item = good.item;
      spoil(item);
      EXPECT_TRUE(throws<InvalidArgument>(text, [&] { communicator.all_gather(item, stream); }));
    };
    // One rank alone errs, so anything that it sent would derail the others.
    if (communicator.rank() == 0) {
      refuses("all_gather: dim is 2", [](GatherItem& item) { item.dim = 2; });
      refuses("one for each", [](GatherItem& item) { item.sizes.push_back(0); });
      refuses("add up to", [](GatherItem& item) { item.sizes[0] = -1; });
      refuses("add up to", [](GatherItem& item) { item.sizes.back() = INT64_MAX; });
      refuses("shape [3, 16]", [](GatherItem& item) { std::get<0>(item.shard).shape[0] = 3; });
      refuses("shard is null", [](GatherItem& item) { std::get<0>(item.shard).data = nullptr; });
      refuses("no dimensions", [](GatherItem& item) { std::get<0>(item.whole).shape.clear(); });
      refuses("casts take", [](GatherItem& item) { std::get<0>(item.whole).dtype = DType::u8; });
      refuses("overlaps", [&](GatherItem& item) {
        std::get<0>(item.shard).data = static_cast<std::byte*>(whole.data) + 2;
      });
      refuses("without a recipe", [](GatherItem& item) {
        item.recipe.reset();
        std::get<0>(item.shard).dtype = DType::f16;
      });
      refuses("its own recipe", [&](GatherItem& item) {
        item.whole = ScaledTensor{whole.data, whole.data, whole.shape};
      });
    }
    communicator.all_gather(good.item, stream);
    good.check();
  });
}

TEST_P(Failures, ScaledShardsWhoseGroupsDoNotLineUp) {
  if (GetParam().size() == 1) GTEST_SKIP() << "it takes two ranks to cut a group";
  each_rank([](Communicator& communicator, Stream stream) {
    for (const Scaling scaling : {Scaling::tensor, Scaling::tile}) {
      GatherCase c = pattern_case({24, 16}, communicator, {scaling});
      c.form = Form::scaled;
      EXPECT_TRUE(throws<InvalidArgument>("do not line up",
                                          [&] { check_gather(c, communicator, stream); }));
    }
  });
}

TEST_P(Failures, StallOfAPeerEndsInATimeout) {
  if (GetParam().size() != 2) GTEST_SKIP() << "it is written for two ranks";
  // The timeout bounds creation too, which takes NCCL a while.
  const auto timeout = GetParam().kind == Fabric::kNccl ? 6000ms : 1000ms;
  each_new_rank({timeout}, [](Communicator& communicator, Stream stream) {
    const Gathering gathering(pattern_case({4, 16}, communicator), communicator, stream);
    const auto gather = [&] { communicator.all_gather(gathering.item, stream).wait(); };
    gather();
    if (communicator.rank() == 0) {
      EXPECT_TRUE(throws<Timeout>("all_gather #2 timed out after", gather));
      EXPECT_TRUE(throws<Timeout>("all_gather #2 timed out after", gather));
      detail::synchronize(stream);
    }
    barrier();
  });
}

TEST(LocalCommunicator, RefusesBadOptions) {
  EXPECT_TRUE(throws<InvalidArgument>("size is 0", [] { make_thread_communicators(0); }));
  EXPECT_TRUE(throws<InvalidArgument>("timeout is 0", [] { make_thread_communicators(1, {0s}); }));
  EXPECT_TRUE(
      throws<InvalidArgument>("chunk_bytes is 1;", [] { make_thread_communicators(1, {1s, 1}); }));
  setenv("FP8COMM_CHUNK_BYTES", "lots", 1);
  EXPECT_TRUE(throws<InvalidArgument>("FP8COMM_CHUNK_BYTES is 'lots'",
                                      [] { make_thread_communicators(1); }));
  unsetenv("FP8COMM_CHUNK_BYTES");
}

}  // namespace
}  // namespace fp8comm::test
