#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include "perf/sweep/memory.hpp"
#include "src/runtime/cuda/check.hpp"

namespace fp8comm::perf {
namespace {

using detail::gpu::check;

class CudaMemory final : public Memory {
 public:
  explicit CudaMemory(int device) : device_(device) {
    check(cudaSetDevice(device), "cudaSetDevice");
    check(cudaGetDeviceProperties(&properties_, device), "cudaGetDeviceProperties");
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  }
  CudaMemory(const CudaMemory&) = delete;
  CudaMemory& operator=(const CudaMemory&) = delete;
  ~CudaMemory() override { cudaStreamDestroy(stream_); }

  [[nodiscard]] Stream stream() const override { return Stream::cuda(device_, stream_); }

  [[nodiscard]] std::string name() const override { return properties_.name; }

  [[nodiscard]] std::string gpu_id() const override {
    return {properties_.uuid.bytes, sizeof properties_.uuid.bytes};
  }

  [[nodiscard]] std::size_t free_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return free;
  }

  [[nodiscard]] Buffer allocate(std::size_t bytes) const override {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes), "cudaMalloc");
    return {data, bytes, [](void* block) { cudaFree(block); }};
  }

  [[nodiscard]] Buffer allocate_staging(std::size_t bytes) const override {
    void* data = nullptr;
    check(cudaMallocHost(&data, bytes), "cudaMallocHost");
    return {data, bytes, [](void* block) { cudaFreeHost(block); }};
  }

  void copy(std::byte* target, std::span<const std::byte> source) const override {
    if (source.empty()) return;
    check(cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyDefault, stream_),
          "cudaMemcpyAsync");
  }

  void fill(std::span<std::byte> target, std::byte value) const override {
    if (target.empty()) return;
    check(cudaMemsetAsync(target.data(), std::to_integer<int>(value), target.size(), stream_),
          "cudaMemsetAsync");
  }

  void synchronize() const override {
    check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
  }

 private:
  int device_;
  cudaDeviceProp properties_{};
  cudaStream_t stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Memory> make_cuda_memory(int device) {
  return std::make_unique<CudaMemory>(device);
}

std::string cuda_version() {
  return fmt::format("{}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

}  // namespace fp8comm::perf
