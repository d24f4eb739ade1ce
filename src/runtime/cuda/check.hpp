#pragma once

#include <cuda_runtime_api.h>

#include "fp8comm/stream.hpp"
#include "src/runtime/gpu.hpp"

namespace fp8comm::detail::gpu {

/// Throws OutOfMemory or CudaError, naming `call`, unless `status` is success.
void check(cudaError_t status, const char* call);

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

int current_device();

/// A deleter that calls `release` with the resource's device current, on whichever thread it runs.
template <class Resource>
struct OnDevice {
  cudaError_t (*release)(Resource);
  int device = current_device();

  void operator()(Resource resource) const noexcept {
    try {
      const DeviceGuard guard(Stream::cuda(device));
      const RelaxedCaptureGuard outside;
      release(resource);
    } catch (...) {  // NOLINT(bugprone-empty-catch): CUDA is gone, and the resource with it.
    }
  }
};

}  // namespace fp8comm::detail::gpu
