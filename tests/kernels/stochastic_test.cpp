#include <algorithm>
#include <cmath>

#include "kernels/host/scalar_loops.hpp"
#include "src/runtime/rng.hpp"
#include "tests/faults/workload.hpp"
#include "tests/support/buffer.hpp"
#include "tests/support/samples.hpp"
#if FP8COMM_HAS_CUDA
#include "src/runtime/cuda/check.hpp"
#endif

namespace fp8comm::test {
namespace {

class Stochastic : public OnEachDevice {};
FP8COMM_ON_EACH_DEVICE(Stochastic);

class Cast {
 public:
  Cast(const Floats& values, const Shape& shape, Recipe recipe, Stream stream,
       DType dtype = DType::f32)
      : input_(stream, oracle::store(values, dtype), 4),
        codes_(stream, oracle::pack(Bytes(values.size()), shape, recipe.dtype).size(), 1),
        scales_(stream, 4 * values.size() + 4),
        stream_(stream) {
    recipe.stochastic = true;
    item_.input = {input_.data(), dtype, shape};
    item_.output = {codes_.data(), scales_.data(), shape, recipe};
  }

  void queue() const { quantize(item_, stream_); }
  [[nodiscard]] Bytes codes() const { return codes_.read(); }
  [[nodiscard]] Bytes run() const {
    queue();
    return codes();
  }

 private:
  Buffer input_;
  Buffer codes_;
  Buffer scales_;
  Stream stream_;
  QuantizeItem item_;
};

TEST_P(Stochastic, GoesToANeighbourWithProbabilityByDistance) {
  struct Case {
    DType dtype;
    float largest;
    float value;
    float inner;
    float outer;
  };
  constexpr std::int64_t kCount = 40'000;
  for (const Case& c : {Case{DType::e4m3fn, 448, 16.25F, 16, 18},
                        {DType::e4m3fn, 448, -31.5F, -30, -32},
                        {DType::e4m3fn, 448, 0x1p-13F, 0, 0x1p-9F},
                        {DType::e4m3fn, 448, 20, 20, 22},
                        {DType::e5m2, 57344, 50000, 49152, 57344}}) {
    Floats values(kCount + 1, c.value);
    values.back() = c.largest;
    const Floats rounded =
        oracle::load(Cast(values, {kCount + 1}, {Scaling::tensor, c.dtype}, stream).run(), c.dtype);
    const auto outer = std::count(rounded.begin(), rounded.end() - 1, c.outer);
    EXPECT_EQ(outer + std::count(rounded.begin(), rounded.end(), c.inner), kCount) << c.value;
    const double chance = (c.value - c.inner) / (c.outer - c.inner);
    EXPECT_NEAR(outer, kCount * chance, 5 * std::sqrt(kCount * chance * (1 - chance))) << c.value;
  }
}

TEST_P(Stochastic, FourBitsKeepTheMeanAlongALongRow) {
  constexpr std::int64_t kPairs = 20'000;
  Floats values(2 * kPairs + 1, 4.5F);
  values.back() = 6;
  const Bytes packed =
      Cast(values, {std::ssize(values)}, {Scaling::tensor, DType::e2m1}, stream).run();
  // The codes 6 and 7 are worth 4 and 6, so a quarter go up, each on its own.
  for (const auto& [pair, chance] :
       {std::pair{0x66, 9.0 / 16}, {0x67, 3.0 / 16}, {0x76, 3.0 / 16}, {0x77, 1.0 / 16}})
    EXPECT_NEAR(std::ranges::count(packed, pair), kPairs * chance, 5 * std::sqrt(kPairs * chance));
  EXPECT_FALSE(std::equal(packed.begin(), packed.begin() + 2048, packed.begin() + 2048));
}

TEST_P(Stochastic, EachCallDrawsAnew) {
  const Cast cast(Sampler(0).normal(1000), {1000}, {}, stream);
  EXPECT_NE(cast.run(), cast.run());
}

TEST_P(Stochastic, ANanStaysOne) {
  EXPECT_EQ(Cast({1, NAN, 2}, {3}, {}, stream).run(), Bytes(3, 0x7F));
}

/// Values halfway between two codes, whose casts need memory for their magnitude.
class LocalStochasticRefusals : public testing::Test {
 protected:
  LocalStochasticRefusals() { values[0] = 448; }

  template <class Call>
  void refuse_memory(const Call& call) {
    allocator->failing = allocator->calls + 1;
    EXPECT_TRUE(throws<OutOfMemory>("none left", call));
  }

  Floats values = Floats(256, 17);
  Bytes codes = Bytes(256);
  float scale = 0;
  ConstTensor input{values.data(), DType::f32, {256}};
  ScaledTensor output{
      codes.data(), &scale, {256}, {.scaling = Scaling::tensor, .stochastic = true, .seed = 77}};
  std::shared_ptr<CountingAllocator> allocator = std::make_shared<CountingAllocator>();
};

// A seed's count of casts cannot be set back. So a key source stands in for each count in turn.
TEST_F(LocalStochasticRefusals, ARefusedCastChangesNoLaterDraw) {
  const QuantizeItem item{.input = input, .output = output};
  const auto cast = [&] {
    quantize(item, {});
    return codes;
  };
  static std::uint64_t count = 0;
  const Bytes first = cast();
  EXPECT_TRUE(throws<InvalidArgument>("overlaps", [&] { quantize(std::array{item, item}, {}); }));
  refuse_memory([&] { quantize(item, {}, allocator.get()); });
  const Bytes second = cast();
  detail::rng_key_source = [](Stream) { return detail::RngKey{.value = count++}; };
  EXPECT_EQ(cast(), first);
  refuse_memory([&] { quantize(item, {}, allocator.get()); });
  EXPECT_EQ(cast(), second);
  detail::rng_key_source = nullptr;
}

TEST_F(LocalStochasticRefusals, ARefusedCollectiveChangesNoLaterDraw) {
  const GatherItem item{.shard = input, .whole = output};
  make_thread_communicators(1)[0].all_gather(item, {});
  const Bytes expected = codes;
  std::vector<Communicator> alone = make_thread_communicators(1, {.allocator = allocator});
  EXPECT_TRUE(throws<InvalidArgument>("overlaps",
                                      [&] { alone[0].all_gather(std::array{item, item}, {}); }));
  refuse_memory([&] { alone[0].all_gather(item, {}); });
  alone[0].all_gather(item, {});
  EXPECT_EQ(codes, expected);
  alone[0].all_gather(item, {});
  EXPECT_NE(codes, expected);
}

TEST(LocalStochastic, HostAndGpuDrawAlike) {
  FP8COMM_NEEDS_GPU();
  const OwnStream gpu(true);
  for (int seed = 1; seed <= 40; ++seed) {
    Sampler sampler(seed);
    Recipe recipe = sampler.recipe();
    recipe.seed = 1000 + seed;
    const Shape shape = sampler.shape(2, 50'000);
    const DType dtype = sampler.pick(kWideTypes);
    const Floats values = sampler.values(numel(shape), dtype);
    EXPECT_TRUE(same(Cast(values, shape, recipe, gpu, dtype).run(),
                     Cast(values, shape, recipe, Stream::host(), dtype).run()))
        << describe(shape, recipe);
  }
}

#if FP8COMM_HAS_CUDA
TEST(LocalStochastic, EachReplayOfAGraphDrawsAnew) {
  FP8COMM_NEEDS_GPU();
  const OwnStream owner(true);
  cudaStream_t stream = detail::gpu::native(owner);
  const Cast cast(Sampler(0).normal(1000), {1000}, {}, owner);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  cast.queue();
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&runnable, graph, 0), cudaSuccess);
  EXPECT_EQ(cudaGraphLaunch(runnable, stream), cudaSuccess);
  const Bytes first = cast.codes();
  EXPECT_EQ(cudaGraphLaunch(runnable, stream), cudaSuccess);
  EXPECT_NE(cast.codes(), first);
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}
#endif

// The scalar loop is the definition, which the GPU follows too.
TEST(LocalHost, VectorsRoundStochasticallyAsScalarsDo) {
  using namespace detail::host;
  if (!has_avx2()) GTEST_SKIP() << "this processor has no AVX2";
  constexpr std::int64_t kCount = 1000;
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Sampler sampler(seed);
    const DType dtype = sampler.pick(kWideTypes);
    const auto format = static_cast<detail::Format>(sampler.below(detail::kFormats.size()));
    Bytes wide = oracle::store(sampler.normal(kCount), dtype);
    // The second saturates most values, and the third leaves them among the subnormals.
    const Floats scales(
        8, detail::format_row(format).largest * sampler.pick(std::array{0.25F, 3.0F, 1e-5F}));
    // The counter's 32 bits wrap within about half of the spans.
    const std::uint64_t counter = (std::uint64_t{7} << 32) - sampler.below(2 * kCount);
    Bytes vectors(kCount);
    Bytes scalars(kCount);
    Span span{reinterpret_cast<std::byte*>(wide.data()),
              vectors.data(),
              kCount,
              128,
              format,
              0,
              true,
              counter};
    avx2_ops(detail::element_of(dtype)).encode_spread(span, scales.data(), true);
    span.codes = scalars.data();
    detail::visit_wide(detail::element_of(dtype), [&]<class Wide>(Wide) {
      encode_scalars<Wide>(span, scales.data(), 0, kCount);
    });
    EXPECT_TRUE(same(vectors, scalars));
  }
}

}  // namespace
}  // namespace fp8comm::test
