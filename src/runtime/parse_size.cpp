#include "src/runtime/parse_size.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string>

#include "src/runtime/require.hpp"

namespace fp8comm::detail {
namespace {

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

/// The power of two that a unit stands for, or -1.
int unit_exponent(std::string_view text) {
  std::string unit(text);
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (unit.empty() || unit == "b") return 0;
  const std::size_t prefix = std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (prefix == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib")) return -1;
  return 10 * static_cast<int>(prefix + 1);
}

}  // namespace

std::size_t parse_size(std::string_view text, std::string_view what) {
  const std::string_view bare = trim(text);
  double number = 0;
  const auto [end, error] =
      std::from_chars(bare.data(), bare.data() + bare.size(), number, std::chars_format::fixed);
  const int exponent = unit_exponent(trim(bare.substr(end - bare.data())));
  FP8COMM_REQUIRE(error == std::errc() && std::isfinite(number) && number >= 0 && exponent >= 0,
                  "{} is '{}'; it takes a size such as 4096, 8K, 8MiB or 1.5G", what, text);
  // "1.024" may mean a thousand, and no count of bytes has a fraction.
  FP8COMM_REQUIRE(exponent > 0 || bare.find('.') == std::string_view::npos,
                  "{} is '{}'; a size without a unit takes digits only", what, text);
  const double bytes = std::ldexp(number, exponent);
  FP8COMM_REQUIRE(bytes < 0x1p53, "{} is '{}'; it takes less than 8192T", what, text);
  return static_cast<std::size_t>(bytes);
}

}  // namespace fp8comm::detail
