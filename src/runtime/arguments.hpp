#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "fp8comm/error.hpp"
#include "fp8comm/tensor.hpp"
#include "src/runtime/device_check.hpp"

// Checks of arguments that several calls share. They throw InvalidArgument.

namespace fp8comm::detail {

/// Such as "[3, 5]".
std::string describe(std::span<const std::int64_t> lengths);

/// Counts `dim` from the end if it is negative. Throws InvalidArgument if `shape` has no such one.
int resolve_dim(int dim, std::span<const std::int64_t> shape);

void require_cuda_device(int device, std::string_view operation);

/// Refuses cudaStreamPerThread. An object that keeps a stream may use it from another thread, where
/// that handle names another stream.
void require_fixed_stream(Stream stream);

void require_rank_limit(int size);

void require_rank(int rank, int ranks, std::string_view operation, std::string_view argument);

inline bool is_wide(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

void require_wide(DType dtype, std::string_view argument);

void require_valid(const Recipe& recipe, const Shape& shape);

/// Runs `check`. If that throws InvalidArgument or Unsupported, `prefix()` is put before the
/// message.
template <class Prefix, class Check>
auto with_error_prefix(Prefix prefix, Check check) {
  try {
    return check();
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(prefix() + error.what());
  } catch (const Unsupported& error) {
    throw Unsupported(prefix() + error.what());
  }
}

/// Checks the tensors of one call. add() checks a tensor's pointer and size at once. When
/// check_items() or check_one() ends, all that was added must be on the stream's device, and
/// nothing that is written may overlap anything else.
class TensorChecker {
 public:
  enum Access : std::uint8_t { kRead, kWrite };

  TensorChecker(std::string_view operation, Stream stream)
      : operation_(operation), device_check_(stream) {}

  /// Runs `check(i)` for every item, and adds the operation and the item to what it throws.
  template <class Check>
  void check_items(std::size_t count, Check check) {
    require_item_limit(count);
    ranges_.reserve(2 * count);
    for (item_ = 0; item_ < count; ++item_)
      with_error_prefix([&] { return prefix(count); }, [&] { check(item_); });
    check_ranges();
  }

  /// The same, for a call that takes no list.
  template <class Check>
  void check_one(Check check) {
    check_items(1, [&](std::size_t) { check(); });
  }

  void add(const ConstTensor& tensor, Access access, std::string_view argument);
  void add(const Tensor& tensor, Access access, std::string_view argument);  ///< Copies no shape.
  void add(const ConstScaledTensor& tensor, Access access, std::string_view argument);

  template <class Plain, class Scaled>
  void add_either(const std::variant<Plain, Scaled>& tensor, Access access,
                  std::string_view argument) {
    std::visit([&](const auto& held) { add(held, access, argument); }, tensor);
  }

  /// Checks only the device, for memory that may overlap.
  void require_on_device(const void* data, std::string_view argument);

 private:
  struct Range {
    std::uintptr_t begin;
    std::uintptr_t end;
    Access access;
    std::size_t item;
    std::string_view argument;
    std::string_view member;
  };

  void add(const void* data, std::int64_t count, DType dtype, Access access,
           std::string_view argument, std::string_view member);
  [[nodiscard]] std::string prefix(std::size_t count) const;
  void require_item_limit(std::size_t count) const;
  void check_ranges();

  std::string_view operation_;
  DeviceCheck device_check_;
  std::size_t item_ = 0;
  std::size_t bytes_ = 0;
  std::vector<Range> ranges_;
};

}  // namespace fp8comm::detail
