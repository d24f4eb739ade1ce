#include "fp8comm/error.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/gpu_sharing.hpp"
#include "src/runtime/residence.hpp"

namespace fp8comm {

bool built_with_cuda() { return false; }

int cuda_device_count() { return 0; }

namespace detail::gpu {
namespace {

[[noreturn]] void absent() {
  throw Unsupported("this build of fp8comm has no CUDA; rebuild it with nvcc on the PATH");
}

}  // namespace

DeviceGuard::DeviceGuard(Stream stream) {
  if (stream.is_cuda()) absent();
}
DeviceGuard::~DeviceGuard() = default;
Range::Range(std::string_view) {}
Range::~Range() = default;
OutsideCapture::OutsideCapture() noexcept = default;
OutsideCapture::~OutsideCapture() = default;

Allocation allocation_at(std::uintptr_t) { return {}; }

void set_device(int) { absent(); }
Event record(Stream) { absent(); }
bool is_done(const Event&) { absent(); }
void order_after(Stream, const Event&) { absent(); }
void synchronize(Stream) { absent(); }
std::shared_ptr<void> make_stream() { absent(); }
bool is_capturing(Stream) { absent(); }
void copy(void*, const void*, std::size_t, Stream) { absent(); }
void copy_from_peer(void*, const void*, int, std::size_t, Stream) { absent(); }
void set(void*, int, std::size_t, Stream) { absent(); }
void* allocate(std::size_t, Stream) { absent(); }
void deallocate(void*, Stream) noexcept {}
std::shared_ptr<std::byte> make_pinned(std::size_t) { absent(); }

std::shared_ptr<std::byte> allocate_shareable(std::size_t) { absent(); }
IpcHandle export_memory(std::byte*) { absent(); }
std::shared_ptr<std::byte> import_memory(const IpcHandle&) { absent(); }
void reach_device(int) { absent(); }
std::shared_ptr<void> pin(void*, std::size_t) { absent(); }
std::byte* device_address(void*) { absent(); }
std::uint64_t stream_id(Stream) { absent(); }
void signal(std::uint32_t*, std::span<std::uint32_t* const>, std::uint32_t, Stream) { absent(); }

}  // namespace detail::gpu
}  // namespace fp8comm
