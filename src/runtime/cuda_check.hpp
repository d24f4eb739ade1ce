#pragma once

#include <cuda_runtime_api.h>

#include "fp8comm/stream.hpp"

namespace fp8comm::detail::gpu {

/// Throws OutOfMemory or CudaError, naming `call`, unless `status` is success.
void check(cudaError_t status, const char* call);

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace fp8comm::detail::gpu
