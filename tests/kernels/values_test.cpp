#include <cfenv>
#include <cmath>
#include <numeric>

#include "tests/kernels/cast_check.hpp"

namespace fp8comm::test {
namespace {

class Values : public OnEachDevice {};
FP8COMM_ON_EACH_DEVICE(Values);

Floats every_value(DType dtype) {
  Bytes bytes;
  for (int bits = 0; bits < 1 << 16; ++bits)
    bytes.insert(bytes.end(),
                 {static_cast<std::uint8_t>(bits), static_cast<std::uint8_t>(bits >> 8)});
  return oracle::load(bytes, dtype);
}

TEST_P(Values, EveryWideValueInEveryScaling) {
  for (const DType wide : {DType::bf16, DType::f16}) {
    const Floats values = every_value(wide);
    for (const DType code : kCodeTypes) {
      for (const Scaling scaling : kScalings) {
        check_cast({values, {4, 64, 256}, {scaling, code}, wide, wide}, stream);
      }
      // Each value is then its own group's amax.
      for (const Scaling scaling : {Scaling::block, Scaling::mx}) {
        check_cast({values, {1 << 16, 1}, {scaling, code}, wide, DType::f32}, stream);
      }
    }
  }
}

TEST_P(Values, EveryWideValueUnderAGivenAmax) {
  for (const DType wide : {DType::bf16, DType::f16}) {
    for (const DType code : kCodeTypes) {
      Floats values = every_value(wide);
      // Without a code for NaN, one such value would hide all the others.
      if (code != DType::e4m3fn && code != DType::e5m2)
        std::ranges::replace_if(values, [](float value) { return !std::isfinite(value); }, 0);
      for (const float amax : {448.0F, 57344.0F, 3.0F, 0.0F, 1e-12F, 3e38F, INFINITY}) {
        check_cast({values, {1 << 16}, {Scaling::tensor, code}, wide, wide, Floats{amax}}, stream);
      }
    }
  }
}

TEST_P(Values, F32NeighboursOfEveryTie) {
  for (const DType code : kCodeTypes) {
    const int sign = 1 << (oracle::bits_of(code) - 1);
    Bytes codes(code == DType::e5m2 ? 0x7C : code == DType::e4m3fn ? 0x7F : sign);
    std::iota(codes.begin(), codes.end(), 0);
    const Floats exact = oracle::load(codes, code);
    Floats values = {exact.back()};
    Bytes expected = {codes.back()};
    for (std::size_t i = 1; i < exact.size(); ++i) {
      for (const std::size_t nearest : {i - 1, i - i % 2, i + sign}) expected.push_back(nearest);
      const float tie = (exact[i - 1] + exact[i]) / 2;
      values.insert(values.end(), {std::nextafter(tie, 0.0F), tie, -std::nextafter(tie, INFINITY)});
    }
    const Shape shape{std::ssize(values)};
    EXPECT_EQ(check_cast({values, shape, {Scaling::tensor, code}}, stream).quantized.codes,
              oracle::pack(expected, shape, code));
  }
}

TEST_P(Values, EveryCodeUnderEveryKindOfScale) {
  Floats scales = {0.0F, -0.0F, -3.0F, 1e-45F, 146.3F, 3.4e38F, INFINITY, NAN};
  for (int power = -140; scales.size() < 256; ++power) scales.push_back(std::ldexp(1.37F, power));
  Quantized by_row{Bytes(256 * 256), oracle::store(scales, DType::f32)};
  Quantized mx;
  for (int exponent = 0; exponent < 256; ++exponent) mx.scales.insert(mx.scales.end(), 8, exponent);
  for (const DType code : kCodeTypes) {
    for (std::size_t i = 0; i < by_row.codes.size(); ++i)
      by_row.codes[i] = i % (1U << oracle::bits_of(code));
    mx.codes = by_row.codes;
    for (const DType wide : kWideTypes) {
      check_dequantize(by_row, {256, 256}, {Scaling::row, code}, wide, stream);
      check_dequantize(mx, {256, 256}, {Scaling::mx, code}, wide, stream);
    }
  }
}

TEST_P(Values, NarrowCodesFillBytesFromTheLowBitsAndRowsStartAnew) {
  const auto codes = [&](const Floats& values, DType code) {
    return check_cast({values, {2, 3}, {Scaling::tensor, code}}, stream).quantized.codes;
  };
  EXPECT_EQ(codes({0.5, 6, -1, 1.5, -4, 3}, DType::e2m1), (Bytes{0x71, 0x0A, 0xE3, 0x05}));
  EXPECT_EQ(codes({7.5, 0.125, -1, 0, -7.5, 2}, DType::e2m3),
            (Bytes{0x5F, 0x80, 0x02, 0xC0, 0x0F, 0x01}));
}

TEST_P(Values, TheScaleIsComputedInF32) {
  const CastResult result =
      check_cast({{3.0F, 1.234375F}, {2}, {Scaling::tensor}, DType::bf16}, stream);
  EXPECT_EQ(result.quantized.codes, (Bytes{0x7E, 0x74}));
}

TEST_P(Values, F32IsNotRoundedToBf16First) {
  EXPECT_EQ(check_cast({{448, 17.03125F}, {2}}, stream).decoded, (Floats{448, 18}));
}

TEST_P(Values, ZerosAndTinyValuesHaveFiniteScales) {
  const float tiny = std::ldexp(1.0F, -125);
  for (const Scaling scaling : kScalings) {
    EXPECT_EQ(check_cast({Floats(256), {2, 128}, {scaling}}, stream).decoded, Floats(256));
    const Floats decoded = check_cast({{tiny, -tiny, 0, 0}, {2, 2}, {scaling}}, stream).decoded;
    EXPECT_EQ(decoded, scaling == Scaling::mx ? (Floats{tiny, -tiny, 0, 0}) : Floats(4));
  }
}

TEST_P(Values, AGivenAmaxSaturatesFiniteValuesAlone) {
  CastCase c{{448, 464, 465, 1000, -1000, INFINITY}, {6}, {Scaling::tensor}};
  c.amax = Floats{448};
  EXPECT_EQ(check_cast(c, stream).quantized.codes, (Bytes{0x7E, 0x7E, 0x7E, 0x7E, 0xFE, 0x7F}));
}

TEST_P(Values, AGivenAmaxHidesNoInfInAFormatWithoutNan) {
  for (const Scaling scaling : kScalings) {
    for (const DType code : {DType::e2m5, DType::e2m3, DType::e2m1}) {
      CastCase c{Floats(2 * 300 * 130, 1), {2, 300, 130}, {scaling, code}};
      c.amax = oracle::amax(c.values, c.shape, scaling);
      c.values[129] = -INFINITY;
      const Floats decoded = check_cast(c, stream).decoded;
      EXPECT_TRUE(std::isnan(decoded[128]));
      EXPECT_EQ(std::isnan(decoded.back()), scaling == Scaling::tensor);
    }
  }
}

TEST_P(Values, MxScalesAtTheEndsOfTheirRange) {
  const Floats decoded = check_dequantize({Bytes(4, 0x38), {0, 134, 254, 255}}, {4, 1},
                                          {Scaling::mx}, DType::f32, stream);
  EXPECT_EQ(decoded[0], std::ldexp(1.0F, -127));
  EXPECT_EQ(decoded[1], 128);
  EXPECT_EQ(decoded[2], std::ldexp(1.0F, 127));
  EXPECT_TRUE(std::isnan(decoded[3]));
}

TEST_P(Values, ANonFiniteValueSpoilsItsGroupAlone) {
  for (const float bad : {NAN, INFINITY}) {
    Floats values(256, 1);
    values[130] = bad;
    Bytes expected(128, 0x7E);
    expected.resize(256, 0x7F);
    EXPECT_EQ(check_cast({values, {256}}, stream).quantized.codes, expected);
  }
}

TEST(LocalHost, CastsIgnoreTheCallersRoundingMode) {
  const Floats values = Sampler(1).values(128, DType::f32);
  const Buffer input(Stream::host(), oracle::store(values, DType::f32));
  const Buffer codes(Stream::host(), 128);
  const Buffer scale(Stream::host(), 4);
  const ConstTensor wide{input.data(), DType::f32, {128}};
  const ScaledTensor scaled{codes.data(), scale.data(), {128}};
  std::fesetround(FE_UPWARD);
  quantize({wide, scaled}, Stream::host());
  const int mode = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(mode, FE_UPWARD);
  EXPECT_TRUE(same(codes.read(), oracle::quantize(values, {128}, {}).codes));
}

}  // namespace
}  // namespace fp8comm::test
