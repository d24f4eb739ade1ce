#include "kernels/seal.hpp"

#include <atomic>

#include "src/runtime/workspace.hpp"

namespace fp8comm::detail {

void run_seal(const Seal& seal, std::span<const Region> outputs, Stream stream) {
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) return cuda::launch_seal(seal, outputs, stream);
#endif
  std::atomic_ref(*seal.finished).store(seal.round);
  // A plain load could be made before the call's own.
  if (std::atomic_ref(*seal.failed).fetch_or(0) == 0) return;
  for (const auto [data, bytes, nan] : outputs)
    set_bytes(data, static_cast<int>(nan), bytes, stream);
}

}  // namespace fp8comm::detail
