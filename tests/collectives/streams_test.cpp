#include "tests/collectives/gather_check.hpp"

namespace fp8comm::test {
namespace {

using namespace std::chrono_literals;

class Streams : public OnEachFabric {};
INSTANTIATE_TEST_SUITE_P(Ranks, Streams,
                         testing::Values(Fabric{Fabric::kMpi, true}, Fabric{Fabric::kNccl, true},
                                         Fabric{Fabric::kNccl, true, 0, true}),
                         testing::PrintToStringParamName());

TEST_P(Streams, StallDelaysTheGatherButNotItsInput) {
  const auto body = [](Communicator& communicator, Stream stream) {
    const std::int64_t rows = 15 * 20;
    const Bytes part = oracle::store(pattern(rows * 128), DType::bf16);
    const Buffer source(stream, part);
    const Buffer nans(stream, Bytes(part.size(), 0xFF));
    const Buffer shard(stream, part.size());
    const OwnStream reader(true);
    const Buffer whole(reader, part.size() * communicator.size());
    detail::synchronize(reader);
    GatherItem item{.recipe = Recipe{Scaling::tensor}};
    item.shard = ConstTensor{shard.data(), DType::bf16, {rows, 128}};
    item.whole = Tensor{whole.data(), DType::bf16, {rows * communicator.size(), 128}};

    stall(stream, 50ms);
    detail::copy_bytes(shard.data(), source.data(), part.size(), stream);
    const Work work = communicator.all_gather(item, stream);
    detail::copy_bytes(shard.data(), nans.data(), part.size(), stream);
    work.wait(reader);
    EXPECT_EQ(oracle::load(whole.read(), DType::bf16), pattern(rows * 128 * communicator.size()));
    EXPECT_TRUE(work.is_completed());
  };
  each_rank(body, kSmallChunk);
}

TEST_P(Streams, StallOfTheStreamDoesNotHoldTheHost) {
  if (GetParam().kind != Fabric::kNccl) GTEST_SKIP() << "MPI calls block by design";
  each_new_rank({30s}, [](Communicator& communicator, Stream stream) {
    std::vector<Gathering> gatherings;
    std::vector<GatherItem> items;
    for (int i = 0; i < 64; ++i) {
      const GatherCase c = pattern_case({24, 64}, communicator, {kScalings[i % kScalings.size()]});
      items.push_back(gatherings.emplace_back(c, communicator, stream).item);
    }
    Work work;
    // The first pass connects the ranks and fills the pools.
    for (int pass = 0; pass < 2; ++pass) {
      work.wait();
      stall(stream, 500ms);
      work = communicator.all_gather(items, stream);
    }
    EXPECT_FALSE(work.is_completed());
    {
      const Communicator destroyed = std::move(communicator);
    }
    work.wait();
    for (const Gathering& gathering : gatherings) gathering.check();
  });
}

}  // namespace
}  // namespace fp8comm::test
