#include <gtest/gtest.h>

#include "src/collectives/gather_plan.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {
namespace {

using detail::Sharding;

Sharding evenly(detail::Index whole, int axis, int ranks, Scaling scaling) {
  Sharding item{{detail::Source::quantize, {scaling}}, whole, axis};
  for (int rank = 0; rank <= ranks; ++rank) item.bounds.push_back(whole[axis] * rank / ranks);
  return item;
}

TEST(LocalPlan, ALlamaBlockIsOneChunkOfHalfTheBytes) {
  std::vector<Sharding> items;
  std::int64_t elements = 0;
  for (const std::int64_t rows : {4096, 1024, 1024, 4096, 14336, 14336, 14336}) {
    items.push_back(evenly({1, 1, rows, 4096}, detail::kRowAxis, 8, Scaling::block));
    elements += rows * 4096;
  }
  const detail::GatherPlan plan = detail::plan_gather(items, 8, 256 << 20, true);
  ASSERT_EQ(plan.rounds.size(), 1);
  ASSERT_EQ(plan.rounds[0].chunks.size(), 1);
  EXPECT_TRUE(detail::GatherLayout(plan.rounds[0].chunks[0], 256 << 20).even);
  EXPECT_EQ(plan.workspace_bytes(), elements + elements / 32 + 8 * 16);
}

TEST(LocalPlan, WorkspaceIsBoundedAndEveryElementTravelsOnce) {
  Sampler sampler(0);
  for (int trial = 0; trial < 600; ++trial) {
    const std::size_t chunk = std::size_t{4096} << sampler.below(17);
    const int ranks = sampler.pick(std::array{1, 2, 3, 8, 61});
    detail::Index whole = {1, 1, 1, 1};
    while (detail::volume(whole) < std::int64_t{20} * static_cast<std::int64_t>(chunk)) {
      whole[sampler.below(4)] *= sampler.pick(std::array{2, 3, 31});
    }
    const Sharding item =
        evenly(whole, 1 + static_cast<int>(sampler.below(3)), ranks, sampler.pick(kScalings));
    SCOPED_TRACE(trial);
    const detail::GatherPlan plan = detail::plan_gather(std::span(&item, 1), ranks, chunk, true);
    EXPECT_LE(plan.workspace_bytes(), 2 * chunk + chunk / 16 + ranks * 33 * 1024);

    std::int64_t elements = 0;
    for (const detail::Round& round : plan.rounds) {
      for (const detail::Chunk& each : round.chunks) {
        for (const std::size_t offset : each.bytes) ASSERT_EQ(offset % 16, 0);
        for (const detail::Part& part : each.parts) elements += detail::volume(part.box.extent);
      }
    }
    EXPECT_EQ(elements, detail::volume(whole));
  }
}

}  // namespace
}  // namespace fp8comm::test
