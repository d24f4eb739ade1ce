// Stands in for the CUDA runtime, the driver and NCCL, on a machine of eight GPUs that run nothing.
// Built as libcuda.so.1, and linked or preloaded ahead of the real ones, it shows what a program
// asks of them: which devices get a context, and which calls of NCCL are made on which device.
//
// Device memory is the host's. It includes no header of theirs, so that it builds anywhere.

#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>

namespace {

constexpr int kDevices = 8;
constexpr int kSuccess = 0;
constexpr int kNotSupported = 801;

/// A context is the address of its device's entry.
std::array<std::atomic<bool>, kDevices> has_context;
thread_local std::atomic<bool>* current_context = nullptr;

int current_device() {
  return current_context == nullptr ? 0 : static_cast<int>(current_context - has_context.data());
}

int choose(int device) {
  current_context = &has_context.at(device);
  *current_context = true;
  return kSuccess;
}

/// As in CUDA, nearly any call gives a thread that has no context one on device 0.
int use_context() { return choose(current_device()); }

int allocate(void** data, std::size_t bytes) {
  constexpr std::size_t kAlignment = 512;
  *data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  return use_context();
}

int release(void* data) {
  std::free(data);
  return use_context();
}

template <class Value>
int answer(Value* result, Value value) {
  *result = value;
  return use_context();
}

struct Communicator {
  int rank;
  int size;
  int device;
};

struct UniqueId {
  std::array<char, 128> bytes;
};

std::mutex log_mutex;
std::string nccl_log;

int note(const std::string& call, int device) {
  const std::scoped_lock lock(log_mutex);
  nccl_log += call + " on " + std::to_string(device) + "\n";
  return kSuccess;
}

int end(const char* call, const Communicator* comm) {
  note(call, comm->device);
  delete comm;
  return use_context();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

/// A bit for each device whose context has been used since the last time that this was asked.
int fake_gpus_used() {
  int devices = 0;
  for (int device = 0; device < kDevices; ++device) {
    if (has_context[device].exchange(false)) devices |= 1 << device;
  }
  return devices;
}

/// A line for each call. Not while another thread makes one.
const char* fake_gpus_nccl_log() { return nccl_log.c_str(); }

// The driver, and those calls of the runtime that need no context.

int cuCtxGetCurrent(void** context) { return *context = current_context, kSuccess; }
int cuCtxSetCurrent(std::atomic<bool>* context) { return current_context = context, kSuccess; }
int cuDevicePrimaryCtxGetState(int device, unsigned* /*flags*/, int* active) {
  return *active = has_context.at(device) ? 1 : 0, kSuccess;
}
int cudaGetDeviceCount(int* count) { return *count = kDevices, kSuccess; }
int cudaGetDevice(int* device) { return *device = current_device(), kSuccess; }
int cudaDriverGetVersion(int* version) { return *version = 13000, kSuccess; }
int cudaGetDeviceProperties() { return kSuccess; }
int cudaGetDeviceProperties_v2() { return kSuccess; }
int cudaGetLastError() { return kSuccess; }
const char* cudaGetErrorString() { return "an error of the fake GPUs"; }

// The rest of the runtime. Arguments that it ignores are left out.

int cudaSetDevice(int device) { return choose(device); }
int cudaDeviceSynchronize() { return use_context(); }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  if (least != nullptr) *least = 0;
  return answer(most, -5);
}
int cudaThreadExchangeStreamCaptureMode() { return use_context(); }

int cudaMalloc(void** data, std::size_t bytes) { return allocate(data, bytes); }
int cudaMallocFromPoolAsync(void** data, std::size_t bytes) { return allocate(data, bytes); }
int cudaHostAlloc(void** data, std::size_t bytes) { return allocate(data, bytes); }
int cudaFree(void* data) { return release(data); }
int cudaFreeAsync(void* data) { return release(data); }
int cudaFreeHost(void* data) { return release(data); }
int cudaMemPoolCreate(void** pool) { return answer<void*>(pool, &has_context); }
int cudaMemPoolSetAttribute() { return use_context(); }
int cudaMemcpyAsync(void* to, const void* from, std::size_t bytes) {
  std::memmove(to, from, bytes);
  return use_context();
}
int cudaMemsetAsync(void* data, int value, std::size_t bytes) {
  std::memset(data, value, bytes);
  return use_context();
}

int cudaStreamCreateWithPriority(void** stream) { return allocate(stream, 0); }
int cudaStreamDestroy(void* stream) { return release(stream); }
int cudaStreamSynchronize() { return use_context(); }
int cudaStreamWaitEvent() { return use_context(); }
int cudaStreamIsCapturing(void* /*stream*/, int* status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo(void* /*stream*/, int* status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo_v2(void* /*stream*/, int* status) { return answer(status, 0); }

int cudaEventCreateWithFlags(void** event) { return allocate(event, 0); }
int cudaEventDestroy(void* event) { return release(event); }
int cudaEventRecord() { return use_context(); }
int cudaEventRecordWithFlags() { return use_context(); }
int cudaEventQuery() { return use_context(); }
int cudaEventSynchronize() { return use_context(); }

// What would reach another device or process.

int cudaDeviceEnablePeerAccess() { return kNotSupported; }
int cudaMemcpyPeerAsync() { return kNotSupported; }
int cudaHostRegister() { return kNotSupported; }
int cudaHostUnregister() { return kNotSupported; }
int cudaHostGetDevicePointer() { return kNotSupported; }
int cudaIpcGetMemHandle() { return kNotSupported; }
int cudaIpcOpenMemHandle() { return kNotSupported; }
int cudaIpcCloseMemHandle() { return kNotSupported; }
int cudaStreamGetId() { return kNotSupported; }
int cudaGetDriverEntryPoint() { return kNotSupported; }
int cudaGetDriverEntryPointByVersion() { return kNotSupported; }

// Kernels, and what the code that nvcc writes for them calls.

int cudaLaunchKernel() { return use_context(); }
// NOLINTBEGIN(bugprone-reserved-identifier)
int __cudaLaunchKernel() { return use_context(); }
int __cudaGetKernel() { return kSuccess; }
int __cudaPushCallConfiguration() { return kSuccess; }
int __cudaPopCallConfiguration() { return kSuccess; }
void* __cudaRegisterFatBinary() { return &has_context; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}
// NOLINTEND(bugprone-reserved-identifier)

// NCCL. No rank waits for another, so a split cannot know its size, and keeps its parent's.

int ncclGetUniqueId(UniqueId* id) { return *id = {}, kSuccess; }
int ncclCommInitRankConfig(Communicator** comm, int size, UniqueId /*id*/, int rank) {
  use_context();
  *comm = new Communicator{rank, size, current_device()};
  return note("init " + std::to_string(rank) + "/" + std::to_string(size), current_device());
}
int ncclCommSplit(const Communicator* parent, int color, int key, Communicator** child) {
  *child = color < 0 ? nullptr : new Communicator{key, parent->size, parent->device};
  const std::string part = std::to_string(color) + " as " + std::to_string(key);
  return note("split " + (color < 0 ? "none" : part), parent->device);
}
int ncclCommCount(const Communicator* comm, int* size) { return *size = comm->size, kSuccess; }
int ncclCommUserRank(const Communicator* comm, int* rank) { return *rank = comm->rank, kSuccess; }
int ncclCommGetAsyncError(void* /*comm*/, int* error) { return *error = kSuccess, kSuccess; }
int ncclCommFinalize() { return kSuccess; }
int ncclCommDestroy(const Communicator* comm) { return end("destroy", comm); }
int ncclCommAbort(const Communicator* comm) { return end("abort", comm); }
int ncclCommSuspend(const Communicator* comm) {
  return note("suspend " + std::to_string(comm->size), comm->device);
}
int ncclCommResume(const Communicator* comm) {
  return note("resume " + std::to_string(comm->size), comm->device);
}

int ncclGroupStart() { return note("group start", current_device()); }
int ncclGroupEnd() { return note("group end", current_device()); }
int ncclAllReduce(void* /*send*/, void* /*receive*/, std::size_t count, int /*type*/, int /*op*/,
                  const Communicator* comm) {
  return note("all_reduce " + std::to_string(count), comm->device);
}
int ncclBroadcast(void* send, void* receive, std::size_t count, int /*type*/, int root,
                  const Communicator* comm) {
  const char* place = root == comm->rank && count > 0 && send != receive ? " by a copy" : "";
  return note("broadcast " + std::to_string(count) + " from " + std::to_string(root) + place,
              comm->device);
}
int ncclSend(void* /*data*/, std::size_t count, int /*type*/, int /*peer*/,
             const Communicator* comm) {
  return note("send " + std::to_string(count), comm->device);
}
int ncclRecv(void* /*data*/, std::size_t count, int /*type*/, int /*peer*/,
             const Communicator* comm) {
  return note("recv " + std::to_string(count), comm->device);
}

}  // extern "C"
#pragma GCC visibility pop
