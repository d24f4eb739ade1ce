#include "tests/support/buffer.hpp"

namespace fp8comm::test {
namespace {

class LocalCastRefusals : public testing::Test {
 protected:
  LocalCastRefusals() {
    item.input = {input.data(), DType::f32, {2, 128}};
    item.output = {codes.data(), scales.data(), {2, 128}};
  }

  /// The bad item comes second, and the first must stay unwritten.
  template <class E = InvalidArgument>
  void expect_refusal(const std::string& text, Stream stream = Stream::host()) {
    const Buffer spare(Stream::host(), 8);
    const Bytes before = spare.read();
    std::vector<QuantizeItem> items(2, item);
    items[0].input = {input.data(), DType::f32, {4}};
    items[0].output = {spare.data(), spare.data() + 4, {4}};
    EXPECT_TRUE(throws<E>(text, [&] { quantize(items, stream); }));
    EXPECT_EQ(spare.read(), before);
  }

  Buffer input{Stream::host(), 1028};
  Buffer codes{Stream::host(), 256};
  Buffer scales{Stream::host(), 8};
  QuantizeItem item;
};

TEST_F(LocalCastRefusals, NullData) {
  item.output.scale = nullptr;
  expect_refusal("quantize: item 1: output.scale is null");
}

TEST_F(LocalCastRefusals, APointerBetweenElements) {
  item.input.data = input.data() + 2;
  expect_refusal("needs an alignment of 4 bytes");
}

TEST_F(LocalCastRefusals, DifferentShapes) {
  item.output.shape = {256};
  expect_refusal("shape [2, 128] and the scaled one [256]");
}

TEST_F(LocalCastRefusals, ANegativeLength) {
  item.input.shape = item.output.shape = {-2, -128};
  expect_refusal("negative length");
}

TEST_F(LocalCastRefusals, ACountThatOverflows) {
  item.input.shape = item.output.shape = {std::int64_t{1} << 32, std::int64_t{1} << 32};
  expect_refusal("beyond the limit");
}

TEST_F(LocalCastRefusals, TilesOfAVector) {
  item.input.shape = item.output.shape = {256};
  item.output.recipe.scaling = Scaling::tile;
  expect_refusal("tile scaling needs two dimensions");
}

TEST_F(LocalCastRefusals, WrongDtypes) {
  item.output.recipe.dtype = DType::e8m0fnu;
  expect_refusal("it takes e4m3fn or e5m2");
  item.input.dtype = DType::i32;
  expect_refusal("casts take f32, bf16 or f16");
}

TEST_F(LocalCastRefusals, Overlap) {
  item.output.data = input.data() + 1023;
  expect_refusal("overlaps input of item 1");
}

TEST_F(LocalCastRefusals, ADeviceThatIsNotThere) {
  expect_refusal<Error>("CUDA", Stream::cuda(99));
}

}  // namespace
}  // namespace fp8comm::test
