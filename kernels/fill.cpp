#include "fp8comm/fill.hpp"

#include <array>
#include <bit>
#include <cstring>

#include "fp8comm/float8.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"
#include "src/runtime/workspace.hpp"
#if FP8COMM_HAS_CUDA
#include "kernels/cuda/fill.hpp"
#endif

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

void fill_on_host(std::byte* data, std::size_t bytes, std::uint64_t pattern) {
  std::size_t done = 0;
  for (; bytes - done >= sizeof pattern; done += sizeof pattern) {
    std::memcpy(data + done, &pattern, sizeof pattern);
  }
  std::memcpy(data + done, &pattern, bytes - done);
}

}  // namespace

void fill_empty(const Tensor& tensor, Stream stream) {
  std::uint64_t pattern = 0;
  detail::Footprint footprint("fill_empty", stream);
  footprint.check_one([&] {
    footprint.add(tensor, detail::Footprint::kWrite, "tensor");
    pattern = empty_pattern(tensor.dtype);
  });

  const detail::gpu::DeviceGuard guard(stream);
  auto* const data = static_cast<std::byte*>(tensor.data);
  const std::size_t bytes = numel(tensor.shape) * size_of(tensor.dtype);
  if (bytes == 0) return;
  if (std::rotl(pattern, 8) == pattern) {
    return detail::set_bytes(data, static_cast<std::uint8_t>(pattern), bytes, stream);
  }
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) return detail::cuda::fill(data, bytes, pattern, stream);
#endif
  fill_on_host(data, bytes, pattern);
}

}  // namespace fp8comm
