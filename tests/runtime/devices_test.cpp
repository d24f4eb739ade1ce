// A call for device 3 opens no context on any other, whichever thread makes it, waits for it or
// cleans up after it. This program runs on tests/support/fake_gpus.cpp.

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "fp8comm/fp8comm.hpp"
#include "src/runtime/cuda/check.hpp"
#include "src/runtime/device_check.hpp"
#include "src/runtime/gpu_sharing.hpp"
#if FP8COMM_HAS_NCCL
#include "fp8comm/nccl.hpp"
#endif

extern "C" int fake_gpus_used();

namespace fp8comm {
namespace {

constexpr int kDevice = 3;
const Stream kStream = Stream::cuda(kDevice);
const Shape kShape{4, 256};

/// Such a thread has chosen no device.
void on_new_thread(const std::function<void()>& step) { std::thread(step).join(); }

class Devices : public testing::Test {
 protected:
  void SetUp() override { detail::DeviceCheck::disable(); }
  void TearDown() override { EXPECT_EQ(fake_gpus_used(), 1 << kDevice); }

  /// Of kShape, or smaller.
  float* floats() { return memory_.emplace_back(numel(kShape)).data(); }
  Tensor tensor(Shape shape = kShape) { return {floats(), DType::f32, std::move(shape)}; }

 private:
  std::vector<std::vector<float>> memory_;
};

TEST_F(Devices, CastsCopiesAndAdamW) {
  const Tensor x = tensor();
  const ScaledTensor scaled{floats(), floats(), kShape, {Scaling::tensor}};
  on_new_thread([&] { quantize({x, scaled}, kStream); });
  on_new_thread([&] { dequantize({scaled, x}, kStream); });
  on_new_thread([&] { fill_empty(x, kStream); });
  const std::array parts{StridedTensor{x.data, x.dtype, kShape}};
  on_new_thread([&] { concat(parts, 0, tensor(), kStream); });
  const std::array items{optim::AdamWItem{x, tensor(), tensor(), floats()}};
  on_new_thread([&] { optim::adamw_step(items, {}, kStream); });
}

TEST_F(Devices, AThreadKeepsTheDeviceThatItHad) {
  on_new_thread([&] {
    fill_empty(tensor(), kStream);
    EXPECT_EQ(detail::gpu::current_device(), 0);
    EXPECT_EQ(fake_gpus_used(), 1 << kDevice);
    detail::gpu::set_device(5);
    EXPECT_EQ(fake_gpus_used(), 1 << 5);
    fill_empty(tensor(), kStream);
    EXPECT_EQ(detail::gpu::current_device(), 5);
  });
}

TEST_F(Devices, CollectivesAndTheirHandles) {
  std::vector<Communicator> ranks = make_thread_communicators(2);
  const std::array tensors{tensor(), tensor()};
  std::array<Work, 2> works;
  const auto reduce = [&](int rank) {
    const ReduceItem item{tensors.at(rank), tensors.at(rank), Recipe{}};
    works.at(rank) = ranks[rank].all_reduce(item, ReduceOp::sum, kStream);
  };
  std::thread other(reduce, 1);
  on_new_thread([&] { reduce(0); });
  other.join();
  for (const Work& work : works) {
    on_new_thread([&] { EXPECT_TRUE(work.is_completed()); });
    on_new_thread([&] { work.wait(); });
    on_new_thread([&] { work.wait(kStream); });
  }
  on_new_thread([&] { ranks.clear(); });
}

TEST_F(Devices, AUnitsLife) {
  Communicator alone = std::move(make_thread_communicators(1)[0]);
  std::optional<fsdp::Unit> unit;
  on_new_thread([&] {
    fsdp::Unit& made = unit.emplace(alone, "unit", std::vector<fsdp::Parameter>{{"w", kShape}},
                                    fsdp::Recipes{Recipe{Scaling::tensor}}, kStream);
    on_new_thread([&] { made.load("w", tensor(), kStream); });
    on_new_thread([&] { made.prefetch(kStream); });
    on_new_thread([&] { made.unshard(kStream); });
    on_new_thread([&] { made.reshard(); });
    const std::array gradients{std::optional<ConstTensor>(tensor())};
    on_new_thread([&] { made.reduce_gradients(gradients, {}, kStream).wait(); });
  });
  on_new_thread([&] { unit.reset(); });
}

TEST_F(Devices, WhatOutlivesItsCallIsFreedOnItsOwnDevice) {
  std::vector<std::shared_ptr<void>> resources;
  on_new_thread([&] {
    const detail::gpu::DeviceGuard guard(kStream);
    resources = {detail::gpu::make_stream(), detail::gpu::make_pinned(16),
                 detail::gpu::allocate_shareable(16)};
    // More events than are kept for reuse.
    for (int i = 0; i < 1000; ++i) resources.push_back(detail::gpu::record(kStream));
  });
  on_new_thread([&] { resources.clear(); });
}

#if FP8COMM_HAS_NCCL
TEST_F(Devices, NcclsTeardown) {
  std::optional<Communicator> communicator;
  on_new_thread([&] { communicator = make_nccl_communicator(make_nccl_id(), 0, 1, kDevice); });
  on_new_thread([&] { communicator.reset(); });
}
#endif

}  // namespace
}  // namespace fp8comm
