#include "src/runtime/names.hpp"
#include "src/runtime/parse_size.hpp"
#include "tests/support/buffer.hpp"

namespace fp8comm::test {
namespace {

TEST(LocalParse, SizesAsPeopleTypeThem) {
  for (const char* text :
       {"8388608", "8M", "8m", "8MiB", "8 MB", " 8mb\r\n", "8192K", "0.0078125G"}) {
    EXPECT_EQ(detail::parse_size(text, "it"), 8 << 20) << text;
  }
}

TEST(LocalParse, WhatIsNoSizeIsNamed) {
  for (const std::string text :
       {"", "M", "-1", "8X", "8MM", "1,024", "1.024", "1e3", "inf", "9999T"}) {
    EXPECT_TRUE(
        throws<InvalidArgument>("-b is '" + text + "'", [&] { detail::parse_size(text, "-b"); }));
  }
}

TEST(LocalParse, NamesRoundTripAndAMisspellingListsThem) {
  EXPECT_EQ(detail::parse_scaling(name(Scaling::mx)), Scaling::mx);
  EXPECT_TRUE(throws<InvalidArgument>("tensor, row, block, tile, mx",
                                      [] { detail::parse_scaling("blok"); }));
}

}  // namespace
}  // namespace fp8comm::test
