#include "src/transport/peer/segment.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <system_error>

#include "fp8comm/error.hpp"
#include "src/runtime/gpu_sharing.hpp"

namespace fp8comm::detail::peer {
namespace {

std::string name_of(std::uint64_t key) { return fmt::format("/fp8comm-{:016x}", key); }

std::string text_of(int code) { return std::generic_category().message(code); }

}  // namespace

std::shared_ptr<Segment> Segment::open(std::uint64_t key, std::size_t bytes, bool create) {
  static std::mutex mutex;
  static auto& mapped = *new std::map<std::uint64_t, std::weak_ptr<Segment>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(mapped, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Segment> segment = mapped[key].lock();
  if (!segment) mapped[key] = segment = std::make_shared<Segment>(key, bytes, create);
  return segment;
}

void Segment::forget(std::uint64_t key) noexcept { shm_unlink(name_of(key).c_str()); }

Segment::Segment(std::uint64_t key, std::size_t bytes, bool create)
    : file_(shm_open(name_of(key).c_str(), O_RDWR | (create ? O_CREAT | O_EXCL : 0), 0600)),
      bytes_(bytes) {
  const bool sized = file_ >= 0 && (!create || ftruncate(file_, static_cast<off_t>(bytes)) == 0);
  void* data =
      sized ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0) : MAP_FAILED;
  if (data == MAP_FAILED) {
    const int code = errno;
    if (file_ >= 0) close(file_);
    throw Unsupported(fmt::format("mapping {} bytes of {}/dev/shm failed: {}", bytes,
                                  create ? "" : "rank 0's ", text_of(code)));
  }
  data_ = static_cast<std::byte*>(data);
}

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
      fmt::format("peer memory needs {} bytes of /dev/shm: {}", bytes, text_of(code)));
}

std::byte* Segment::on_device() {
  const std::scoped_lock lock(mutex_);
  if (!pinned_) pinned_ = gpu::pin(data_, bytes_);
  return gpu::device_address(data_);
}

}  // namespace fp8comm::detail::peer
