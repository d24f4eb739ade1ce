#if FP8COMM_HAS_CUDA
// This file stands in for a profiler, which NVTX finds by the symbol below.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <thread>

#include "tests/support/buffer.hpp"

namespace {

thread_local std::string* trace = nullptr;

int on_push(nvtxDomainHandle_t /*domain*/, const nvtxEventAttributes_t* range) {
  if (trace != nullptr) *trace += range->message.ascii + std::string("(");
  return 0;
}

int on_pop(nvtxDomainHandle_t /*domain*/) {
  if (trace != nullptr) *trace += ")";
  return 0;
}

int attach(NvtxGetExportTableFunc_t tables) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(tables(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(&on_push);
  *table[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(&on_pop);
  return 1;
}

}  // namespace

extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = attach;
}

namespace fp8comm::test {

TEST(LocalRanges, AProfilerSeesCastWireAndDecode) {
  std::vector<Communicator> communicators = make_thread_communicators(2);
  const auto run = [](Communicator& communicator) {
    std::string seen;
    trace = &seen;
    Floats shard(128);
    Floats whole(256);
    const Tensor part{shard.data(), DType::f32, {128}};
    const Tensor all{whole.data(), DType::f32, {256}};
    communicator.all_gather(GatherItem{part, all, Recipe{}}, {});
    communicator.reduce_scatter(ReduceItem{all, part, Recipe{}}, ReduceOp::sum, {});
    trace = nullptr;
    EXPECT_EQ(seen, "all_gather(cast()wire()decode())reduce_scatter(cast()wire()decode())");
  };
  const std::jthread other([&] { run(communicators[1]); });
  run(communicators[0]);
}

}  // namespace fp8comm::test
#endif
