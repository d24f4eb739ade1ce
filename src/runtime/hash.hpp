#pragma once

#include <cstdint>
#include <string_view>

namespace fp8comm::detail {

/// A digest of integers that, unlike std::hash, is the same in every process.
class Hash {
 public:
  template <class... Values>
  void add(Values... values) {
    (mix(static_cast<std::uint64_t>(values)), ...);
  }

  void add_text(std::string_view text) {
    for (const char letter : text) add(letter);
  }

  [[nodiscard]] std::uint64_t value() const { return state_; }

 private:
  /// Each step is invertible, so lists that differ in one value never collide.
  void mix(std::uint64_t value) {
    state_ = (state_ ^ value) * 0x9E3779B97F4A7C15U;
    state_ ^= state_ >> 29;
  }

  std::uint64_t state_ = 1;
};

template <class... Values>
std::uint64_t hash_of(Values... values) {
  Hash hash;
  hash.add(values..., 0);
  return hash.value();
}

inline std::uint64_t hash_of_text(std::string_view text) {
  Hash hash;
  hash.add_text(text);
  return hash.value();
}

}  // namespace fp8comm::detail
