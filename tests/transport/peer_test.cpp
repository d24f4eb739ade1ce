// The collectives' own suites run on peer memory too. These are its signals and its failures.

#include <cstdlib>
#include <thread>

#include "src/communicator/group.hpp"
#include "src/runtime/backoff.hpp"
#include "tests/collectives/gather_check.hpp"
#include "tests/collectives/reduce_check.hpp"

namespace fp8comm::test {
namespace {

using namespace std::chrono_literals;

class Peer : public OnEachFabric {
 protected:
  void SetUp() override {
    OnEachFabric::SetUp();
    if (GetParam().size() == 1) GTEST_SKIP() << "one rank has no peers";
  }

  /// The timeout bounds creation too, which takes NCCL a while.
  static std::chrono::milliseconds short_timeout() {
    return GetParam().kind == Fabric::kNccl ? 6000ms : 1000ms;
  }

  static void delay(Stream stream, std::chrono::milliseconds time) {
    stream.is_cuda() ? stall(stream, time) : std::this_thread::sleep_for(time);
  }

  static ReduceCase ones(const Communicator& communicator, std::int64_t columns, Recipe recipe) {
    const std::int64_t rows = communicator.size();
    return reduce_case(communicator, {rows, columns}, recipe,
                       [&](int) { return Floats(rows * columns, 1); });
  }

  /// The last rank leaves `call` out. The others get a timeout, and NaN in all of the output.
  template <class Call>
  static void expect_release(const std::string& operation, Call call) {
    each_new_rank({short_timeout()}, [&](Communicator& communicator, Stream stream) {
      const int last = communicator.size() - 1;
      const std::int64_t count = std::int64_t{256} * communicator.size();
      const Buffer input(stream, oracle::store(Floats(count, 1), DType::bf16));
      const Buffer output(stream, Bytes(2 * count));
      Tensor written;
      const auto run = [&] {
        call(communicator, input.data(), output.data(), written, stream).wait();
      };
      run();
      run();  // Both buffers now hold messages that look right.
      barrier();
      const std::string text = operation + " #3 timed out after";
      if (communicator.rank() != last) {
        const detail::Backoff clock;
        EXPECT_TRUE(throws<Timeout>(text, run));
        EXPECT_LT(clock.waited(), short_timeout() + 2s);
        Bytes bytes = output.read();
        bytes.resize(numel(written.shape) * 2);
        EXPECT_TRUE(same(bytes, Bytes(bytes.size(), 0xFF)));
      }
      barrier();
      EXPECT_TRUE(throws<Timeout>("rank " + std::to_string(last) + " is stalled", run));
    });
  }
};
INSTANTIATE_TEST_SUITE_P(Local, Peer, testing::ValuesIn(with_peer_memory(thread_fabrics())),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Ranks, Peer, testing::ValuesIn(with_peer_memory(process_fabrics())),
                         testing::PrintToStringParamName());

class NoWorkspace final : public Allocator {
  void* allocate(std::size_t, Stream) override { throw OutOfMemory("workspace was asked for"); }
  void deallocate(void*, std::size_t, Stream) noexcept override {}
};

TEST_P(Peer, GathersAndReductionsMakeNoCopyOfTheMessages) {
  const auto body = [](Communicator& communicator, Stream stream) {
    check_gather(pattern_case({100, 256}, communicator), communicator, stream);
    for (const Kind kind : {Kind::scatter, Kind::all, Kind::root}) {
      const Floats sums =
          run_reduction(ones(communicator, 256, {}), kind, ReduceOp::sum, communicator, stream);
      EXPECT_EQ(sums, Floats(sums.size(), static_cast<float>(communicator.size())));
    }
    EXPECT_EQ(communicator.stats().collectives, 5);
    EXPECT_EQ(communicator.stats().peer_collectives, 5);
  };
  each_new_rank({.timeout = 30s, .allocator = std::make_shared<NoWorkspace>()}, body);
}

TEST_P(Peer, AUnitReadsItsPeersWithAndWithoutAPrefetch) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Stats before = communicator.stats();
    const Shape shape{48, 256};
    const Bytes values = oracle::store(pattern(numel(shape)), DType::bf16);
    const Buffer whole(stream, values);
    fsdp::Unit unit(communicator, "unit",
                    {{.name = "w", .shape = shape, .shard_dtype = DType::bf16}},
                    {Recipe{}, Recipe{}}, stream);
    const ConstTensor tensor{whole.data(), DType::bf16, shape};
    unit.load("w", tensor, stream);
    for (const bool prefetches : {false, true}) {
      if (prefetches) unit.prefetch(stream);
      unit.unshard(stream);
      const Buffer copy(stream, values.size());
      detail::copy_bytes(copy.data(), unit.weight("w", stream).data, values.size(), stream);
      EXPECT_TRUE(same(copy.read(), values));
      unit.reshard();
    }
    unit.reduce_gradients(std::array{std::optional(tensor)}, {}, stream).wait();
    EXPECT_EQ(communicator.stats().collectives - before.collectives, 3);
    EXPECT_EQ(communicator.stats().peer_collectives - before.peer_collectives, 3);
  });
}

TEST_P(Peer, WhatOutgrowsTheBuffersGoesThroughTheTransport) {
  const auto body = [](Communicator& communicator, Stream stream) {
    const Stats before = communicator.stats();
    // A slice with one scale is never cut into chunks.
    const ReduceCase large = ones(communicator, (5 << 20) / communicator.size(), {Scaling::tensor});
    const Floats sums = run_reduction(large, Kind::scatter, ReduceOp::sum, communicator, stream);
    EXPECT_EQ(sums, Floats(large.shape[1], static_cast<float>(communicator.size())));
    EXPECT_EQ(communicator.stats().collectives, before.collectives + 1);
    EXPECT_EQ(communicator.stats().peer_collectives, before.peer_collectives);
  };
  each_rank(body, kSmallChunk);
}

TEST_P(Peer, EveryRankLearnsWhyItCannotRun) {
  const auto expect = [](const Options& options, const std::string& reason) {
    each_new_rank(options, [&](Communicator& communicator, Stream stream) {
      const std::string obstacle = communicator.peer_obstacle(stream).value_or("none");
      EXPECT_NE(obstacle.find(reason), std::string::npos) << obstacle;
      check_gather(pattern_case({20, 64}, communicator), communicator, stream);
      EXPECT_EQ(communicator.stats().peer_collectives, 0);
    });
  };
  expect({.timeout = 30s, .ranks_per_node = 1}, "several nodes");
  expect({.timeout = 30s, .chunk_bytes = std::size_t{1} << 50},
         GetParam().cuda ? "rank 0: allocating" : "rank 0: mapping");
}

TEST_P(Peer, ABufferIsNotReusedWhileASlowRankReadsIt) {
  each_rank([](Communicator& communicator, Stream stream) {
    constexpr int kRounds = 12;
    constexpr std::size_t kBytes = 64;
    const int size = communicator.size();
    const auto mark = [](int round, int rank) { return round * 16 + rank; };
    const Buffer seen(stream, kBytes * kRounds * size);
    auto& impl = Communicator::Impl::of(communicator);
    detail::peer::Link* link = impl.connection("test", stream)->link.get();
    link->reserve(kBytes);
    const auto body = [&](const detail::Call& call) {
      for (int round = 0; round < kRounds; ++round) {
        detail::set_bytes(link->next_buffer(stream), mark(round, communicator.rank()), kBytes,
                          stream);
        const auto buffers = link->barrier(call);
        if (round % size == communicator.rank()) delay(stream, 10ms);
        for (int rank = 0; rank < size; ++rank) {
          detail::copy_bytes(seen.data() + (round * size + rank) * kBytes, buffers[rank], kBytes,
                             stream);
        }
      }
      link->poison_on_failure({}, stream);
    };
    impl.run("test", stream, body).wait();
    Bytes expected;
    for (int i = 0; i < kRounds * size; ++i)
      expected.insert(expected.end(), kBytes, mark(i / size, i % size));
    EXPECT_TRUE(same(seen.read(), expected));
  });
}

TEST_P(Peer, StallOfTheCallBeforeHoldsOneOnAnotherStream) {
  if (!GetParam().cuda) GTEST_SKIP() << "the host has no streams";
  each_rank([](Communicator& communicator, Stream first) {
    const OwnStream second(true);
    std::vector<Gathering> gatherings;
    const auto stream_of = [&](int call) { return call % 2 == 0 ? first : Stream(second); };
    Sampler sampler(61);
    gatherings.reserve(6);
    for (int call = 0; call < 6; ++call)
      gatherings.emplace_back(random_case(sampler, communicator.size(), 5000), communicator,
                              stream_of(call));
    if (communicator.rank() == 0) stall(first, 50ms);
    for (int call = 0; call < 6; ++call)
      communicator.all_gather(gatherings[call].item, stream_of(call));
    for (const Gathering& gathering : gatherings) gathering.check();
  });
}

TEST_P(Peer, StallOfAPeerReleasesAGatherAsNan) {
  expect_release("all_gather", [](Communicator& communicator, void* input, void* output,
                                  Tensor& written, Stream stream) {
    written = {output, DType::bf16, {communicator.size(), 256}};
    return communicator.all_gather({ConstTensor{input, DType::bf16, {1, 256}}, written, Recipe{}},
                                   stream);
  });
}

TEST_P(Peer, StallOfAPeerReleasesAReductionAsNan) {
  expect_release("all_reduce", [](Communicator& communicator, void* input, void* output,
                                  Tensor& written, Stream stream) {
    written = {output, DType::bf16, {communicator.size(), 256}};
    return communicator.all_reduce({{input, DType::bf16, written.shape}, written, Recipe{}},
                                   ReduceOp::sum, stream);
  });
}

TEST_P(Peer, StallOfAPeerCostsOneTimeoutThoughATransferFollows) {
  each_new_rank({short_timeout()}, [](Communicator& communicator, Stream stream) {
    const Buffer floats(stream, Bytes(1024));
    const Buffer integers(stream, Bytes(1024));
    const Tensor scaled{floats.data(), DType::f32, {256}};
    const Tensor plain{integers.data(), DType::i32, {256}};
    const std::array items{ReduceItem{scaled, scaled, Recipe{}}, ReduceItem{plain, plain}};
    const auto run = [&] { communicator.all_reduce(items, ReduceOp::sum, stream).wait(); };
    run();
    EXPECT_LT(communicator.stats().peer_collectives, communicator.stats().collectives);
    barrier();
    if (communicator.rank() > 0) {
      const detail::Backoff clock;
      EXPECT_TRUE(throws<Timeout>("all_reduce #2 timed out after", run));
      EXPECT_LT(clock.waited(), 2 * short_timeout());
    }
    detail::synchronize(stream);
    barrier();
  });
}

TEST_P(Peer, ARankThatHasFailedIsNotAwaited) {
  each_new_rank({30s}, [](Communicator& communicator, Stream stream) {
    // Rank 0 takes two rounds, and the others fail in the first.
    const Recipe recipe{communicator.rank() == 0 ? Scaling::tensor : Scaling::block};
    const Gathering gathering(pattern_case({24, 64}, communicator, recipe), communicator, stream);
    const detail::Backoff clock;
    EXPECT_TRUE(throws<CommunicationError>(
        "differ in", [&] { communicator.all_gather(gathering.item, stream).wait(); }));
    EXPECT_LT(clock.waited(), 20s);
    detail::synchronize(stream);
    barrier();
  });
}

TEST_P(Peer, PlainMessagesKeepToTheTransportThatComparesTheirSizes) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Stats before = communicator.stats();
    GatherCase plain = pattern_case({25, 3}, communicator);
    plain.form = Form::bytes;
    check_gathers(std::array{plain, plain}, communicator, stream);
    ReduceCase sum = ones(communicator, 100, {});
    sum.recipe.reset();
    run_reduction(sum, Kind::all, ReduceOp::sum, communicator, stream);
    EXPECT_EQ(communicator.stats().peer_collectives, before.peer_collectives);
  });
}

TEST_P(Peer, StallOfEveryStreamIsNoTimeout) {
  if (GetParam().kind == Fabric::kThreads && GetParam().cuda)
    GTEST_SKIP() << "the stalls of one process come in turn";
  each_new_rank({short_timeout()}, [](Communicator& communicator, Stream stream) {
    const Gathering gathering(pattern_case({20, 64}, communicator), communicator, stream);
    communicator.all_gather(gathering.item, stream).wait();
    delay(stream, short_timeout() + (communicator.rank() == 0 ? 400ms : 100ms));
    communicator.all_gather(gathering.item, stream).wait();
    gathering.check();
  });
}

TEST_P(Peer, APeerThatHasGoneIsNamedAtOnce) {
  each_new_rank({30s}, [](Communicator& communicator, Stream stream) {
    const Gathering gathering(pattern_case({20, 64}, communicator), communicator, stream);
    const auto gather = [&] { communicator.all_gather(gathering.item, stream).wait(); };
    gather();
    gathering.check();
    barrier();
    if (communicator.rank() == 1) {
      const Communicator destroyed = std::move(communicator);
      return;
    }
    EXPECT_TRUE(throws<CommunicationError>("rank 1 has died, or destroyed", gather));
  });
}

TEST_P(Peer, SoakOfRandomCallsWithRandomDelays) {
  const int calls = soak_length(20'000);
  const auto body = [&](Communicator& communicator, Stream stream) {
    constexpr std::array kKinds = {Kind::scatter, Kind::all, Kind::root};
    Sampler shared(62);
    Sampler own(63 + communicator.rank());
    const Stats before = communicator.stats();
    std::vector<Gathering> unchecked;
    for (int call = 0; call < calls; ++call) {
      if (own.below(64) == 0) delay(stream, 1ms);
      if (own.below(8) == 0) std::this_thread::sleep_for(std::chrono::microseconds(own.below(200)));
      const std::int64_t most = shared.below(50) == 0 ? 100'000 : 2000;
      if (shared.below(3) > 0) {
        const GatherCase one = random_case(shared, communicator.size(), most);
        communicator.all_gather(unchecked.emplace_back(one, communicator, stream).item, stream);
      } else {
        const Kind kind = shared.pick(kKinds);
        const std::array cases{random_reduce_case(shared, kind, communicator.size(), most)};
        check_reductions(cases, kind, ReduceOp::avg, communicator, stream);
      }
      if (own.below(8) > 0 && call + 1 < calls) continue;
      for (const Gathering& gathering : unchecked) gathering.check();
      unchecked.clear();
    }
    EXPECT_GT(communicator.stats().peer_collectives - before.peer_collectives, calls / 2);
  };
  each_rank(body, kSmallChunk);
}

TEST(LocalPeer, TheEnvironmentSwitchesItOn) {
  const auto obstacle = [] {
    return make_thread_communicators(1)[0].peer_obstacle(Stream::host());
  };
  EXPECT_TRUE(obstacle().has_value());
  setenv("FP8COMM_TRANSPORT", "peer", 1);
  EXPECT_EQ(obstacle(), std::nullopt);
  setenv("FP8COMM_TRANSPORT", "pear", 1);
  EXPECT_TRUE(throws<InvalidArgument>("FP8COMM_TRANSPORT is 'pear'", obstacle));
  unsetenv("FP8COMM_TRANSPORT");
}

}  // namespace
}  // namespace fp8comm::test
