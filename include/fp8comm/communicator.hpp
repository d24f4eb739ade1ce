#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "fp8comm/allocator.hpp"
#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"
#include "fp8comm/work.hpp"

namespace fp8comm {

struct Options {
  /// How long a transfer may take once its stream has reached it. It bounds creation too.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);

  /// The most wire bytes, of all ranks together, in one collective; larger calls go in chunks. The
  /// same on every rank, and at least 4 KiB. If unset: FP8COMM_CHUNK_BYTES, or else 256 MiB.
  std::optional<std::size_t> chunk_bytes;

  /// The source of workspace. If null: a pool of the library's.
  std::shared_ptr<Allocator> allocator;
};

/// This rank's totals. A message counts once, however many ranks receive it, and a communicator of
/// one rank sends nothing.
struct Stats {
  std::uint64_t collectives = 0;      ///< Operations handed to the transport.
  std::uint64_t original_bytes = 0;   ///< What this rank would have sent unquantized.
  std::uint64_t wire_bytes = 0;       ///< What it sent, with scales, headers and padding.
  std::uint64_t internode_bytes = 0;  ///< The part of wire_bytes with a receiver on another node.
  /// Tensors that were asked for in FP8 and travelled wider, by reason.
  std::map<std::string, std::uint64_t> fallbacks;
};

/// One tensor of an all-gather. Its two ends choose the form:
///
///   shard    whole    recipe
///   plain    plain    none    The bytes as they are, of any one dtype.
///   plain    plain    given   Quantize, gather and dequantize.
///   plain    scaled   none    Quantize with the whole's recipe, and gather.
///   scaled   plain    none    Gather, and dequantize each shard with its own scales.
///   scaled   scaled   none    Codes and scales as they are. No boundary may cut a scale group.
///
/// Where the gather quantizes, scale groups are those of the whole tensor.
struct GatherItem {
  std::variant<ConstTensor, ConstScaledTensor> shard;
  /// Overlaps nothing, except that a plain shard may be this rank's own part of a plain whole.
  std::variant<Tensor, ScaledTensor> whole;
  std::optional<Recipe> recipe;
  /// Counts from the end if negative.
  int dim = 0;
  /// Every rank's length along `dim`, of which any may be zero. Empty where they are all equal.
  std::vector<std::int64_t> sizes;
};

/// One rank of a group. Create it with mpi.hpp, nccl.hpp, nccl_mpi.hpp or threads.hpp.
///
/// All ranks make the same collective calls in the same order, each from one thread at a time.
/// Destruction waits for transfers in flight, until they end or time out.
class Communicator {
 public:
  class Impl;

  explicit Communicator(std::unique_ptr<Impl> impl);
  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] std::chrono::milliseconds timeout() const;

  /// Safe from any thread.
  [[nodiscard]] Stats stats() const;

  /// Collective. Gathers all items in one message a chunk, ordered on `stream`.
  ///
  /// InvalidArgument, Unsupported and OutOfMemory come before anything is sent. After a
  /// CommunicationError the communicator has failed.
  Work all_gather(std::span<const GatherItem> items, Stream stream);
  Work all_gather(const GatherItem& item, Stream stream) {
    return all_gather(std::span(&item, 1), stream);
  }

 private:
  [[nodiscard]] Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace fp8comm
