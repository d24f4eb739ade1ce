#include "fp8comm/fill.hpp"

#include "src/runtime/arguments.hpp"
#include "src/runtime/dtypes.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/launch.hpp"

namespace fp8comm {

void fill_empty(const Tensor& tensor, Stream stream) {
  std::uint64_t pattern = 0;
  detail::TensorChecker checker("fill_empty", stream);
  checker.check_one([&] {
    checker.add(tensor, detail::TensorChecker::kWrite, "tensor");
    const auto& [name, size, empty] = detail::dtype_row(tensor.dtype);
    FP8COMM_REQUIRE(empty != 0, "{} has no NaN; fill its bytes as u8 instead", name);
    for (std::size_t byte = 0; byte < sizeof pattern; byte += size) pattern |= empty << 8 * byte;
  });

  const detail::gpu::DeviceGuard guard(stream);
  detail::run_fill(static_cast<std::byte*>(tensor.data),
                   numel(tensor.shape) * size_of(tensor.dtype), pattern, stream);
}

}  // namespace fp8comm
