#include "fp8comm/fill.hpp"

#include <array>
#include <bit>

#include "fp8comm/float8.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {
namespace {

/// Eight bytes of elements.
template <class T>
std::uint64_t repeated(T value) {
  std::array<T, 8 / sizeof(T)> values;
  values.fill(value);
  return std::bit_cast<std::uint64_t>(values);
}

template <class T>
std::uint64_t empty_pattern() {
  using Limits = std::numeric_limits<T>;
  return repeated(Limits::has_quiet_NaN ? Limits::quiet_NaN() : Limits::max());
}

std::uint64_t empty_pattern(DType dtype) {
  switch (dtype) {
    case DType::f64:
      return empty_pattern<double>();
    case DType::f32:
      return empty_pattern<float>();
    case DType::bf16:
      return repeated<std::uint16_t>(0x7FC0);
    case DType::f16:
      return repeated<std::uint16_t>(0x7E00);
    case DType::e4m3fn:
      return empty_pattern<Float8E4M3FN>();
    case DType::e5m2:
      return empty_pattern<Float8E5M2>();
    case DType::e4m3fnuz:
      return empty_pattern<Float8E4M3FNUZ>();
    case DType::e5m2fnuz:
      return empty_pattern<Float8E5M2FNUZ>();
    case DType::e8m0fnu:
      return empty_pattern<Float8E8M0FNU>();
    case DType::u8:
      return empty_pattern<std::uint8_t>();
    case DType::i8:
      return empty_pattern<std::int8_t>();
    case DType::i32:
      return empty_pattern<std::int32_t>();
    case DType::i64:
      return empty_pattern<std::int64_t>();
    case DType::e2m1fn_x2:
      break;
  }
  throw InvalidArgument(fmt::format("{} has no NaN; fill its bytes as u8 instead", name(dtype)));
}

}  // namespace

void fill_empty(const Tensor& tensor, Stream stream) {
  std::uint64_t pattern = 0;
  detail::TensorChecker checker("fill_empty", stream);
  checker.check_one([&] {
    checker.add(tensor, detail::TensorChecker::kWrite, "tensor");
    pattern = empty_pattern(tensor.dtype);
  });

  const detail::gpu::DeviceGuard guard(stream);
  detail::run_fill(static_cast<std::byte*>(tensor.data),
                   detail::storage_bytes(tensor.dtype, numel(tensor.shape)), pattern, stream);
}

}  // namespace fp8comm
