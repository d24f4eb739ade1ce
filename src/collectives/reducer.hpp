#pragma once

#include <optional>
#include <vector>

#include "kernels/sum.hpp"
#include "src/collectives/communicator_impl.hpp"
#include "src/collectives/levels.hpp"
#include "src/collectives/part.hpp"

namespace fp8comm::detail {

/// Items of a reduction, checked. Without a header all are plain. With one they are summed in f32,
/// and some may be of a wide type that travels as it is.
struct Slices {
  std::vector<Sharding> shardings;
  std::vector<End> inputs;
  std::vector<End> outputs;
  std::optional<Header> header;
};

struct ReduceRule {
  ReduceOp op = ReduceOp::sum;
  float divisor = 1;
  bool shared = false;       ///< All ranks gather the results.
  bool accumulates = false;  ///< Results are added to the outputs. Needs a header, and no sharing.
};

/// Sends each slice to its owner, who reduces it. Over peer memory the owner reads it in place, and
/// there is only one team.
class Reducer {
 public:
  Reducer(Communicator::Impl& communicator, std::string_view operation, Stream stream,
          Slices slices, ReduceRule rule);

  [[nodiscard]] std::size_t workspace_bytes() const;
  void run(const Call& call, std::byte* workspace);

 private:
  /// Where a chunk's slots lie on this rank, as offsets into its buffer.
  struct Routes {
    /// One all-to-all: where its two buffers start, and each peer's bytes in them.
    struct Exchange {
      std::size_t send = 0;
      std::size_t receive = 0;
      std::vector<std::size_t> out;
      std::vector<std::size_t> in;
    };

    Exchange within;  ///< The team.
    Exchange across;
    std::vector<std::size_t> seats;  ///< By owner: its slot's place in a message to its delegate.
    std::size_t bytes = 0;
  };

  [[nodiscard]] Routes route(const Chunk& chunk) const;
  [[nodiscard]] int delegate(int owner) const;
  [[nodiscard]] std::size_t scratch_bytes(const Part& part) const;
  [[nodiscard]] Sum sum_of(const Part& part, std::size_t seat) const;
  [[nodiscard]] std::vector<Term> team_terms(const Routes& routes, std::byte* buffer,
                                             std::size_t seat) const;

  Join send(const Chunk& chunk, const Routes& routes, std::byte* buffer);
  Join forward(const Chunk& chunk, const Routes& routes, std::byte* buffer);
  Join finish(const Chunk& chunk, const Routes& routes, std::byte* buffer);
  void deliver(const Chunk& chunk, std::span<std::byte* const> slots);
  void read_peers(const Chunk& chunk, const Routes& routes);

  void pack(const Chunk& chunk, const Routes& routes, std::byte* buffer);
  /// Of this rank's slice: into the outputs or, if all ranks share it, into `slot`.
  void sum_own(const Chunk& chunk, std::span<const Term> terms, std::span<std::byte> slot);

  void aim_at_slot(Sum& sum, const Part& part, std::byte* slot, int stage) const;
  void reduce(std::vector<Sum> sums, const Terms& terms);

  Communicator::Impl& communicator_;
  Slices slices_;
  ReduceRule rule_;
  int rank_;
  int size_;
  bool shared_;
  const Levels& levels_;
  std::vector<Chunk> chunks_;
  std::vector<Routes> routes_;
  peer::Link* link_ = nullptr;
  // The workspace is a buffer for each of two chunks, a table of magnitudes, and sums in f32.
  std::size_t buffer_bytes_ = 0;
  std::size_t table_bytes_ = 0;
  std::size_t scratch_bytes_ = 0;
  // Of the run.
  Call call_;
  RngKey rng_key_;
  Frame frame_;  ///< Of the chunk whose step is being queued.
  std::byte* table_ = nullptr;
};

}  // namespace fp8comm::detail
