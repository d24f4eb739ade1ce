#pragma once

#include <array>
#include <concepts>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "src/plan/builder.hpp"
#include "src/runtime/hash.hpp"

namespace fp8comm::detail {

/// A call whose arguments have been checked, and its plans, each from its first use.
struct PreparedCall {
  CallSpec spec;
  std::function<void(PlanBuilder&, const CallSpec&)> planner;
  /// With and without peer memory, and the transport's links. A call that a CUDA graph captures
  /// can neither use the first nor connect the second.
  std::array<std::optional<Plan>, 4> plans;
};

/// All of a call's arguments but their pointers. Keys are compared whole, never by a hash alone.
class CallKey {
 public:
  template <class... Values>
  explicit CallKey(const Values&... values) {
    add(values...);
  }

  template <class... Values>
  [[gnu::flatten]] void add(const Values&... values) {
    (put(values), ...);
  }

  friend bool operator==(const CallKey& a, const CallKey& b) { return a.bytes() == b.bytes(); }

  [[nodiscard]] std::string bytes() const { return bytes_.substr(0, size_); }

 private:
  /// Seven bits a byte, with the eighth set if more follow, since most values are small.
  template <class Value>
    requires std::integral<Value> || std::is_enum_v<Value>
  void put(Value value) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): extending a sign keeps values distinct.
    auto rest = static_cast<std::uint64_t>(value);
    constexpr std::size_t kLongest = 10;
    if (size_ + kLongest > bytes_.size()) [[unlikely]]
      bytes_.resize(4 * (size_ + kLongest));
    // A store of a char might alias the members, so they are read once.
    char* const data = bytes_.data();
    std::size_t size = size_;
    for (; rest >= 0x80; rest >>= 7) data[size++] = static_cast<char>(rest | 0x80);
    data[size] = static_cast<char>(rest);
    size_ = size + 1;
  }

  template <std::ranges::sized_range List>
  void put(const List& list) {
    put(std::ranges::size(list));
    for (const auto& value : list) put(value);
  }

  template <class Value>
  void put(const std::optional<Value>& value) {
    put(value.has_value());
    if (value) put(*value);
  }

  template <class... Tensors>
  void put(const std::variant<Tensors...>& tensor) {
    put(tensor.index());
    std::visit([&](const auto& held) { this->put(held); }, tensor);
  }

  // These name every member, so that a new one does not compile until it is in the key.

  void put(const Recipe& recipe) {
    const auto& [scaling, dtype, pow2, stochastic, seed] = recipe;
    add(scaling, dtype, pow2, stochastic, seed);
  }

  template <class Plain>
    requires std::same_as<Plain, Tensor> || std::same_as<Plain, ConstTensor>
  void put(const Plain& tensor) {
    const auto& [data, dtype, shape] = tensor;
    add(dtype, shape);
  }

  template <class Scaled>
    requires std::same_as<Scaled, ScaledTensor> || std::same_as<Scaled, ConstScaledTensor>
  void put(const Scaled& tensor) {
    const auto& [data, scale, shape, recipe] = tensor;
    add(shape, recipe);
  }

  std::string bytes_;
  std::size_t size_ = 0;  ///< The bytes beyond it are room to grow.
};

/// A communicator's recent calls. Beyond its budget of memory it drops the least recently used.
class CallCache {
 public:
  explicit CallCache(int ranks);

  /// The call with this key, which `prepare` makes if there is none. Valid until the next find().
  PreparedCall& find(const CallKey& key, const std::function<PreparedCall()>& prepare);

 private:
  struct Entry {
    PreparedCall call;
    std::size_t spec_bytes = 0;
    std::uint64_t last_use = 0;

    [[nodiscard]] std::size_t bytes() const;
  };

  void shrink_to_budget();

  std::size_t budget_;
  std::uint64_t uses_ = 0;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace fp8comm::detail
