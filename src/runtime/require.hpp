#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string_view>

#include "fp8comm/error.hpp"

/// Throws InvalidArgument with a formatted message, whose arguments cost nothing on success.
#define FP8COMM_REQUIRE(condition, ...)                           \
  do {                                                            \
    if (!(condition)) [[unlikely]] {                              \
      throw ::fp8comm::InvalidArgument(fmt::format(__VA_ARGS__)); \
    }                                                             \
  } while (false)

namespace fp8comm::detail {

/// An enumerator's row in a table that has the enum's order. `type` names the enum in the error.
template <class Enum, class Table>
const auto& row_for(Enum value, const Table& table, std::string_view type) {
  const auto index = static_cast<std::size_t>(value);
  FP8COMM_REQUIRE(index < table.size(), "{} is no {}", index, type);
  return table[index];
}

/// The position of `text` among `names`.
template <class Names>
std::size_t parse_choice(std::string_view text, const Names& names, std::string_view what) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (names[i] == text) return i;
  }
  throw InvalidArgument(
      fmt::format("{} is '{}'; it takes one of {}", what, text, fmt::join(names, ", ")));
}

}  // namespace fp8comm::detail
