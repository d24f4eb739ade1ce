#pragma once

#include <string>

#include "fp8comm/error.hpp"

namespace fp8comm {

/// Where a call runs, and so where all of its tensors live. A host call is complete when it
/// returns. A CUDA call is queued, and its tensors must stay valid until the stream has passed it.
///
/// A tensor on another device is an InvalidArgument. Pinned and managed memory count as being on
/// every device. A Stream does not own the CUDA stream, whose device need not be current. A call
/// restores the device that was current, and CUDA then opens a context there: on device 0, if the
/// thread has never chosen one.
struct Stream {
  int device = -1;         ///< A CUDA device's index, or -1 for the host.
  void* handle = nullptr;  ///< A cudaStream_t of that device.

  static Stream host() { return {}; }
  static Stream cuda(int device, void* handle = nullptr) {
    if (device >= 0) return {device, handle};
    throw InvalidArgument("Stream::cuda: device is " + std::to_string(device) +
                          "; it takes at least 0, and Stream::host() is the host");
  }

  [[nodiscard]] bool is_cuda() const { return device >= 0; }

  friend bool operator==(const Stream&, const Stream&) = default;
};

/// Whether this build has the CUDA kernels.
bool built_with_cuda();

/// Zero in a build without CUDA, and on a machine without a driver or a GPU.
int cuda_device_count();

}  // namespace fp8comm
