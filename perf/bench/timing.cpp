#include "perf/bench/timing.hpp"

#include <algorithm>
#include <chrono>
#include <fstream>
#include <random>
#include <vector>

#include "kernels/sum.hpp"
#include "src/runtime/workspace.hpp"
#if FP8COMM_HAS_CUDA
#include "src/runtime/cuda/check.hpp"
#endif

namespace fp8comm::bench {
namespace {

void time_on_host(std::vector<double>& seconds, const std::function<void()>& job) {
  for (double& each : seconds) {
    const auto start = std::chrono::steady_clock::now();
    job();
    each = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
}

#if FP8COMM_HAS_CUDA
/// All repeats are queued before any is read, so that the GPU never waits for the host.
void time_on_gpu(std::vector<double>& seconds, Stream stream, const std::function<void()>& job) {
  using detail::gpu::check;
  std::vector<cudaEvent_t> events(seconds.size() + 1);
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event), "cudaEventCreate");
  for (cudaEvent_t event : events) {
    job();
    check(cudaEventRecord(event, detail::gpu::native(stream)), "cudaEventRecord");
  }
  detail::synchronize(stream);
  for (std::size_t i = 0; i < seconds.size(); ++i) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events[i], events[i + 1]), "cudaEventElapsedTime");
    seconds[i] = milliseconds / 1e3;
  }
  for (cudaEvent_t event : events) cudaEventDestroy(event);
}
#endif

}  // namespace

double median_seconds(Stream stream, int repeats, const std::function<void()>& job) {
  std::vector<double> seconds(repeats);
  job();
  if (!stream.is_cuda()) time_on_host(seconds, job);
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) time_on_gpu(seconds, stream, job);
#endif
  std::ranges::sort(seconds);
  return seconds[repeats / 2];
}

void fill_normal(std::byte* data, std::int64_t count, DType dtype, Stream stream) {
  const std::size_t bytes = count * size_of(dtype);
  std::size_t done = 0;
  detail::visit_wide(detail::element_of(dtype), [&]<class Wide>(Wide) {
    std::mt19937 engine(1);
    std::normal_distribution<float> normal;
    std::vector<typename Wide::Storage> values(std::min<std::int64_t>(count, 100'003));
    for (auto& value : values) value = Wide::store(normal(engine));
    done = values.size() * size_of(dtype);
    detail::copy_bytes(data, values.data(), done, stream);
  });
  for (; done < bytes; done *= 2) {
    detail::copy_bytes(data + done, data, std::min(done, bytes - done), stream);
  }
}

std::string device_name([[maybe_unused]] Stream stream) {
#if FP8COMM_HAS_CUDA
  if (stream.is_cuda()) {
    cudaDeviceProp properties{};
    detail::gpu::check(cudaGetDeviceProperties(&properties, stream.device),
                       "cudaGetDeviceProperties");
    return properties.name;
  }
#endif
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    if (line.starts_with("model name")) return "one core of" + line.substr(line.find(':') + 1);
  }
  return "one core";
}

}  // namespace fp8comm::bench
