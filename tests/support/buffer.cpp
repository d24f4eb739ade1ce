#include "tests/support/buffer.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <thread>

#include "src/runtime/gpu.hpp"
#include "tests/support/samples.hpp"
#if FP8COMM_HAS_CUDA
#include "src/runtime/cuda/check.hpp"
#endif

namespace fp8comm::test {
namespace {

constexpr std::uint8_t kGuard = 0xA5;
constexpr std::int64_t kPeriod = 15 << 18;

}  // namespace

Buffer::Buffer(Stream stream, const Bytes& content, std::size_t offset)
    : stream_(stream), size_(content.size()), guard_(offset == 0 ? 0 : 64 + offset) {
  Bytes all(size_ + 2 * guard_, kGuard);
  std::ranges::copy(content, all.data() + guard_);
  memory_ = std::make_unique<detail::Workspace>(*detail::default_allocator(), all.size(), stream);
  detail::copy_bytes(memory_->data(), all.data(), all.size(), stream);
}

Buffer::Buffer(Stream stream, std::size_t size, std::size_t offset)
    : Buffer(stream, Bytes(size, 0xC3), offset) {}

Bytes Buffer::read() const {
  Bytes all(size_ + 2 * guard_);
  detail::copy_bytes(all.data(), memory_->data(), all.size(), stream_);
  detail::synchronize(stream_);
  const Bytes guard(guard_, kGuard);
  const std::uint8_t* begin = all.data() + guard_;
  EXPECT_TRUE(same(Bytes(begin - guard_, begin), guard)) << "before the buffer";
  EXPECT_TRUE(same(Bytes(begin + size_, begin + size_ + guard_), guard)) << "behind the buffer";
  return {begin, begin + size_};
}

HugePattern::HugePattern(Stream stream, std::int64_t count, DType dtype)
    : stream_(stream),
      count_(count),
      width_(static_cast<std::int64_t>(size_of(dtype))),
      period_(oracle::store(pattern(kPeriod), dtype)),
      memory_(*detail::default_allocator(), count * width_, stream) {
  clear();
}

void HugePattern::clear() const { detail::zero_bytes(at(0), count_ * width_, stream_); }

void HugePattern::fill(std::int64_t begin, std::int64_t end) const {
  for (std::int64_t i = begin, step = 0; i < end; i += step) {
    step = std::min(end - i, kPeriod - i % kPeriod);
    detail::copy_bytes(at(i), period_.data() + i % kPeriod * width_, step * width_, stream_);
  }
}

testing::AssertionResult HugePattern::is_whole() const {
  Bytes seen(period_.size());
  for (std::int64_t i = 0; i < count_; i += kPeriod) {
    const std::size_t bytes = std::min(count_ - i, kPeriod) * width_;
    detail::copy_bytes(seen.data(), at(i), bytes, stream_);
    detail::synchronize(stream_);
    if (std::memcmp(seen.data(), period_.data(), bytes) != 0) {
      return same(seen, period_) << ", counted from element " << i;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult same(const Bytes& actual, const Bytes& expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  const auto [is, ought] = std::ranges::mismatch(actual, expected);
  if (is == actual.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "byte " << is - actual.begin() << " of " << actual.size()
                                     << " is " << int{*is} << ", not " << int{*ought};
}

OwnStream::OwnStream(bool cuda) : handle_(cuda ? detail::gpu::make_stream() : nullptr) {}

#if FP8COMM_HAS_CUDA
void stall(Stream stream, std::chrono::milliseconds time) {
  const auto sleep = [](void* argument) {
    const std::unique_ptr<decltype(time)> length(static_cast<decltype(time)*>(argument));
    std::this_thread::sleep_for(*length);
  };
  detail::gpu::check(cudaLaunchHostFunc(detail::gpu::native(stream), sleep, new auto(time)),
                     "cudaLaunchHostFunc");
}

std::size_t gpu_bytes_in_use() {
  constexpr auto kQuery =
      "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,noheader,nounits";
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant.
  const std::unique_ptr<FILE, int (*)(FILE*)> list(popen(kQuery, "r"), pclose);
  std::size_t own = 0;
  for (std::array<char, 80> line{}; list && std::fgets(line.data(), line.size(), list.get());) {
    pid_t process = 0;
    char comma = 0;
    std::size_t mebibytes = 0;
    if (std::istringstream(line.data()) >> process >> comma >> mebibytes && process == getpid())
      own += mebibytes << 20;
  }
  if (own > 0) return own;

  std::puts("nvidia-smi does not list this process, so the whole GPU's memory is watched.");
  std::size_t free = 0;
  std::size_t total = 0;
  detail::gpu::check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return total - free;
}
#else
void stall(Stream, std::chrono::milliseconds) { FAIL() << "this build has no CUDA"; }
std::size_t gpu_bytes_in_use() { throw Unsupported("this build has no CUDA"); }
#endif

void OnEachDevice::SetUp() {
  if (GetParam()) {
    FP8COMM_NEEDS_GPU();
  }
  owner_ = std::make_unique<OwnStream>(GetParam());
  stream = *owner_;
}

}  // namespace fp8comm::test
