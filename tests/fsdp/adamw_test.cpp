#include <algorithm>
#include <cmath>
#include <functional>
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

constexpr Recipe kBlocks{Scaling::block, DType::e4m3fn, true};

/// A first moment in FP8, and its values.
struct Coded {
  Quantized stored;
  Floats values;
};

/// One block, of which each element is first divided by its unit.
Coded coded_in_units(const Floats& means, const Floats& units) {
  const Shape shape{std::ssize(means)};
  Floats ratios(means.size());
  std::ranges::transform(means, units, ratios.begin(), std::divides());
  Coded coded{oracle::quantize(ratios, shape, kBlocks)};
  coded.values =
      oracle::load(oracle::dequantize(coded.stored, shape, kBlocks, DType::f32), DType::f32);
  std::ranges::transform(coded.values, units, coded.values.begin(), std::multiplies());
  return coded;
}

/// As Fp8Moment describes it. `lowered` says which codes to take one off.
Coded coded(const Floats& means, const Floats& squares, const std::vector<bool>& lowered) {
  Coded all;
  for (std::ptrdiff_t begin = 0; begin < std::ssize(means); begin += 128) {
    const Floats block(means.begin() + begin,
                       means.begin() + std::min(begin + 128, std::ssize(means)));
    Floats units(block.size(), 1);
    bool relative = coded_in_units(block, units).values != block;
    Floats roots(block.size());
    for (std::size_t i = 0; i < block.size(); ++i) {
      const int exponent = std::max(std::ilogb(squares[begin + i]), -127);
      roots[i] = std::ldexp(1.0F, static_cast<int>(std::floor(exponent / 2.0)));
      relative = relative && std::abs(block[i]) <= 1024 * roots[i];
    }
    if (relative) units = roots;
    Quantized stored = coded_in_units(block, units).stored;
    for (std::size_t i = 0; i < block.size(); ++i) stored.codes[i] -= lowered[begin + i] ? 1 : 0;
    const Floats ratios = oracle::load(
        oracle::dequantize(stored, {std::ssize(block)}, kBlocks, DType::f32), DType::f32);
    for (std::size_t i = 0; i < block.size(); ++i) all.values.push_back(ratios[i] * units[i]);
    if (relative) stored.scales[3] |= 0x80;
    all.stored.codes.insert(all.stored.codes.end(), stored.codes.begin(), stored.codes.end());
    all.stored.scales.insert(all.stored.scales.end(), stored.scales.begin(), stored.scales.end());
  }
  return all;
}

float* floats_of(const Buffer& buffer) { return reinterpret_cast<float*>(buffer.data()); }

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
  /// are beyond the codes' range, except in every third block.
  optim::AdamWItem prepare(Sampler& sampler, const optim::AdamWOptions& options, int step,
                           Stream stream) {
    Floats gradient = sampler.normal(shape_[0]);
    for (int i = 0; i < shape_[0]; ++i)
      gradient[i] = std::ldexp(gradient[i], i / 128 % 3 == 2 ? 0 : -(i % 25));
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
    const Floats nearest = coded_ ? coded(mean_, square_, std::vector<bool>(mean_.size())).values
                                  : rounded(mean_, moment_dtype_);
    std::vector<bool> lowered(mean_.size());
    for (std::size_t i = 0; i < mean_.size(); ++i)
      lowered[i] = nearest[i] == before[i] && std::abs(mean_[i]) < std::abs(before[i]);
    store_mean(lowered);

    optim::AdamWItem item{{parameter_.data(), dtype_, shape_},
                          {gradient_.data(), gradient_dtype_, shape_},
                          optim::Fp8Moment{moment_.data(), floats_of(scales_)},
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

  /// Decodes an FP8 moment, and goes on with what that encodes to.
  void save_and_restore(Stream stream) {
    if (!coded_) return;
    const Buffer saved(stream, Bytes(mean_.size() * 2));
    const Tensor values{saved.data(), DType::bf16, shape_};
    const optim::Fp8Moment moment{moment_.data(), floats_of(scales_)};
    optim::decode_moment(moment, floats_of(second_), values, stream);
    EXPECT_TRUE(same(saved.read(), oracle::store(mean_, DType::bf16)));
    optim::encode_moment(values, floats_of(second_), moment, stream);
    const Floats before = mean_;
    store_mean(std::vector<bool>(mean_.size()));
    EXPECT_EQ(mean_, before);
    check();
  }

 private:
  void store_mean(const std::vector<bool>& lowered) {
    if (coded_) {
      Coded moment = coded(mean_, square_, lowered);
      stored_ = std::move(moment.stored);
      mean_ = std::move(moment.values);
      return;
    }
    stored_ = Quantized{oracle::store(mean_, moment_dtype_)};
    for (std::size_t i = 0; i < mean_.size(); ++i) {
      if (lowered[i] && stored_.codes[2 * i]-- == 0) --stored_.codes[2 * i + 1];
    }
    mean_ = oracle::load(stored_.codes, moment_dtype_);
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

TEST_P(AdamW, ASteadyGradientFarBelowItsBlocksLargestMovesAtTheRate) {
  constexpr int kSteps = 200;
  constexpr double kRate = 1e-3;
  const Shape shape{384};
  Floats gradient(384, 1);
  for (int i = 0; i < 384; ++i) {
    if (i % 128 != 0) gradient[i] = std::ldexp(1.3F, -20 - 15 * (i / 128));
  }
  const Buffer gradients(stream, oracle::store(gradient, DType::f32));
  const Buffer weights(stream, Bytes(1536));
  const Buffer codes(stream, Bytes(384));
  const Buffer scales(stream, Bytes(12));
  const Buffer squares(stream, Bytes(1536));
  for (int step = 1; step <= kSteps; ++step) {
    const optim::AdamWItem item{{weights.data(), DType::f32, shape},
                                {gradients.data(), DType::f32, shape},
                                optim::Fp8Moment{codes.data(), floats_of(scales)},
                                floats_of(squares),
                                nullptr,
                                step};
    optim::adamw_step({&item, 1}, {.lr = kRate, .eps = 0, .weight_decay = 0}, stream);
  }
  for (const float moved : oracle::load(weights.read(), DType::f32))
    EXPECT_NEAR(-moved / (kRate * kSteps), 1, 0.1);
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
      const optim::AdamWItem item{{weights.data(), DType::f32, shape},
                                  {(step == 1 ? first : later).data(), DType::f32, shape},
                                  optim::Fp8Moment{codes.data(), floats_of(scales)},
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
      if (step != 2) continue;
      for (Trained& one : trained) one.save_and_restore(stream);
    }
  }
}

TEST_P(AdamW, AnInfiniteGradientSpoilsItsOwnBlockAlone) {
  Floats gradient(256, 1.625);
  gradient[200] = INFINITY;
  const Buffer gradients(stream, oracle::store(gradient, DType::f32));
  const Buffer state(stream, Bytes(2312));
  const optim::AdamWItem item{{state.data(), DType::f32, {256}},
                              {gradients.data(), DType::f32, {256}},
                              optim::Fp8Moment{state.data() + 2048, floats_of(state) + 576},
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
  EXPECT_TRUE(
      refused("codes is null", [](auto& item, auto&) { item.first_moment = optim::Fp8Moment{}; }));
  EXPECT_TRUE(refused("has 0 elements",
                      [](auto& item, auto&) { item.first_moment = Tensor{.shape = {0}}; }));
  const optim::Fp8Moment moment{memory.data() + 8, memory.data() + 9};
  EXPECT_TRUE(throws<InvalidArgument>(
      "overlaps", [&] { optim::decode_moment(moment, memory.data(), good.parameter, {}); }));
  EXPECT_TRUE(throws<InvalidArgument>(
      "second_moment is null", [&] { optim::encode_moment(good.gradient, nullptr, moment, {}); }));
  EXPECT_EQ(memory, Floats(16, 1));
}

// A ScaledTensor would be read with dequantize(), which knows nothing of the second moment.
static_assert(!std::is_assignable_v<decltype(optim::AdamWItem::first_moment)&, ScaledTensor>);

}  // namespace
}  // namespace fp8comm::test
