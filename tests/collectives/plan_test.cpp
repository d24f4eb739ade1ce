#include <gtest/gtest.h>

#include <set>

#include "fp8comm/threads.hpp"
#include "src/communicator/call_cache.hpp"
#include "src/plan/planners.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {
namespace {

using detail::CallKey;
using detail::CallSpec;
using detail::Plan;
using detail::TensorSpec;

/// Adds a bf16 tensor that the ranks share as evenly as they can.
void add_evenly(CallSpec& call, detail::Index whole, int axis, int ranks, Scaling scaling) {
  TensorSpec item{{detail::Source::quantize, {scaling}}, whole, axis};
  for (int rank = 0; rank <= ranks; ++rank) item.bounds.push_back(whole[axis] * rank / ranks);
  item.input = {detail::input_of(call.items.size()), DType::bf16};
  item.output = {detail::output_of(call.items.size()), DType::bf16};
  call.items.push_back(item);
}

/// As rank 0, with eight ranks a node.
template <class Planner>
Plan plan_of(const CallSpec& call, int ranks, std::size_t chunk_bytes, Planner planner,
             bool has_links = false) {
  std::vector<std::uint64_t> nodes(ranks);
  for (int rank = 0; rank < ranks; ++rank) nodes[rank] = rank / 8;
  detail::PlanBuilder builder({.nodes = nodes, .chunk_bytes = chunk_bytes, .has_links = has_links});
  planner(builder);
  return std::move(builder).finish(call, 0);
}

Plan gather_plan(const CallSpec& call, int ranks, std::size_t chunk_bytes) {
  return plan_of(call, ranks, chunk_bytes, [&](auto& plan) { detail::plan_gather(plan, call); });
}

/// The pieces of every step of one kind.
template <class Kind>
std::vector<detail::Piece> pieces_of(const Plan& plan) {
  std::vector<detail::Piece> pieces;
  for (const detail::Phase& phase : plan.phases) {
    for (const detail::Chunk& chunk : phase.chunks) {
      for (const detail::Stage& stage : chunk.stages) {
        for (const detail::Step& step : stage.steps) {
          if (!std::holds_alternative<Kind>(step)) continue;
          for (const auto& planned : std::get<Kind>(step).pieces) pieces.push_back(planned.piece);
        }
      }
    }
  }
  return pieces;
}

std::int64_t elements_of(const std::vector<detail::Piece>& pieces) {
  std::int64_t elements = 0;
  for (const detail::Piece& piece : pieces)
    elements += detail::volume(piece.extent) * piece.senders;
  return elements;
}

TEST(LocalPlan, ALlamaBlockIsOneChunkOfHalfTheBytes) {
  CallSpec call;
  std::int64_t elements = 0;
  for (const std::int64_t rows : {4096, 1024, 1024, 4096, 14336, 14336, 14336}) {
    add_evenly(call, {1, 1, rows, 4096}, detail::kRowAxis, 8, Scaling::block);
    elements += rows * 4096;
  }
  const Plan plan = gather_plan(call, 8, 256 << 20);
  ASSERT_EQ(plan.phases.size(), 1);
  ASSERT_EQ(plan.phases[0].chunks.size(), 1);
  EXPECT_TRUE(std::holds_alternative<detail::transfer::AllGather>(
      plan.phases[0].chunks[0].stages.at(0).transfer));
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
    CallSpec call;
    const int axis = 1 + static_cast<int>(sampler.below(3));
    add_evenly(call, whole, axis, ranks, sampler.pick(kScalings));
    SCOPED_TRACE(trial);
    const Plan plan = gather_plan(call, ranks, chunk);
    EXPECT_LE(plan.workspace_bytes(), 2 * chunk + chunk / 16 + ranks * 33 * 1024);
    EXPECT_EQ(elements_of(pieces_of<detail::step::Unpack>(plan)), detail::volume(whole));

    for (const detail::GatherBatch& batch :
         detail::lay_out_gather(call.items, ranks, chunk, true)) {
      for (const detail::ChunkLayout& each : batch.chunks) {
        for (const std::size_t offset : each.bytes) ASSERT_EQ(offset % 16, 0);
      }
    }
  }
}

TEST(LocalPlan, ItsCastsDoNotGrowWithTheCountOfRanks) {
  for (const int ranks : {64, 4096}) {
    CallSpec call;
    for (int i = 0; i < 3; ++i)
      add_evenly(call, {1, 1, 4096, 512}, detail::kRowAxis, ranks, Scaling::block);
    EXPECT_EQ(pieces_of<detail::step::Unpack>(gather_plan(call, ranks, 256 << 20)).size(), 3);

    const auto packed = pieces_of<detail::step::Pack>(plan_of(
        call, ranks, 256 << 20, [&](auto& plan) { detail::plan_reduction(plan, call.items, {}); }));
    EXPECT_EQ(packed.size(), 3 * 7) << "one for each tensor and each other rank of the node";
    EXPECT_EQ(elements_of(packed), 3 * 4096 * 512 / 8 * 7);
  }
}

TEST(LocalPlan, OnLinksAGibibyteIsAPipelineInBoundedWorkspace) {
  constexpr std::size_t kChunk = 256 << 20;
  for (const int ranks : {16, 80, 1024}) {
    SCOPED_TRACE(ranks);
    CallSpec call;
    add_evenly(call, {1, 1, 5 * 1024, 100 * 1024}, detail::kRowAxis, ranks, Scaling::block);
    const Plan gather =
        plan_of(call, ranks, kChunk, [&](auto& plan) { detail::plan_gather(plan, call); }, true);
    const Plan sum = plan_of(
        call, ranks, kChunk, [&](auto& plan) { detail::plan_reduction(plan, call.items, {}); },
        true);
    for (const Plan* plan : {&gather, &sum}) {
      EXPECT_EQ(plan->chunks_in_flight, 3);
      EXPECT_LE(plan->phases.back().chunks.size(), 6);
    }
    const std::size_t grown = std::max(kChunk, kChunk / 1024 * 3 * ranks);
    EXPECT_LE(gather.workspace_bytes(), 2 * grown);
    EXPECT_LE(sum.workspace_bytes(), 6 * grown);
    const auto unpacked = pieces_of<detail::step::Unpack>(gather);
    EXPECT_EQ(elements_of(unpacked), detail::volume(call.items[0].whole));
    EXPECT_LE(unpacked.size(), 2 * 8 * gather.phases.back().chunks.size())
        << "one for each place in a node and each part of a slot";
  }
}

TEST(LocalPlan, AThousandRanksTakeLargerChunks) {
  CallSpec call;
  add_evenly(call, {1, 1, 16384, 131072}, detail::kRowAxis, 1024, Scaling::block);
  const Plan plan =
      plan_of(call, 1024, 256 << 20, [&](auto& built) { detail::plan_gather(built, call); }, true);
  EXPECT_EQ(plan.phases.back().chunks.size(), 8) << "of 264 KiB a rank";
}

TEST(LocalPlan, TwoRanksNeedALinkOnlyForUnequalSlices) {
  for (const std::int64_t rows : {4, 5}) {
    CallSpec call;
    add_evenly(call, {1, 1, rows, 128}, detail::kRowAxis, 2, Scaling::block);
    const Plan plan = plan_of(
        call, 2, 1 << 20, [&](auto& built) { detail::plan_reduction(built, call.items, {}); },
        true);
    EXPECT_EQ(plan.levels.any(), rows == 5);
  }
}

TEST(LocalPlan, ALinkHasJustThePeersThatItsMessagesNeed) {
  const std::vector<std::uint64_t> even = {7, 3, 3, 7, 5, 5};
  const std::vector<std::uint64_t> uneven = {7, 7, 7, 3, 5, 5};
  using Ranks = std::vector<int>;
  EXPECT_EQ(detail::Hierarchy(even).link_of(3, detail::Level::node).members, (Ranks{0, 3}));
  EXPECT_EQ(detail::Hierarchy(even).link_of(3, detail::Level::network).members, (Ranks{2, 3, 5}));
  EXPECT_EQ(detail::Hierarchy(uneven).link_of(2, detail::Level::network).peers, (Ranks{3, 4}));

  CallSpec call;
  add_evenly(call, {1, 1, 6, 128}, detail::kRowAxis, 6, Scaling::block);
  for (const auto& nodes : {even, uneven}) {
    for (int rank = 0; rank < 6; ++rank) {
      detail::PlanBuilder builder({rank, nodes, 1 << 20, 0, false, true});
      detail::plan_gather(builder, call);
      const Plan plan = std::move(builder).finish(call, 0);
      for (const int number : {0, 1}) {
        const detail::Stage& stage = plan.phases.at(0).chunks.at(0).stages.at(number);
        const auto& [sends, receives, relays] = std::get<detail::transfer::Sends>(stage.transfer);
        std::set<int> peers;
        for (const auto& list : {sends, receives}) {
          for (const auto& message : list) peers.insert(message.peer);
        }
        EXPECT_EQ(Ranks(peers.begin(), peers.end()),
                  detail::Hierarchy(nodes).link_of(rank, stage.level).peers);
      }
    }
  }
}

TEST(LocalPlan, AnAllReducesHalvesCrossTheNetworkOnALinkEachInBoundedWorkspace) {
  constexpr std::size_t kChunk = 256 << 20;
  CallSpec call;
  add_evenly(call, {1, 1, 5 * 1024, 100 * 1024}, detail::kRowAxis, 80, Scaling::block);
  const auto all_reduce = [&](auto& built) {
    detail::plan_reduction(built, call.items, {.shares_results = true});
  };
  const Plan plan = plan_of(call, 80, kChunk, all_reduce, true);
  using enum detail::Level;
  std::vector<detail::Level> levels;
  for (const detail::Stage& stage : plan.phases.at(0).chunks.at(0).stages) {
    if (stage.link != detail::Link::none) levels.push_back(stage.level);
  }
  EXPECT_EQ(levels, (std::vector{node, network, network_gathers, node}));
  EXPECT_EQ(plan.chunks_in_flight, 4);
  EXPECT_LE(plan.workspace_bytes(), 6 * kChunk);
}

TEST(LocalCallCache, ACallIsPreparedOnceUntilManyOthersDisplaceIt) {
  detail::CallCache cache(2);
  int prepared = 0;
  const auto find = [&](int number) {
    const int before = prepared;
    cache.find(CallKey(number), [&] {
      ++prepared;
      return detail::PreparedCall{};
    });
    return prepared == before;
  };
  EXPECT_FALSE(find(0));
  EXPECT_FALSE(find(1));
  for (int other = 2; other < 2000; ++other) {
    EXPECT_FALSE(find(other));
    ASSERT_TRUE(find(0)) << "it is in use";
  }
  EXPECT_FALSE(find(1));
}

TEST(LocalCallCache, ARepeatedCallTakesItsOwnPointersAndChecksThem) {
  std::vector<Communicator> group = make_thread_communicators(1);
  const auto gather = [&](const std::vector<float>& shard, float* whole) {
    group[0].all_gather(GatherItem{ConstTensor{shard.data(), DType::f32, {1, 2}},
                                   Tensor{whole, DType::f32, {1, 2}}, Recipe{}},
                        Stream::host());
  };
  std::vector<float> first(2);
  std::vector<float> second(2);
  gather({448, 1}, first.data());
  gather({2, 448}, second.data());
  EXPECT_EQ(first, (std::vector<float>{448, 1}));
  EXPECT_EQ(second, (std::vector<float>{2, 448}));
  EXPECT_THROW(gather({1, 1}, nullptr), InvalidArgument);
}

TEST(LocalCallCache, KeysDifferInAllButPointers) {
  float value = 0;
  const Tensor tensor{nullptr, DType::f32, {2, 3}};
  const std::vector<CallKey> keys = {
      CallKey(tensor, Shape{}),
      CallKey(Tensor{nullptr, DType::f32, {2}}, Shape{3}),
      CallKey(Tensor{nullptr, DType::f16, {2, 3}}, Shape{}),
      CallKey(tensor, std::optional(Recipe{})),
      CallKey(tensor, std::optional(Recipe{.scaling = Scaling::row})),
      CallKey(tensor, std::optional(Recipe{.dtype = DType::e5m2})),
      CallKey(tensor, std::optional(Recipe{.pow2 = true})),
      CallKey(tensor, std::optional(Recipe{.stochastic = true})),
      CallKey(tensor, std::optional(Recipe{.seed = 1}))};
  for (const CallKey& key : keys) EXPECT_EQ(std::ranges::count(keys, key), 1);
  EXPECT_TRUE(CallKey(Tensor{&value, DType::f32, {2, 3}}, Shape{}) == keys[0]);
}

}  // namespace
}  // namespace fp8comm::test
