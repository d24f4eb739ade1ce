#include <cuda.h>

#include <bit>
#include <vector>

#include "src/runtime/cuda/check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/gpu_sharing.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::detail::gpu {
namespace {

/// Through the runtime, so that the library loads on a machine without a driver.
auto* find_batch_function() {
  const char* name = "cuStreamBatchMemOp";
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableLegacyStream), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableLegacyStream), name);
#endif
  if (function == nullptr) throw Unsupported(fmt::format("the CUDA driver has no {}", name));
  return reinterpret_cast<decltype(&cuStreamBatchMemOp)>(function);
}

}  // namespace

std::shared_ptr<std::byte> allocate_shareable(std::size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), fmt::format("allocating {} bytes of buffers", bytes).c_str());
  return {static_cast<std::byte*>(data), OnDevice<void*>{cudaFree}};
}

IpcHandle export_memory(std::byte* data) {
  cudaIpcMemHandle_t handle{};
  check(cudaIpcGetMemHandle(&handle, data), "cudaIpcGetMemHandle");
  return std::bit_cast<IpcHandle>(handle);
}

std::shared_ptr<std::byte> import_memory(const IpcHandle& handle) {
  void* data = nullptr;
  check(cudaIpcOpenMemHandle(&data, std::bit_cast<cudaIpcMemHandle_t>(handle),
                             cudaIpcMemLazyEnablePeerAccess),
        "cudaIpcOpenMemHandle");
  return {static_cast<std::byte*>(data), OnDevice<void*>{cudaIpcCloseMemHandle}};
}

void enable_peer_access(int device) {
  const cudaError_t status = cudaDeviceEnablePeerAccess(device, 0);
  if (status != cudaErrorPeerAccessAlreadyEnabled)
    return check(status, "cudaDeviceEnablePeerAccess");
  cudaGetLastError();
}

std::shared_ptr<void> pin(void* data, std::size_t bytes) {
  check(cudaHostRegister(data, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
        "cudaHostRegister");
  return {data, OnDevice<void*>{cudaHostUnregister}};
}

std::byte* device_address(void* pinned) {
  void* data = nullptr;
  check(cudaHostGetDevicePointer(&data, pinned, 0), "cudaHostGetDevicePointer");
  return static_cast<std::byte*>(data);
}

std::uint64_t stream_id(Stream stream) {
  unsigned long long id = 0;
  check(cudaStreamGetId(native(stream), &id), "cudaStreamGetId");
  return id;
}

void signal(std::uint32_t* own, std::span<std::uint32_t* const> awaited, std::uint32_t value,
            Stream stream) {
  static auto* const submit = find_batch_function();
  std::vector<CUstreamBatchMemOpParams> steps;
  steps.reserve(awaited.size() + 2);
  if (own != nullptr) {
    auto& write = steps.emplace_back().writeValue;
    write = {CU_STREAM_MEM_OP_WRITE_VALUE_32, reinterpret_cast<CUdeviceptr>(own)};
    write.value = value;
    write.flags = CU_STREAM_WRITE_VALUE_DEFAULT;
  }
  for (const std::uint32_t* counter : awaited) {
    auto& wait = steps.emplace_back().waitValue;
    wait = {CU_STREAM_MEM_OP_WAIT_VALUE_32, reinterpret_cast<CUdeviceptr>(counter)};
    wait.value = value;
    wait.flags = CU_STREAM_WAIT_VALUE_GEQ;
  }
  if (!awaited.empty()) {
    steps.emplace_back().memoryBarrier = {CU_STREAM_MEM_OP_BARRIER,
                                          CU_STREAM_MEMORY_BARRIER_TYPE_SYS};
  }
  const CUresult status = submit(native(stream), steps.size(), steps.data(), 0);
  // The runtime's codes are the driver's.
  check(static_cast<cudaError_t>(status), "cuStreamBatchMemOp");
}

}  // namespace fp8comm::detail::gpu
