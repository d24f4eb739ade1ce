// Runs the manual's C++ blocks on the host. Each function has the names that a block takes for
// granted, and checks what it did.

#include <cmath>
#include <cstdio>
#include <vector>

#include "fp8comm/fp8comm.hpp"
#include "fp8comm/mpi.hpp"
#if FP8COMM_HAS_NCCL
#include "fp8comm/nccl_mpi.hpp"
#endif

namespace fp8comm {
namespace {

/// In bf16.
constexpr std::uint16_t kOne = 0x3F80;
using Halves = std::vector<std::uint16_t>;

void require(bool condition, const char* mismatch) {
  if (!condition) throw std::runtime_error(mismatch);
}

bool is_near(float value, float expected) { return std::abs(value - expected) < 1e-3F; }

#if FP8COMM_HAS_NCCL
/// Only compiled, since it needs a GPU for each rank.
[[maybe_unused]] void connect_over_nccl(int device, void* cuda_stream) {
#include "cpp-2.inc"
  communicator.barrier(stream);
}
#endif

void call(Communicator& communicator, Stream stream) {
  constexpr std::size_t kShard = 512 * 4096;
  const Halves ones(kShard * communicator.size(), kOne);
  Halves gathered(ones.size());
  std::vector<float> averaged(kShard);
  const void* shard = ones.data();
  const void* whole_gradient = ones.data();
  void* whole = gathered.data();
  void* shard_gradient = averaged.data();
#include "cpp-3.inc"
  require(gathered == ones, "the gather is wrong");
  require(is_near(averaged.back(), 1), "the average is wrong");
}

void gather_an_activation(Communicator& communicator, Stream stream) {
  const std::int64_t ranks = communicator.size();
  const std::int64_t batch = 2;
  const std::int64_t sequence = 4 * ranks;
  const std::int64_t width = 128;
  const Halves ones(batch * sequence / ranks * width, kOne);
  std::vector<std::uint8_t> code_memory(batch * sequence * width);
  std::vector<float> scale_memory(batch * sequence);
  const void* x = ones.data();
  void* codes = code_memory.data();
  void* scales = scale_memory.data();
#include "cpp-4.inc"
  require(code_memory.back() == 0x7E && is_near(448 * scale_memory.back(), 1),
          "the activation is wrong");
}

void train(Communicator& communicator, Stream stream) {
  const Stream side_stream = stream;
  Halves ones;
  const auto forward = [&](const ConstTensor& up, const ConstTensor&) {
    ones.assign(numel(up.shape), kOne);
  };
  const auto backward = [&](fsdp::Unit& unit) {
    std::vector<std::optional<ConstTensor>> gradients;
    for (const char* name : {"up", "norm"})
      gradients.emplace_back(
          ConstTensor{ones.data(), DType::bf16, unit.weight(name, stream).shape});
    return gradients;
  };
  const auto optimize = [](const Tensor&, const Tensor& gradient) {
    require(is_near(*static_cast<const float*>(gradient.data), 1), "the gradient is wrong");
  };
#include "cpp-5.inc"
}

void concatenate(Stream stream) {
  const std::vector<std::uint8_t> ones(3 * 5, 1);
  const std::vector<std::uint8_t> twos(3 * 7, 2);
  std::vector<std::uint8_t> joined(3 * 12);
  const void* a = ones.data();
  const void* b = twos.data();
  void* output = joined.data();
#include "concat-1.inc"
  require(joined[4] == 1 && joined[5] == 2 && joined[12] == 1, "the concatenation is wrong");
}

void run() {
#include "cpp-1.inc"
  call(communicator, stream);
  gather_an_activation(communicator, stream);
  train(communicator, stream);
  concatenate(stream);
}

}  // namespace
}  // namespace fp8comm

int main() try { fp8comm::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
