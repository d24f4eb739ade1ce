#include <atomic>
#include <thread>

#include "tests/fsdp/model.hpp"

namespace fp8comm::test {
namespace {

class UnitLifetimes : public OnEachFabric {};
FP8COMM_ON_EACH_FABRIC(UnitLifetimes);

/// Turns what is freed into NaN, in stream order, and counts what is not.
class Poisoner final : public Allocator {
 public:
  void* allocate(std::size_t bytes, Stream stream) override {
    if (refuses) throw OutOfMemory("the test refuses");
    peak = std::max(peak.load(), live += bytes);
    return detail::default_allocator()->allocate(bytes, stream);
  }
  void deallocate(void* data, std::size_t bytes, Stream stream) noexcept override {
    live -= bytes;
    detail::set_bytes(data, 0xFF, bytes, stream);
    detail::default_allocator()->deallocate(data, bytes, stream);
  }

  std::atomic<std::size_t> live = 0;
  std::atomic<std::size_t> peak = 0;
  bool refuses = false;
};

Model one_matrix(Scaling scaling,
                 const Floats& values = Sampler(7).normal(std::int64_t{200} * 130)) {
  Model model{.recipes = {Recipe{scaling}}};
  model.add({200, 130}, values);
  return model;
}

void hold(Stream stream) {
  if (stream.is_cuda()) stall(stream, std::chrono::milliseconds(10));
}

std::uint64_t collectives_of(const Communicator& communicator, const std::function<void()>& call) {
  const std::uint64_t before = communicator.stats().collectives;
  call();
  return communicator.stats().collectives - before;
}

TEST_P(UnitLifetimes, ReshardFreesNoScaleAndStreamsOutliveNoBuffer) {
  const auto body = [](Communicator& communicator, Stream stream) {
    const OwnStream side(stream.is_cuda());
    const OwnStream reader(stream.is_cuda());
    for (const Scaling scaling : {Scaling::tile, Scaling::tensor}) {
      const Model model = one_matrix(scaling);
      fsdp::Unit unit = model.make_unit(communicator, stream);
      detail::synchronize(stream);
      hold(side);
      unit.prefetch(side);
      const fsdp::Scales scales = unit.unshard(stream);
      model.check_weights(unit, reader);
      const Floats forward = read(unit.weight("0", stream), stream);
      for (int cycle = 0; cycle < 3; ++cycle) {
        unit.reshard();
        unit.prefetch(scales, side);
        hold(stream);
        unit.unshard(scales, stream);
        const Buffer copy(reader, forward.size() * 2);
        const void* weight = unit.weight("0", reader).data;
        hold(reader);
        detail::copy_bytes(copy.data(), weight, copy.size(), reader);
        unit.reshard();
        EXPECT_EQ(oracle::load(copy.read(), DType::bf16), forward);
      }
    }
    detail::synchronize(side);
  };
  const auto poisoner = std::make_shared<Poisoner>();
  each_new_rank({.timeout = std::chrono::seconds(30), .allocator = poisoner}, body);
  EXPECT_EQ(poisoner->live, 0);
}

TEST_P(UnitLifetimes, OnlyForwardMeasuresAndOnlyAMatchingPrefetchIsUsed) {
  each_rank([](Communicator& communicator, Stream stream) {
    const std::uint64_t one = communicator.size() > 1 ? 1 : 0;
    const Model model = one_matrix(Scaling::tensor);
    fsdp::Unit unit = model.make_unit(communicator, stream);
    fsdp::Scales scales;
    EXPECT_EQ(collectives_of(communicator, [&] { unit.prefetch(stream); }), 2 * one);
    EXPECT_EQ(collectives_of(communicator, [&] { scales = unit.unshard(stream); }), 0);
    EXPECT_EQ(collectives_of(communicator, [&] { unit.unshard(scales, stream); }), 0);
    unit.reshard();
    EXPECT_EQ(collectives_of(communicator, [&] { unit.prefetch(scales, stream); }), one);

    const Tensor shard = unit.shard("0");
    write(shard, Floats(numel(shard.shape), 448), stream);
    EXPECT_EQ(collectives_of(communicator, [&] { unit.unshard(stream); }), 2 * one);
    EXPECT_EQ(read(unit.weight("0", stream), stream), Floats(26000, 448));
  });
}

TEST_P(UnitLifetimes, ARefreshServesOneUnshardAndNeverOutlastsALoad) {
  each_rank([](Communicator& communicator, Stream stream) {
    const std::uint64_t one = communicator.size() > 1 ? 1 : 0;
    const Model ones = one_matrix(Scaling::tensor, Floats(26000, 1));
    const Model tiles = one_matrix(Scaling::tile);
    fsdp::Unit first = ones.make_unit(communicator, stream);
    fsdp::Unit second = tiles.make_unit(communicator, stream);
    const auto refresh = [&] {
      fsdp::refresh_scales(std::array{&first, &second}, communicator, stream);
    };
    EXPECT_EQ(collectives_of(communicator, refresh), one);
    for (const std::uint64_t expected : {one, 2 * one}) {
      EXPECT_EQ(collectives_of(communicator, [&] { first.unshard(stream); }), expected);
      ones.check_weights(first, stream);
      first.reshard();
    }
    EXPECT_EQ(collectives_of(communicator, [&] { second.unshard(stream); }), one);
    tiles.check_weights(second, stream);

    refresh();
    one_matrix(Scaling::tensor, Floats(26000, 4)).load(first, stream);
    first.unshard(stream);
    EXPECT_EQ(read(first.weight("0", stream), stream), Floats(26000, 4));
  });
}

TEST_P(UnitLifetimes, ARefreshOrInvalidateOutdatesWhatSawTheOldShards) {
  each_rank([](Communicator& communicator, Stream stream) {
    const Model model = one_matrix(Scaling::tensor, Floats(26000, 1));
    fsdp::Unit unit = model.make_unit(communicator, stream);
    const Shape shape = fsdp::shard_shape(model.parameters[0], communicator);
    EXPECT_EQ(shape, unit.shard("0").shape);
    const auto refresh = [&] { fsdp::refresh_scales(std::array{&unit}, communicator, stream); };
    for (const float value : {4.0F, 16.0F}) {
      value == 4 ? unit.prefetch(stream) : refresh();
      write(unit.shard("0"), Floats(numel(shape), value), stream);
      value == 4 ? refresh() : unit.invalidate();
      EXPECT_FALSE(unit.is_unsharded());
      unit.unshard(stream);
      EXPECT_TRUE(unit.is_unsharded());
      EXPECT_EQ(read(unit.weight("0", stream), stream), Floats(26000, value)) << unit.name();
      unit.reshard();
    }
  });
}

TEST_P(UnitLifetimes, TheUnitOrdersItsOwnWritesAmongStreams) {
  each_rank([](Communicator& communicator, Stream stream) {
    const OwnStream side(stream.is_cuda());
    const Model model = one_matrix(Scaling::block, Floats(26000, 7));
    fsdp::Unit unit(communicator, "layer", model.parameters, model.recipes, stream);
    const Buffer sevens(stream, oracle::store(model.values[0], DType::f32));
    const std::array<std::optional<ConstTensor>, 1> whole = {
        ConstTensor{sevens.data(), DType::f32, {200, 130}}};
    detail::synchronize(stream);
    hold(side);
    unit.load("0", *whole[0], side);
    unit.unshard(stream);
    model.check_weights(unit, stream);
    hold(side);
    unit.reduce_gradients(whole, {}, side);
    unit.reduce_gradients(whole, {.accumulate = true}, stream);
    detail::synchronize(side);
    EXPECT_EQ(read(unit.gradient("0"), stream), Floats(numel(unit.gradient("0").shape), 14));
  });
}

// Each refresh has a version of its own, so one that reached the ranks at different unshards, or
// changed an unshard under way, would be a Mismatch.
TEST(LocalUnit, RefreshesFromASecondThreadNeverMixVersions) {
  constexpr int kRanks = 3;
  constexpr int kRefreshes = 40;
  const Options options{.timeout = std::chrono::seconds(30)};
  std::vector<Communicator> gatherers = make_thread_communicators(kRanks, options);
  std::vector<Communicator> refreshers = make_thread_communicators(kRanks, options);
  Model model = one_matrix(Scaling::tensor);
  model.parameters[0].keep_fp8 = true;
  const Quantized expected = oracle::quantize(model.values[0], {200, 130}, *model.recipes.weights);
  const auto train = [&](int rank) {
    Communicator& communicator = gatherers[rank];
    fsdp::Unit unit = model.make_unit(communicator, {});
    std::atomic<bool> done = false;
    const std::jthread refresher([&] {
      for (int i = 0; i < kRefreshes; ++i)
        EXPECT_NO_THROW(fsdp::refresh_scales(std::array{&unit}, refreshers[rank], {}));
      done = true;
    });
    int refreshed = 0;
    for (std::uint8_t all_done = 0; all_done == 0;) {
      all_done = done ? 1 : 0;
      ReduceItem vote;
      vote.input = vote.output = Tensor{&all_done, DType::u8, {1}};
      communicator.all_reduce(vote, ReduceOp::min, {});
      fsdp::Scales scales;
      refreshed += collectives_of(communicator, [&] { scales = unit.unshard({}); }) == 1 ? 1 : 0;
      unit.reshard();
      unit.unshard(scales, {});
      const ConstScaledTensor weight = unit.scaled_weight("0", {});
      EXPECT_TRUE(same(read(weight.data, 26000, {}), expected.codes));
      EXPECT_TRUE(same(read(weight.scale, 4, {}), expected.scales));
      unit.reshard();
    }
    EXPECT_GT(refreshed, 0);
  };
  std::vector<std::jthread> threads;
  threads.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank)
    threads.emplace_back([&, rank] { EXPECT_NO_THROW(train(rank)); });
}

TEST(LocalUnit, RanksWithDifferentSnapshotsGetAMismatch) {
  const Model model = one_matrix(Scaling::tensor);
  on_threads(2, [&](Communicator& communicator) {
    fsdp::Unit unit = model.make_unit(communicator, {});
    std::array<fsdp::Scales, 2> scales;
    for (fsdp::Scales& each : scales) {
      each = unit.unshard({});
      unit.reshard();
    }
    EXPECT_TRUE(
        throws<Mismatch>("unshard", [&] { unit.unshard(scales[communicator.rank()], {}); }));
  });
}

TEST(LocalUnit, UnshardedBytesDoNotGrowWithDepth) {
  const auto peak_at = [](int depth) {
    const auto poisoner = std::make_shared<Poisoner>();
    std::vector<Communicator> alone = make_thread_communicators(1, {.allocator = poisoner});
    const Model model = one_matrix(Scaling::block);
    std::vector<fsdp::Unit> units;
    units.reserve(depth);
    for (int i = 0; i < depth; ++i) units.push_back(model.make_unit(alone[0], {}));
    const std::size_t resident = poisoner->live;
    std::vector<fsdp::Scales> scales;
    for (int i = 0; i < depth; ++i) {
      scales.push_back(units[i].unshard({}));
      if (i + 1 < depth) units[i + 1].prefetch({});
      units[i].reshard();
    }
    EXPECT_EQ(poisoner->live, resident);
    return poisoner->peak - resident;
  };
  EXPECT_EQ(peak_at(8), peak_at(16));
}

TEST(LocalUnit, MisuseNamesTheUnitAndLeavesItUsable) {
  const auto poisoner = std::make_shared<Poisoner>();
  std::vector<Communicator> alone = make_thread_communicators(1, {.allocator = poisoner});
  const Model model = one_matrix(Scaling::tensor);
  fsdp::Unit unit = model.make_unit(alone[0], {});
  fsdp::Unit other = model.make_unit(alone[0], {});
  const auto refused = [](const std::string& text, const std::function<void()>& call) {
    return throws<InvalidArgument>(text, call);
  };
  const fsdp::Scales scales = unit.unshard({});
  EXPECT_TRUE(refused("unit 'layer' still holds", [&] { unit.unshard({}); }));
  EXPECT_TRUE(
      refused("no parameter 'bias'; it has 0", [&] { std::ignore = unit.weight("bias", {}); }));
  EXPECT_TRUE(refused("call weight", [&] { std::ignore = unit.scaled_weight("0", {}); }));
  unit.reshard();
  EXPECT_TRUE(refused("unit 'layer', parameter '0': the unit is sharded",
                      [&] { std::ignore = unit.weight("0", {}); }));
  EXPECT_TRUE(refused("is on the host", [&] { unit.unshard(Stream::cuda(0)); }));
  EXPECT_TRUE(refused("the scales are not", [&] { other.unshard(scales, {}); }));
  EXPECT_TRUE(refused("the scales are not", [&] { unit.unshard(fsdp::Scales(), {}); }));
  EXPECT_TRUE(
      refused("it takes f32 [200, 130]", [&] { unit.load("0", {nullptr, DType::f32, {0}}, {}); }));
  EXPECT_TRUE(
      refused("twice", [&] { fsdp::refresh_scales(std::array{&unit, &unit}, alone[0], {}); }));
  poisoner->refuses = true;
  EXPECT_TRUE(throws<OutOfMemory>("refuses", [&] { unit.prefetch({}); }));
  poisoner->refuses = false;
  unit.unshard(scales, {});
  model.check_weights(unit, {});
  unit.reshard();
  model.load(unit, {});
  EXPECT_TRUE(refused("since it was loaded", [&] { unit.unshard(scales, {}); }));
  unit.unshard({});
  model.check_weights(unit, {});
}

}  // namespace
}  // namespace fp8comm::test
