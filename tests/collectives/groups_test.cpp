#include <cstdlib>
#include <thread>

#include "tests/collectives/gather_check.hpp"
#include "tests/collectives/reduce_check.hpp"

namespace fp8comm::test {
namespace {

using namespace std::chrono_literals;

class Groups : public OnEachFabric {
 protected:
  using Call = std::function<void(Communicator&, Stream, bool odd)>;

  /// The last rank is the odd one.
  static void expect_caught(const std::string& difference, const Call& call) {
    if (GetParam().size() == 1 || GetParam().size() > 3)
      GTEST_SKIP() << "it is written for two or three ranks";
    each_new_rank({.timeout = 30s, .check = true}, [&](Communicator& communicator, Stream stream) {
      const int last = communicator.size() - 1;
      check_gather(pattern_case({6, 16}, communicator), communicator, stream);
      const std::uint64_t before = communicator.stats().wire_bytes;
      EXPECT_TRUE(throws<Mismatch>(
          "#2: rank 0 and rank " + std::to_string(last) + " differ in " + difference,
          [&] { call(communicator, stream, communicator.rank() == last); }));
      EXPECT_EQ(communicator.stats().wire_bytes, before);
    });
  }

  static void all_reduce(Communicator& communicator, Stream stream, std::int64_t count,
                         Recipe recipe) {
    run_reduction(reduce_case(communicator, {count}, recipe, [&](int) { return pattern(count); }),
                  Kind::all, ReduceOp::sum, communicator, stream);
  }
};
FP8COMM_ON_EACH_FABRIC(Groups);

TEST_P(Groups, TheCheckCatchesAShape) {
  expect_caught("the shape: [100] against [200]",
                [](Communicator& communicator, Stream stream, bool odd) {
                  all_reduce(communicator, stream, odd ? 200 : 100, {});
                });
}

TEST_P(Groups, TheCheckCatchesADtype) {
  expect_caught(
      "the dtype: e4m3fn against e5m2", [](Communicator& communicator, Stream stream, bool odd) {
        check_gather(pattern_case({6, 16}, communicator, {Scaling::block, kCodeTypes[odd ? 1 : 0]}),
                     communicator, stream);
      });
}

TEST_P(Groups, TheCheckCatchesAScaling) {
  expect_caught("the recipe's scaling: block against mx",
                [](Communicator& communicator, Stream stream, bool odd) {
                  all_reduce(communicator, stream, 100, {odd ? Scaling::mx : Scaling::block});
                });
}

TEST_P(Groups, TheCheckCatchesAnOperation) {
  expect_caught("the operation: all_reduce against barrier", [](Communicator& communicator,
                                                                Stream stream, bool odd) {
    odd ? communicator.barrier(stream).wait() : all_reduce(communicator, stream, 100, {});
  });
}

TEST_P(Groups, TheCheckCatchesAPairOfSizes) {
  expect_caught("sizes: the first sends 4 elements, and the second expects 5",
                [](Communicator& communicator, Stream stream, bool odd) {
                  const Buffer whole(stream, 4 * communicator.size());
                  const Buffer shard(stream, odd ? 5 : 4);
                  const ConstTensor from{whole.data(), DType::u8, {whole.size()}};
                  const Tensor to{shard.data(), DType::u8, {shard.size()}};
                  communicator.scatter(from, to, 0, stream);
                });
}

TEST_P(Groups, ARankWithAnEmptyShardIsCheckedToo) {
  if (GetParam().size() != 2) GTEST_SKIP() << "it is written for two ranks";
  each_new_rank({30s}, [](Communicator& communicator, Stream stream) {
    const GatherCase c =
        pattern_case({1, 16}, communicator, {Scaling::block, kCodeTypes[communicator.rank()]});
    EXPECT_TRUE(
        throws<Mismatch>("the recipe's dtype", [&] { check_gather(c, communicator, stream); }));
    barrier();
  });
}

TEST_P(Groups, NoRankLeavesABarrierBeforeTheLastHasCome) {
  each_rank([](Communicator& communicator, Stream stream) {
    const auto start = std::chrono::steady_clock::now();
    barrier();
    if (communicator.rank() == communicator.size() - 1) std::this_thread::sleep_for(200ms);
    communicator.barrier(stream).wait();
    EXPECT_GE(std::chrono::steady_clock::now() - start, 200ms);
  });
}

TEST_P(Groups, SplitsByColorInTheOrderOfKeys) {
  each_new_rank({.ranks_per_node = 2}, [](Communicator& communicator, Stream stream) {
    const int rank = communicator.rank();
    const auto color_of = [](int peer) { return peer == 1 ? -1 : peer / 4; };
    std::vector<int> members;
    for (int peer = communicator.size() - 1; peer >= 0; --peer) {
      if (color_of(peer) == color_of(rank)) members.push_back(peer);
    }
    std::optional<Communicator> part = communicator.split(color_of(rank), -rank);
    EXPECT_EQ(part.has_value(), rank != 1);
    if (part) {
      EXPECT_EQ(part->size(), members.size());
      EXPECT_EQ(members.at(part->rank()), rank);
      for (int i = 0; i < part->size(); ++i) EXPECT_EQ(part->node_of(i), members[i] / 2);
      check_gather(pattern_case({5, 200}, *part), *part, stream);
    }
    check_gather(pattern_case({5, 200}, communicator), communicator, stream);
  });
}

TEST_P(Groups, ThePartsOfASplitDrawDifferently) {
  if (GetParam().size() != 2) GTEST_SKIP() << "it is written for two ranks";
  each_rank([](Communicator& communicator, Stream stream) {
    Communicator alone = *communicator.split(communicator.rank());
    GatherCase c = pattern_case({1, 1024}, alone, {.stochastic = true});
    c.values = Sampler(0).normal(1024);
    const Gathering gathering(c, alone, stream);
    alone.all_gather(gathering.item, stream);
    EXPECT_EQ(static_cast<bool>(same_everywhere(gathering.values(), communicator, stream)),
              communicator.rank() == 0);
  });
}

TEST_P(Groups, HugeMessagesWrapNoIndex) {
  if (std::getenv("FP8COMM_TEST_HUGE") == nullptr)
    GTEST_SKIP() << "FP8COMM_TEST_HUGE=1 runs it, in 20 GiB";
  if (GetParam().size() != (GetParam().kind == Fabric::kThreads && GetParam().cuda ? 3 : 2)) {
    GTEST_SKIP() << "one count of ranks a fabric is enough";
  }
  each_rank([](Communicator& communicator, Stream stream) {
    constexpr std::int64_t kCount = HugePattern::kCount;
    const auto gather = [&](std::int64_t count, DType dtype, std::optional<Recipe> recipe) {
      const HugePattern whole(stream, count, dtype);
      const std::int64_t part = count / communicator.size();
      const std::int64_t begin = part * communicator.rank();
      whole.fill(begin, begin + part);
      GatherItem item{.recipe = recipe};
      item.shard = ConstTensor{whole.at(begin), dtype, {part}};
      item.whole = Tensor{whole.at(0), dtype, {count}};
      communicator.all_gather(item, stream).wait();
      EXPECT_TRUE(whole.is_whole()) << name(dtype);
    };
    gather(kCount * communicator.size(), DType::e4m3fn, {});
    gather(kCount, DType::bf16, Recipe{});

    // With one scale it is one message, and one part for the kernel that sums.
    const HugePattern values(stream, kCount, DType::bf16);
    if (communicator.rank() == 0) values.fill(0, kCount);
    ReduceItem item{.recipe = Recipe{Scaling::tensor}};
    item.input = item.output = Tensor{values.at(0), DType::bf16, {kCount}};
    communicator.reduce(item, ReduceOp::sum, 1, stream).wait();
    if (communicator.rank() == 1) {
      EXPECT_TRUE(values.is_whole());
    }
  });
}

TEST(LocalGroups, MisspeltVariablesAreRefused) {
  for (const char* variable :
       {"FP8COMM_CHECK", "FP8COMM_DETERMINISTIC", "FP8COMM_RANKS_PER_NODE"}) {
    setenv(variable, "yes", 1);
    EXPECT_TRUE(throws<InvalidArgument>(std::string(variable) + " is 'yes'; it takes",
                                        [] { make_thread_communicators(1); }));
    unsetenv(variable);
  }
}

/// Keeps what was in its memory when that came back.
class Recorder final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Stream) override { return (memory = Bytes(bytes)).data(); }
  void deallocate(void*, std::size_t, Stream) noexcept override {}

  Bytes memory;
};

TEST(LocalGroups, DeterministicWorkspaceStartsAsNan) {
  for (const bool deterministic : {false, true}) {
    const auto recorder = std::make_shared<Recorder>();
    Communicator communicator = std::move(make_thread_communicators(
        1, {.chunk_bytes = 4096, .allocator = recorder, .deterministic = deterministic})[0]);
    check_gather(pattern_case({5, 4096}, communicator, Recipe{}), communicator, Stream::host());
    // The first chunk has two rows, in a buffer that has room for the second's three.
    EXPECT_EQ(recorder->memory.at(10000), deterministic ? 0xFF : 0);
  }
}

}  // namespace
}  // namespace fp8comm::test
