#pragma once

#include <array>
#include <cstdint>

#include "kernels/adamw.hpp"
#include "kernels/copy.hpp"
#include "kernels/cuda/job.hpp"
#include "kernels/poison.hpp"

// What a launcher needs to know of each CUDA kernel: its one argument, which is called its grid,
// the work of a thread block, and its address for cudaLaunchKernel.

namespace fp8comm::detail::cuda {

/// A list in a kernel's argument. One that is longer than `kInline` lies in device memory instead.
template <class T, std::size_t kInline>
struct Table {
  std::uint32_t count = 0;
  const T* uploaded = nullptr;
  std::array<T, kInline> items;

  [[nodiscard]] FP8COMM_HOST_DEVICE const T* data() const {
    return uploaded != nullptr ? uploaded : items.data();
  }
};

// pack.cu and unpack.cu

constexpr std::int64_t kPaddingPerTask = kThreads * kSpanBytes;

template <std::size_t kJobs>
struct CastGrid {
  Frame frame;
  Kernel kernel = Kernel::pack;
  std::uint32_t job_tasks = 0;  ///< The blocks after these write the header and the padding.
  Table<Job, kJobs> jobs;
};
using Grid = CastGrid<16>;

/// A launch copies all of its argument, used or not, and that is much of a small call's time.
constexpr std::size_t kFewJobs = 4;
using SmallGrid = CastGrid<kFewJobs>;

/// A task of several windows reads most of them twice. This much unused shared memory keeps an SM
/// to four such tasks, which leaves more of their windows in the L2 cache than five would.
constexpr std::size_t kRereadingTaskPadding = 9000;

// Pass `packed` if any piece has_packed_codes(). The small kernels take none.
const void* pack_kernel(bool stochastic, bool packed);  ///< It serves Kernel::amax too.
const void* unpack_kernel(bool packed);
const void* small_pack_kernel();  ///< It cannot round stochastically.
const void* small_unpack_kernel();
/// One thread stores a random-number offset that differs at each run. It takes a pointer.
const void* rng_offset_kernel();

// sum.cu and plain_reduce.cu

struct SumGrid {
  Frame frame;
  ReduceOp op = ReduceOp::sum;
  float divisor = 1;
  bool accumulates = false;
  Table<Term, 16> terms;
  Table<SumJob, 12> jobs;
};

const void* sum_kernel(bool regular, bool packed);  ///< See is_regular() and has_packed_codes().
const void* plain_reduce_kernel();

// copy.cu

constexpr int kCopyTasksPerBlock = kThreads / kWarp;

struct CopyGrid {
  std::uint32_t task_count;
  Table<Copy, 32> copies;
  Table<CopyAxis, 96> axes;
};

std::int64_t task_count(const Copy& copy, std::span<const CopyAxis> axes);
const void* copy_kernel();

// adamw.cu

// The elements that a block takes.
constexpr std::int64_t kMomentTask = kThreads / kWarp * kBlock;
constexpr std::int64_t kAdamWTask = 4 * kMomentTask;

struct AdamWGrid {
  AdamWRule rule;
  Table<AdamWJob, 48> jobs;
};

const void* adamw_kernel();
const void* moment_kernel();  ///< It takes a MomentJob.

// fill.cu and poison.cu

constexpr int kFillThreads = 256;
constexpr std::int64_t kFillTaskBytes = 16384;
constexpr std::uintptr_t kCacheLine = 128;

struct FillGrid {
  std::byte* data;
  std::int64_t bytes;
  std::int64_t lead;  ///< The offset of `data` in its cache line.
  std::uint64_t pattern;
};

/// Carries host bytes to the device within a kernel's argument, one for each thread.
struct WriteGrid {
  std::byte* to;
  std::size_t count;
  std::array<std::byte, 4000> bytes;
};

struct PoisonGrid {
  PeerStatus status;
  Table<OutputRegion, 16> outputs;
};

static_assert(std::max({sizeof(Grid), sizeof(SumGrid), sizeof(CopyGrid), sizeof(AdamWGrid),
                        sizeof(WriteGrid)}) <= 4096,
              "older drivers take no larger argument");

const void* fill_kernel();
const void* write_kernel();
const void* poison_kernel();

}  // namespace fp8comm::detail::cuda
