#include <algorithm>
#include <cmath>

#include "tests/support/buffer.hpp"
#include "tests/support/samples.hpp"
#if FP8COMM_HAS_CUDA
#include "src/runtime/cuda_check.hpp"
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
        codes_(stream, values.size(), 1),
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

TEST_P(Stochastic, EachCallDrawsAnew) {
  const Cast cast(Sampler(0).normal(1000), {1000}, {}, stream);
  EXPECT_NE(cast.run(), cast.run());
}

TEST_P(Stochastic, ANanStaysOne) {
  EXPECT_EQ(Cast({1, NAN, 2}, {3}, {}, stream).run(), Bytes(3, 0x7F));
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

}  // namespace
}  // namespace fp8comm::test
