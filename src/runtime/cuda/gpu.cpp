#include <cuda.h>
#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <mutex>
#include <utility>

#include "src/runtime/arguments.hpp"
#include "src/runtime/cuda/check.hpp"
#include "src/runtime/gpu.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {

bool built_with_cuda() { return true; }

int cuda_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

namespace detail::gpu {
namespace {

cudaEvent_t native(const Event& event) { return static_cast<cudaEvent_t>(event.get()); }

/// The runtime cannot tell whether a thread has a context, nor take one away, but the driver can.
struct ContextCalls {
  /// The runtime has loaded the driver once it has counted the devices.
  static const ContextCalls& instance() {
    static const ContextCalls calls = [] {
      void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
      if (driver == nullptr) throw Unsupported("the CUDA driver, libcuda.so.1, does not load");
      return ContextCalls{reinterpret_cast<decltype(get)>(dlsym(driver, "cuCtxGetCurrent")),
                          reinterpret_cast<decltype(set)>(dlsym(driver, "cuCtxSetCurrent"))};
    }();
    return calls;
  }

  decltype(&cuCtxGetCurrent) get;
  decltype(&cuCtxSetCurrent) set;
};

int exchange_capture_mode(int wanted) {
  auto mode = static_cast<cudaStreamCaptureMode>(wanted);
  cudaThreadExchangeStreamCaptureMode(&mode);  // If it fails, so does the next call.
  return mode;
}

nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("fp8comm");
  return handle;
}

/// Reuses events. Creating one takes a lock of the driver's, for which threads queue far longer
/// than they work.
class EventPool {
 public:
  static EventPool& instance() {
    static EventPool& pool = *new EventPool;  // Events may outlive static destructors.
    return pool;
  }

  /// An event's deleter, from which is_done() learns its device.
  struct Recycle {
    void operator()(cudaEvent_t event) const { instance().put(device, event); }
    int device;
  };

  Event take(int device) {
    cudaEvent_t event = nullptr;
    {
      const std::scoped_lock lock(mutex_);
      FreeList& list = free_lists_[device];
      if (list.count > 0) event = list.events[--list.count];
    }
    if (event == nullptr)
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    return {event, Recycle{device}};
  }

 private:
  struct FreeList {
    std::array<cudaEvent_t, 256> events;
    std::size_t count = 0;
  };

  void put(int device, cudaEvent_t event) {
    {
      const std::scoped_lock lock(mutex_);
      FreeList& list = free_lists_[device];
      if (list.count < list.events.size())
        list.events[list.count++] = std::exchange(event, nullptr);
    }
    if (event != nullptr) OnDevice<cudaEvent_t>{cudaEventDestroy, device}(event);
  }

  std::mutex mutex_;
  std::map<int, FreeList> free_lists_;
};

cudaMemPool_t pool_of(int device) {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[device];
  if (pool != nullptr) return pool;

  const RelaxedCaptureGuard outside;
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  check(cudaMemPoolCreate(&pool, &properties), "cudaMemPoolCreate");
  std::uint64_t keep = std::numeric_limits<std::uint64_t>::max();
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep),
        "cudaMemPoolSetAttribute");
  // Waiting for another stream's memory could deadlock two collectives that the ranks start in
  // different orders.
  int allow = 0;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolReuseAllowInternalDependencies, &allow),
        "cudaMemPoolSetAttribute");
  return pool;
}

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const std::string message = fmt::format("{} failed: {}", call, cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw CudaError(message);
}

ProfilerRange::ProfilerRange(std::string_view literal) {
  nvtxEventAttributes_t attributes{.version = NVTX_VERSION,
                                   .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE,
                                   .messageType = NVTX_MESSAGE_TYPE_ASCII};
  attributes.message.ascii = literal.data();  // NOLINT(bugprone-suspicious-stringview-data-usage)
  nvtxDomainRangePushEx(domain(), &attributes);
}

ProfilerRange::~ProfilerRange() { nvtxDomainRangePop(domain()); }

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

void set_device(int device) { check(cudaSetDevice(device), "cudaSetDevice"); }

DeviceGuard::DeviceGuard(Stream stream) {
  if (!stream.is_cuda()) return;
  require_cuda_device(stream.device, "using a stream");
  CUcontext context = nullptr;
  // The runtime's codes are the driver's.
  check(static_cast<cudaError_t>(ContextCalls::instance().get(&context)), "cuCtxGetCurrent");
  if (context != nullptr && current_device() == stream.device) return;
  set_device(stream.device);
  // To the rest of the program, a thread with no context was on device 0 already.
  if (context != nullptr || stream.device != 0) previous_ = context;
}

DeviceGuard::~DeviceGuard() {
  // If it fails, so does the next call.
  if (previous_) ContextCalls::instance().set(static_cast<CUcontext>(*previous_));
}

Event record(Stream stream) {
  Event event = EventPool::instance().take(stream.device);
  check(cudaEventRecord(native(event), native(stream)), "cudaEventRecord");
  return event;
}

bool is_done(const Event& event) {
  const DeviceGuard guard(Stream::cuda(std::get_deleter<EventPool::Recycle>(event)->device));
  const RelaxedCaptureGuard outside;
  const cudaError_t status = cudaEventQuery(native(event));
  if (status == cudaErrorNotReady) return false;
  check(status, "cudaEventQuery");
  return true;
}

void order_after(Stream stream, const Event& event) {
  check(cudaStreamWaitEvent(native(stream), native(event)), "cudaStreamWaitEvent");
}

void synchronize(Stream stream) {
  check(cudaStreamSynchronize(native(stream)), "cudaStreamSynchronize");
}

std::shared_ptr<void> make_stream() {
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
        "cudaStreamCreateWithPriority");
  return {stream, OnDevice<cudaStream_t>{cudaStreamDestroy}};
}

std::optional<std::uint64_t> capture_id(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(native(stream), &status, &id), "cudaStreamGetCaptureInfo");
  if (status == cudaStreamCaptureStatusNone) return {};
  return id;
}

RelaxedCaptureGuard::RelaxedCaptureGuard() noexcept
    : previous_(exchange_capture_mode(cudaStreamCaptureModeRelaxed)) {}

RelaxedCaptureGuard::~RelaxedCaptureGuard() { exchange_capture_mode(previous_); }

void copy(void* to, const void* from, std::size_t bytes, Stream stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, native(stream)), "cudaMemcpyAsync");
}

void copy_from_peer(void* to, const void* from, int device, std::size_t bytes, Stream stream) {
  check(cudaMemcpyPeerAsync(to, stream.device, from, device, bytes, native(stream)),
        "cudaMemcpyPeerAsync");
}

void set(void* data, int value, std::size_t bytes, Stream stream) {
  check(cudaMemsetAsync(data, value, bytes, native(stream)), "cudaMemsetAsync");
}

void* allocate(std::size_t bytes, Stream stream) {
  void* data = nullptr;
  const cudaError_t status =
      cudaMallocFromPoolAsync(&data, bytes, pool_of(stream.device), native(stream));
  if (status != cudaSuccess) {
    check(status, fmt::format("allocating {} bytes of device workspace", bytes).c_str());
  }
  return data;
}

void deallocate(void* data, Stream stream) noexcept { cudaFreeAsync(data, native(stream)); }

std::shared_ptr<std::byte> make_pinned(std::size_t bytes) {
  const RelaxedCaptureGuard outside;
  void* data = nullptr;
  check(cudaHostAlloc(&data, bytes, cudaHostAllocPortable | cudaHostAllocMapped), "cudaHostAlloc");
  return {static_cast<std::byte*>(data), OnDevice<void*>{cudaFreeHost}};
}

}  // namespace detail::gpu
}  // namespace fp8comm
