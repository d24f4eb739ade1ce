#include <cuda.h>
#include <dlfcn.h>
#include <link.h>

#include <array>
#include <atomic>

#include "src/runtime/device_check.hpp"

namespace fp8comm::detail::gpu {
namespace {

using PointerQuery = decltype(&cuPointerGetAttributes);

unsigned long long libraries_loaded() {
  unsigned long long count = 0;
  const auto take = [](dl_phdr_info* first, std::size_t, void* result) {
    *static_cast<unsigned long long*>(result) = first->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(take, &count);
  return count;
}

/// Null until the program has loaded the driver. The runtime's own query would start it.
PointerQuery pointer_query() {
  static std::atomic<PointerQuery> found = nullptr;
  static std::atomic<unsigned long long> searched = 0;
  if (found != nullptr) return found;
  const unsigned long long loaded = libraries_loaded();
  if (loaded == searched) return found;
  if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD))
    found = reinterpret_cast<PointerQuery>(dlsym(driver, "cuPointerGetAttributes"));
  searched = loaded;
  return found;
}

}  // namespace

Allocation allocation_at(std::uintptr_t address) {
  std::array names = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                      CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  unsigned type = 0;
  unsigned managed = 0;
  int device = 0;
  CUdeviceptr begin = 0;
  std::size_t bytes = 0;
  std::array<void*, names.size()> values = {&type, &managed, &device, &begin, &bytes};
  const PointerQuery query = pointer_query();
  const bool known = query != nullptr &&
                     query(names.size(), names.data(), values.data(), address) == CUDA_SUCCESS &&
                     type != 0;
  if (!known) return {};
  const bool everyones = managed != 0 || type == CU_MEMORYTYPE_HOST;
  return {begin, begin + bytes, everyones ? std::nullopt : std::optional(device)};
}

}  // namespace fp8comm::detail::gpu
