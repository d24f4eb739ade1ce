
#include "src/runtime/device_check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/gpu_sharing.hpp"

namespace fp8comm {

bool built_with_cuda() { return false; }

int cuda_device_count() { return 0; }

namespace detail::gpu {

DeviceGuard::DeviceGuard(Stream stream) {
  if (stream.is_cuda()) throw_no_cuda();
}
DeviceGuard::~DeviceGuard() = default;
ProfilerRange::ProfilerRange(std::string_view) {}
ProfilerRange::~ProfilerRange() = default;
RelaxedCaptureGuard::RelaxedCaptureGuard() noexcept = default;
RelaxedCaptureGuard::~RelaxedCaptureGuard() = default;

Allocation allocation_at(std::uintptr_t) { return {}; }

void set_device(int) { throw_no_cuda(); }
Event record(Stream) { throw_no_cuda(); }
bool is_done(const Event&) { throw_no_cuda(); }
void order_after(Stream, const Event&) { throw_no_cuda(); }
void synchronize(Stream) { throw_no_cuda(); }
std::shared_ptr<void> make_stream() { throw_no_cuda(); }
std::optional<std::uint64_t> capture_id(Stream) { throw_no_cuda(); }
void copy(void*, const void*, std::size_t, Stream) { throw_no_cuda(); }
void copy_from_peer(void*, const void*, int, std::size_t, Stream) { throw_no_cuda(); }
void set(void*, int, std::size_t, Stream) { throw_no_cuda(); }
void* allocate(std::size_t, Stream) { throw_no_cuda(); }
void deallocate(void*, Stream) noexcept {}
std::shared_ptr<std::byte> make_pinned(std::size_t) { throw_no_cuda(); }

std::shared_ptr<std::byte> allocate_shareable(std::size_t) { throw_no_cuda(); }
IpcHandle export_memory(std::byte*) { throw_no_cuda(); }
std::shared_ptr<std::byte> import_memory(const IpcHandle&) { throw_no_cuda(); }
void enable_peer_access(int) { throw_no_cuda(); }
std::shared_ptr<void> pin(void*, std::size_t) { throw_no_cuda(); }
std::byte* device_address(void*) { throw_no_cuda(); }
std::uint64_t stream_id(Stream) { throw_no_cuda(); }
void signal(std::uint32_t*, std::span<std::uint32_t* const>, std::uint32_t, Stream) {
  throw_no_cuda();
}

}  // namespace detail::gpu
}  // namespace fp8comm
