#include <cmath>
#include <numeric>

#include "tests/support/buffer.hpp"
#include "tests/support/samples.hpp"

namespace fp8comm::test {
namespace {

class AdamW : public OnEachDevice {};
FP8COMM_ON_EACH_DEVICE(AdamW);

/// Rounds stochastically to so many bits after the point, by AdamW's draws.
float shortened(float value, int mantissa, std::uint32_t step, std::uint32_t index) {
  std::uint32_t draw = index + step * 0x9E3779B9U;
  draw = (draw ^ draw >> 16) * 0x85EBCA6BU;
  draw = (draw ^ draw >> 13) * 0xC2B2AE35U;
  const double chance = std::ldexp(draw >> (9 + mantissa), mantissa - 23);
  const double unit = std::ldexp(1.0, std::max(std::ilogb(value), -126) - mantissa);
  return std::copysign(static_cast<float>(std::floor(std::abs(value) / unit + chance) * unit),
                       value);
}

/// One parameter on a device, beside the values that it should have.
class Trained {
 public:
  Trained(Sampler& sampler, std::int64_t count, Stream stream)
      : shape_{count},
        dtype_(sampler.pick(kWideTypes)),
        gradient_dtype_(sampler.pick(kWideTypes)),
        coded_(sampler.below(2) > 0),
        moment_dtype_(sampler.below(2) > 0 ? DType::bf16 : DType::f16),
        amsgrad_(sampler.below(3) == 0),
        values_(rounded(sampler.normal(count), dtype_)),
        mean_(count),
        square_(count),
        max_square_(count),
        parameter_(stream, oracle::store(values_, dtype_), sampler.offset(dtype_)),
        gradient_(stream, std::size_t{0}),
        moment_(stream, Bytes(count * (coded_ ? 1 : 2)), sampler.offset(DType::bf16)),
        scales_(stream, Bytes((count + 127) / 128 * 4)),
        second_(stream, Bytes(count * 4), sampler.offset(DType::f32)),
        most_(stream, Bytes(count * 4)) {}

  /// Draws a gradient, and works out what the step should give. Its small elements
  /// reach the subnormal codes.
  optim::AdamWItem prepare(Sampler& sampler, const optim::AdamWOptions& options, int step,
                           Stream stream) {
    Floats gradient = sampler.normal(shape_[0]);
    for (int i = 0; i < shape_[0]; ++i) gradient[i] = std::ldexp(gradient[i], -(i % 25));
    gradient = rounded(gradient, gradient_dtype_);
    gradient_ =
        Buffer(stream, oracle::store(gradient, gradient_dtype_), sampler.offset(gradient_dtype_));
    const Floats before = mean_;
    const int mantissa = coded_ ? 3 : moment_dtype_ == DType::bf16 ? 7 : 10;
    const auto single = [](double value) { return static_cast<float>(value); };
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      const float g = options.maximize ? -gradient[i] : gradient[i];
      mean_[i] += single(1 - options.beta1) * (g - mean_[i]);
      square_[i] = single(options.beta2) * square_[i] + single(1 - options.beta2) * g * g;
      if (amsgrad_) max_square_[i] = std::max(max_square_[i], square_[i]);
      const float root = std::sqrt(amsgrad_ ? max_square_[i] : square_[i]) *
                         single(1 / std::sqrt(1 - std::pow(options.beta2, step)));
      values_[i] = values_[i] * single(1 - options.lr * options.weight_decay) -
                   single(options.lr / (1 - std::pow(options.beta1, step))) *
                       (mean_[i] / (root + single(options.eps)));
      mean_[i] = shortened(mean_[i], mantissa, step, i);
    }
    values_ = rounded(values_, dtype_);
    stored_ = coded_ ? oracle::quantize(mean_, shape_, optim::kMomentRecipe)
                     : Quantized{oracle::store(mean_, moment_dtype_)};
    const Floats nearest = stored_mean();
    for (std::size_t i = 0; i < mean_.size(); ++i) {
      if (nearest[i] != before[i] || std::abs(mean_[i]) >= std::abs(before[i])) continue;
      if (!coded_ && stored_.codes[2 * i] == 0) --stored_.codes[2 * i + 1];
      --stored_.codes[coded_ ? i : 2 * i];
    }
    mean_ = stored_mean();

    optim::AdamWItem item{
        {parameter_.data(), dtype_, shape_},
        {gradient_.data(), gradient_dtype_, shape_},
        ScaledTensor{moment_.data(), scales_.data(), shape_, optim::kMomentRecipe},
        reinterpret_cast<float*>(second_.data()),
        amsgrad_ ? reinterpret_cast<float*>(most_.data()) : nullptr,
        step};
    if (!coded_) item.first_moment = Tensor{moment_.data(), moment_dtype_, shape_};
    return item;
  }

  void check() const {
    SCOPED_TRACE(std::to_string(shape_[0]) + " elements");
    EXPECT_TRUE(same(parameter_.read(), oracle::store(values_, dtype_)));
    EXPECT_TRUE(same(moment_.read(), stored_.codes));
    EXPECT_TRUE(!coded_ || same(scales_.read(), stored_.scales));
    EXPECT_TRUE(same(second_.read(), oracle::store(square_, DType::f32)));
    EXPECT_TRUE(same(most_.read(), oracle::store(max_square_, DType::f32)));
    EXPECT_TRUE(!coded_ || rounded(mean_, DType::bf16) == mean_);
  }

 private:
  [[nodiscard]] Floats stored_mean() const {
    if (!coded_) return oracle::load(stored_.codes, moment_dtype_);
    return oracle::load(oracle::dequantize(stored_, shape_, optim::kMomentRecipe, DType::f32),
                        DType::f32);
  }

  static Floats rounded(const Floats& values, DType dtype) {
    return oracle::load(oracle::store(values, dtype), dtype);
  }

  Shape shape_;
  DType dtype_;
  DType gradient_dtype_;
  bool coded_;
  DType moment_dtype_;  ///< Unless it is coded.
  bool amsgrad_;
  Floats values_;
  Floats mean_;
  Floats square_;
  Floats max_square_;
  Quantized stored_;
  Buffer parameter_;
  Buffer gradient_;
  Buffer moment_;
  Buffer scales_;
  Buffer second_;
  Buffer most_;
};

TEST_P(AdamW, AMomentThatRoundingWouldHoldStillEqualsTheOracle) {
  Sampler sampler(52);
  std::vector<Trained> trained;
  trained.reserve(12);
  for (int i = 0; i < 12; ++i) trained.emplace_back(sampler, 515, stream);
  for (int step = 1; step <= 4; ++step) {
    const optim::AdamWOptions options{.beta1 = step == 1 ? 0 : 0.97};
    std::vector<optim::AdamWItem> items;
    items.reserve(trained.size());
    for (Trained& each : trained) items.push_back(each.prepare(sampler, options, step, stream));
    optim::adamw_step(items, options, stream);
    for (const Trained& each : trained) each.check();
  }
}

TEST_P(AdamW, AWeightWithoutGradientsComesToRest) {
  constexpr double kRate = 1e-3;
  const Shape shape{256};
  // The first block keeps one busy element, and so its scale. The second is idle as a whole.
  Floats busy(256);
  busy[0] = 1;
  const Buffer later(stream, oracle::store(busy, DType::f32));
  const Buffer first(stream, oracle::store(Floats(256, 1), DType::f32));
  for (const double beta1 : {0.9, 0.95}) {
    const Buffer weights(stream, Bytes(1024));
    const Buffer codes(stream, Bytes(256));
    const Buffer scales(stream, Bytes(8));
    const Buffer squares(stream, Bytes(1024));
    for (int step = 1; step <= 1000; ++step) {
      const optim::AdamWItem item{
          {weights.data(), DType::f32, shape},
          {(step == 1 ? first : later).data(), DType::f32, shape},
          ScaledTensor{codes.data(), scales.data(), shape, optim::kMomentRecipe},
          reinterpret_cast<float*>(squares.data()),
          nullptr,
          step};
      optim::adamw_step({&item, 1}, {.lr = kRate, .beta1 = beta1, .beta2 = 0.95}, stream);
    }
    // With an exact moment they move by 6.8 and 12.6 times the rate.
    const Floats moved = oracle::load(weights.read(), DType::f32);
    for (const auto idle : {moved.begin() + 1, moved.begin() + 129}) {
      const double mean = std::reduce(idle, idle + 127, 0.0) / 127;
      EXPECT_NEAR(-mean / kRate, beta1 == 0.9 ? 6.8 : 12.6, 1);
    }
  }
}

TEST_P(AdamW, ListsOfAnyLengthsAndDtypesEqualTheOracle) {
  Sampler sampler(51);
  for (const int rounds : {1, 6}) {  // The second list is too long for a kernel's arguments.
    std::vector<Trained> trained;
    for (int round = 0; round < rounds; ++round) {
      for (const int count : {0, 1, 3, 127, 128, 129, 515, 2048, 2051, 4097})
        trained.emplace_back(sampler, count, stream);
    }
    const optim::AdamWOptions options{.lr = 0.05, .beta2 = 0.6, .maximize = rounds == 1};
    for (int step = 1; step <= 3; ++step) {
      std::vector<optim::AdamWItem> items;
      items.reserve(trained.size());
      for (Trained& one : trained) items.push_back(one.prepare(sampler, options, step, stream));
      optim::adamw_step(items, options, stream);
      for (const Trained& one : trained) one.check();
    }
  }
}

TEST_P(AdamW, AnInfiniteGradientSpoilsItsOwnBlockAlone) {
  Floats gradient(256, 1.625);
  gradient[200] = INFINITY;
  const Buffer gradients(stream, oracle::store(gradient, DType::f32));
  const Buffer state(stream, Bytes(2312));
  const optim::AdamWItem item{
      {state.data(), DType::f32, {256}},
      {gradients.data(), DType::f32, {256}},
      ScaledTensor{state.data() + 2048, state.data() + 2304, {256}, optim::kMomentRecipe},
      reinterpret_cast<float*>(state.data() + 1024)};
  optim::adamw_step(std::span(&item, 1), {.beta1 = 0.5}, stream);
  const Bytes after = state.read();
  Bytes codes(128, 0x7D);
  codes.resize(256, 0x7F);
  EXPECT_TRUE(same(Bytes(after.begin() + 2048, after.begin() + 2304), codes));
  EXPECT_TRUE(std::isnan(oracle::load(after, DType::f32)[200]));
}

TEST(LocalAdamW, BadArgumentsAreRefusedBeforeAnythingIsWritten) {
  Floats memory(16, 1);
  const optim::AdamWItem good{{memory.data(), DType::f32, {4}},
                              {memory.data() + 4, DType::f32, {4}},
                              Tensor{memory.data() + 8, DType::f32, {4}},
                              memory.data() + 12};
  const auto refused = [&](const std::string& text, const auto& spoil) {
    optim::AdamWItem item = good;
    optim::AdamWOptions options;
    spoil(item, options);
    return throws<InvalidArgument>(text,
                                   [&] { optim::adamw_step(std::span(&item, 1), options, {}); });
  };
  EXPECT_TRUE(refused("lr is inf", [](auto&, auto& options) { options.lr = HUGE_VAL; }));
  EXPECT_TRUE(refused("eps is -1", [](auto&, auto& options) { options.eps = -1; }));
  EXPECT_TRUE(refused("eps is nan", [](auto&, auto& options) { options.eps = NAN; }));
  EXPECT_TRUE(refused("beta2 is 1", [](auto&, auto& options) { options.beta2 = 1; }));
  EXPECT_TRUE(refused("step is 0", [](auto& item, auto&) { item.step = 0; }));
  EXPECT_TRUE(refused("shape [2, 2]", [](auto& item, auto&) { item.gradient.shape = {2, 2}; }));
  EXPECT_TRUE(refused("i32", [](auto& item, auto&) { item.parameter.dtype = DType::i32; }));
  EXPECT_TRUE(refused("is null", [](auto& item, auto&) { item.second_moment = nullptr; }));
  EXPECT_TRUE(
      refused("overlaps", [](auto& item, auto&) { item.max_second_moment = item.second_moment; }));
  EXPECT_TRUE(refused("kMomentRecipe",
                      [](auto& item, auto&) { item.first_moment = ScaledTensor{.shape = {4}}; }));
  EXPECT_TRUE(refused("has 0 elements",
                      [](auto& item, auto&) { item.first_moment = Tensor{.shape = {0}}; }));
  EXPECT_EQ(memory, Floats(16, 1));
}

}  // namespace
}  // namespace fp8comm::test
