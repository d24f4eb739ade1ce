#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <limits>

#include "fp8comm/error.hpp"
#include "perf/sweep/memory.hpp"

namespace fp8comm::perf {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

/// What follows the colon on the first line that starts with `key`, or nothing.
std::string read_field(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.find(':') + 2, line.size()));
  }
  return {};
}

class HostMemory final : public Memory {
 public:
  [[nodiscard]] Stream stream() const override { return Stream::host(); }

  [[nodiscard]] std::string name() const override {
    const std::string model = read_field("/proc/cpuinfo", "model name");
    return model.empty() ? "CPU" : model;
  }

  [[nodiscard]] std::string gpu_id() const override { return {}; }

  [[nodiscard]] std::size_t free_bytes() const override {
    const std::string kibibytes = read_field("/proc/meminfo", "MemAvailable");
    std::size_t bytes =
        kibibytes.empty() ? std::numeric_limits<std::size_t>::max() : std::stoull(kibibytes) * 1024;
    // A container sees the whole machine's memory, but is killed at its own limit.
    for (const char* path :
         {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
      if (std::size_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
    }
    return bytes;
  }

  [[nodiscard]] Buffer allocate(std::size_t bytes) const override {
    const bool huge = bytes >= kHugePage;
    void* data = nullptr;
    if (posix_memalign(&data, huge ? kHugePage : 64, bytes) != 0) {
      throw OutOfMemory(fmt::format("the host has no memory for {}", format_bytes(bytes)));
    }
    // Faulting in small pages would take longer than the check that fills them. It is only a hint.
    if (huge) madvise(data, bytes, MADV_HUGEPAGE);
    return {data, bytes, [](void* block) { std::free(block); }};
  }

  [[nodiscard]] Buffer allocate_staging(std::size_t bytes) const override {
    return allocate(bytes);
  }

  void copy(std::byte* target, std::span<const std::byte> source) const override {
    std::ranges::copy(source, target);
  }

  void fill(std::span<std::byte> target, std::byte value) const override {
    std::ranges::fill(target, value);
  }

  void synchronize() const override {}
};

}  // namespace

const Memory& host_memory() {
  static const HostMemory memory;
  return memory;
}

}  // namespace fp8comm::perf
