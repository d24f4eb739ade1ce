#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <memory>
#include <string>

#include "fp8comm/fp8comm.hpp"
#include "src/runtime/workspace.hpp"
#include "tests/support/oracle.hpp"

namespace fp8comm::test {

/// Memory of the host or a GPU, at an offset from an aligned address and between guard bytes. At
/// offset zero it has no guards, so that a sanitizer sees a read beyond it. If empty it is null.
class Buffer {
 public:
  Buffer(Stream stream, const Bytes& content, std::size_t offset = 0);
  /// Filled with a byte that no test expects.
  Buffer(Stream stream, std::size_t size, std::size_t offset = 0);

  [[nodiscard]] std::byte* data() const { return size_ == 0 ? nullptr : memory_->data() + guard_; }
  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(size_); }

  /// Waits for the stream. Fails the test if a guard has changed.
  [[nodiscard]] Bytes read() const;

 private:
  Stream stream_;
  std::size_t size_;
  std::size_t guard_;
  std::unique_ptr<detail::Workspace> memory_;
};

/// More than 2^31 elements, of which number i is (i mod 15) - 7.
class HugePattern {
 public:
  static constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 256;

  /// Zeroed.
  HugePattern(Stream stream, std::int64_t count, DType dtype);

  [[nodiscard]] std::byte* at(std::int64_t i) const { return memory_.data() + i * width_; }
  void clear() const;
  void fill(std::int64_t begin, std::int64_t end) const;
  [[nodiscard]] testing::AssertionResult is_whole() const;

 private:
  Stream stream_;
  std::int64_t count_;
  std::int64_t width_;
  Bytes period_;
  detail::Workspace memory_;
};

/// Of this process or, where a container hides its id from the driver, of all on the current GPU.
std::size_t gpu_bytes_in_use();

/// Names the first byte that differs.
testing::AssertionResult same(const Bytes& actual, const Bytes& expected);

/// Whether `call` throws E with `text` in its message.
template <class E, class Call>
testing::AssertionResult throws(const std::string& text, const Call& call) {
  try {
    call();
  } catch (const E& error) {
    if (std::string(error.what()).find(text) != std::string::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// The host, or a new stream of GPU 0 that lasts as long as this.
class OwnStream {
 public:
  explicit OwnStream(bool cuda);

  operator Stream() const { return handle_ ? Stream::cuda(0, handle_.get()) : Stream::host(); }

 private:
  std::shared_ptr<void> handle_;
};

/// Holds a CUDA stream back, and returns at once.
void stall(Stream stream, std::chrono::milliseconds time);

/// Runs each test on the host and on a GPU.
class OnEachDevice : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override;

  Stream stream;

 private:
  std::unique_ptr<OwnStream> owner_;
};

#define FP8COMM_ON_EACH_DEVICE(Suite)                     \
  INSTANTIATE_TEST_SUITE_P(Local, Suite, testing::Bool(), \
                           [](const auto& test) { return test.param ? "cuda" : "host"; })

#define FP8COMM_NEEDS_GPU() \
  if (::fp8comm::cuda_device_count() == 0) GTEST_SKIP() << "there is no GPU"

}  // namespace fp8comm::test
