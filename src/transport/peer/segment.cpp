#include "src/transport/peer/segment.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <functional>
#include <map>
#include <system_error>

#include "fp8comm/error.hpp"
#include "src/runtime/gpu_sharing.hpp"

namespace fp8comm::detail::peer {
namespace {

std::string name_of(std::uint64_t key) { return fmt::format("fp8comm-{:016x}", key); }

std::string text_of(int code) { return std::generic_category().message(code); }

/// Reports errno, and closes the file if there is one.
[[noreturn]] void fail_to_map(int file, std::size_t bytes) {
  const int code = errno;
  if (file >= 0) close(file);
  throw Unsupported(
      fmt::format("mapping {} bytes of shared memory failed: {}", bytes, text_of(code)));
}

/// This process's mapping of the segment, made from the descriptor `find_file()` if there is none.
std::shared_ptr<Segment> map_once(std::uint64_t key, std::size_t bytes,
                                  const std::function<int()>& find_file) {
  static std::mutex mutex;
  static auto& mapped = *new std::map<std::uint64_t, std::weak_ptr<Segment>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(mapped, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Segment> segment = mapped[key].lock();
  if (!segment) mapped[key] = segment = std::make_shared<Segment>(key, find_file(), bytes);
  return segment;
}

}  // namespace

std::shared_ptr<Segment> Segment::create(std::uint64_t key, std::size_t bytes) {
  return map_once(key, bytes, [&] {
    const int file = memfd_create(name_of(key).c_str(), MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, static_cast<off_t>(bytes)) != 0) fail_to_map(file, bytes);
    return file;
  });
}

std::shared_ptr<Segment> Segment::open(const Handle& handle, std::size_t bytes) {
  return map_once(handle.key, bytes, [&] {
    const std::string path = fmt::format("/proc/{}/fd/{}", handle.process, handle.file);
    // In another container, that number may belong to some other process.
    std::error_code error;
    const std::string target = std::filesystem::read_symlink(path, error);
    if (target.find(name_of(handle.key)) == std::string::npos) {
      throw Unsupported(fmt::format(
          "rank 0's shared memory is not at {} ({}); ranks must have one user and PID namespace",
          path, error ? error.message() : "it is another file"));
    }
    const int file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) fail_to_map(file, bytes);
    return file;
  });
}

Segment::Segment(std::uint64_t key, int file, std::size_t bytes)
    : key_(key), file_(file), bytes_(bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) fail_to_map(file, bytes);
  data_ = static_cast<std::byte*>(data);
}

Segment::Handle Segment::handle() const { return {key_, getpid(), file_}; }

Segment::~Segment() {
  pinned_.reset();
  munmap(data_, bytes_);
  close(file_);
}

void Segment::reserve(std::size_t offset, std::size_t bytes) const {
  int code = EINTR;
  while (code == EINTR)
    code = posix_fallocate(file_, static_cast<off_t>(offset), static_cast<off_t>(bytes));
  if (code == 0) return;
  throw OutOfMemory(
      fmt::format("peer memory needs {} bytes of shared memory: {}", bytes, text_of(code)));
}

std::byte* Segment::on_device() {
  const std::scoped_lock lock(mutex_);
  if (!pinned_) pinned_ = gpu::pin(data_, bytes_);
  return gpu::device_address(data_);
}

}  // namespace fp8comm::detail::peer
