#include <cmath>

#include "tests/support/buffer.hpp"

namespace fp8comm::test {
namespace {

class Fill : public OnEachDevice {};
FP8COMM_ON_EACH_DEVICE(Fill);

constexpr std::pair<DType, std::uint64_t> kEmptyValues[] = {
    {DType::e4m3fn, 0x7F},
    {DType::e5m2, 0x7F},
    {DType::e4m3fnuz, 0x80},
    {DType::e5m2fnuz, 0x80},
    {DType::e8m0fnu, 0xFF},
    {DType::f16, 0x7E00},
    {DType::bf16, 0x7FC0},
    {DType::f32, 0x7FC00000},
    {DType::u8, 0xFF},
    {DType::i8, 0x7F},
    {DType::i32, 0x7FFFFFFF},
    {DType::i64, 0x7FFFFFFFFFFFFFFF},
    {DType::f64, 0x7FF8000000000000},
};

Bytes repeat(std::uint64_t value, std::size_t width, std::size_t count) {
  Bytes bytes(width * count);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = value >> i % width * 8;
  return bytes;
}

TEST_P(Fill, EachDtypeAtOffsetsAndLengths) {
  for (const auto& [dtype, value] : kEmptyValues) {
    const std::size_t width = size_of(dtype);
    for (const std::size_t offset : {0, 1, 31}) {
      for (const std::int64_t length : {0, 1, 15, 17, 4097, 16384}) {
        const Buffer buffer(stream, length * width, offset * width);
        fill_empty({buffer.data(), dtype, {length}}, stream);
        EXPECT_TRUE(same(buffer.read(), repeat(value, width, length)))
            << length << " of " << name(dtype) << " at " << offset;
      }
    }
  }
}

TEST_P(Fill, HugeTensorsWrapNoIndex) {
  constexpr std::int64_t kBytes = HugePattern::kCount;
  constexpr std::int64_t kStep = 1 << 22;
  const HugePattern memory(stream, kBytes, DType::e4m3fn);
  for (const auto& [dtype, value] : {kEmptyValues[0], kEmptyValues[5]}) {
    const auto width = static_cast<std::int64_t>(size_of(dtype));
    fill_empty({memory.at(0), dtype, {kBytes / width}}, stream);
    const Bytes expected = repeat(value, width, kStep / width);
    Bytes seen(kStep);
    for (std::int64_t at = 0; at < kBytes; at += kStep) {
      detail::copy_bytes(seen.data(), memory.at(std::min(at, kBytes - kStep)), kStep, stream);
      detail::synchronize(stream);
      ASSERT_TRUE(seen == expected) << name(dtype) << " from byte " << at;
    }
  }
}

TEST(LocalFillRefusals, NothingIsWritten) {
  const Buffer buffer(Stream::host(), 16);
  const auto refuses = [](const std::string& text, const Tensor& tensor) {
    return throws<InvalidArgument>(text, [&] { fill_empty(tensor, Stream::host()); });
  };
  EXPECT_TRUE(refuses("fill_empty: e2m1fn_x2 has no NaN", {buffer.data(), DType::e2m1fn_x2, {4}}));
  EXPECT_TRUE(refuses("tensor is null", {nullptr, DType::u8, {4}}));
  EXPECT_TRUE(refuses("alignment of 4", {buffer.data() + 1, DType::f32, {2}}));
  EXPECT_TRUE(refuses("negative length", {buffer.data(), DType::u8, {-1}}));
  EXPECT_TRUE(throws<Error>(
      "CUDA", [&] { fill_empty({buffer.data(), DType::u8, {4}}, Stream::cuda(99)); }));
  EXPECT_EQ(buffer.read(), Bytes(16, 0xC3));
}

/// Checks every limit against the values that the format's definition gives to its codes.
template <class T>
void check_limits(int mantissa_bits, int bias, double largest, std::uint8_t nan) {
  using Limits = std::numeric_limits<T>;
  static_assert(sizeof(T) == 1 && std::is_trivially_copyable_v<T> && Limits::is_specialized);
  SCOPED_TRACE(name(T::dtype));
  const bool has_sign = mantissa_bits > 0;
  const auto value = [&](T code) {
    if (!has_sign) return std::ldexp(1.0, code.bits - bias);
    const int exponent = (code.bits & 0x7F) >> mantissa_bits;
    const double fraction = std::ldexp(code.bits % (1 << mantissa_bits), -mantissa_bits);
    return (code.bits < 0x80 ? 1 : -1) *
           std::ldexp((exponent > 0 ? 1 : 0) + fraction, std::max(exponent, 1) - bias);
  };
  const double smallest = std::ldexp(1.0, has_sign ? 1 - bias : -bias);
  EXPECT_EQ(Limits::is_signed, has_sign);
  EXPECT_EQ(Limits::quiet_NaN().bits, nan);
  EXPECT_EQ(Limits::has_infinity, T::dtype == DType::e5m2);
  EXPECT_EQ(value(Limits::max()), largest);
  EXPECT_EQ(value(Limits::lowest()), has_sign ? -largest : smallest);
  EXPECT_EQ(value(Limits::min()), smallest);
  EXPECT_EQ(value(Limits::denorm_min()), std::ldexp(smallest, -mantissa_bits));
  EXPECT_EQ(value(Limits::epsilon()), std::ldexp(1.0, -mantissa_bits));
  EXPECT_EQ(value(Limits::round_error()), 0.5);
  EXPECT_EQ(Limits::min_exponent, std::ilogb(smallest) + 1);
  EXPECT_EQ(Limits::max_exponent, std::ilogb(largest) + 1);
  EXPECT_EQ(Limits::min_exponent10, std::ceil(std::log10(smallest)));
  EXPECT_EQ(Limits::max_exponent10, std::floor(std::log10(largest)));
  EXPECT_EQ(Limits::max_digits10, std::ceil(1 + (mantissa_bits + 1) * std::log10(2.0)));
}

TEST(LocalFloat8, Limits) {
  check_limits<Float8E4M3FN>(3, 7, 448, 0x7F);
  check_limits<Float8E5M2>(2, 15, 57344, 0x7F);
  check_limits<Float8E4M3FNUZ>(3, 8, 240, 0x80);
  check_limits<Float8E5M2FNUZ>(2, 16, 57344, 0x80);
  check_limits<Float8E8M0FNU>(0, 127, 0x1p127, 0xFF);
  static_assert(std::numeric_limits<Float8E5M2>::infinity().bits == 0x7C);
  static_assert(std::numeric_limits<Float8E5M2>::signaling_NaN().bits == 0x7D);
}

}  // namespace
}  // namespace fp8comm::test
