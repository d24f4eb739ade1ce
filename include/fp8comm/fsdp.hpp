#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fp8comm/communicator.hpp"

// Fully sharded data parallelism. docs/cpp.md shows a training step.

namespace fp8comm::fsdp {

enum class Role : std::uint8_t {
  trained,
  frozen,  ///< Has no gradient.
  buffer,  ///< Has no gradient, and is never quantized.
};

/// All ranks give the same description of a parameter, except for its pointers.
struct Parameter {
  std::string name;
  Shape shape;  ///< The shape of the whole parameter.
  /// The dimension to shard. Each rank holds ceil(length / ranks) along it, so the last ranks may
  /// hold less, or nothing.
  int dim = 0;
  DType shard_dtype = DType::f32;  ///< The dtype of the shard and of its gradient.
  /// The dtype once unsharded. Unless the parameter is quantized, it must be the shard's, or a
  /// 16-bit float for a shard of f32.
  DType dtype = DType::bf16;
  Role role = Role::trained;
  bool exempt = false;    ///< Neither it nor its gradient is quantized.
  bool keep_fp8 = false;  ///< It is unsharded as codes and scales, whatever its shape.
  /// Further names of a tied parameter. It travels once; the trainer adds up its uses' gradients.
  std::vector<std::string> aliases;
  /// Under tensor parallelism, further groups over which `tensor` scaling takes the largest
  /// magnitude.
  std::vector<Communicator*> amax_peers;
  // Dense memory of the trainer's, which must outlive the unit. Where a pointer is null, the unit
  // allocates the memory, and zeroes it.
  void* shard = nullptr;
  void* gradient = nullptr;
  std::string exempt_reason = "exempt";  ///< What Stats::fallbacks counts it under, if `exempt`.
};

/// The shape of this rank's shard. Throws InvalidArgument if the parameter cannot be divided.
Shape shard_shape(const Parameter& parameter, const Communicator& communicator);

/// Without a recipe, that direction is not quantized.
struct Recipes {
  std::optional<Recipe> weights = Recipe{};  ///< Not stochastic.
  std::optional<Recipe> grads = Recipe{};
};

/// The immutable snapshot of one unshard's scales. It holds the magnitudes of the groups that one
/// cast cannot measure, such as those that span ranks; the others follow from the shard alone.
/// Copies share it, and may outlive the unit. The stream that made it must outlive them.
class Scales {
 public:
  struct State;  ///< Not part of the API.

  Scales() = default;

 private:
  friend class Unit;
  explicit Scales(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

struct GradientOptions {
  ReduceOp op = ReduceOp::avg;  ///< Or sum.
  bool accumulate = false;      ///< Add to the sharded gradients, in f32, rounding once.
};

/// Parameters that are gathered in one collective, and whose gradients are reduced in one.
///
/// One thread at a time calls it, though another may call refresh_scales(). The communicators
/// outlive it, and so does every stream that it is given. The caller orders each call's stream
/// after its own use of the shards and gradients. The unit orders all else, and frees no memory
/// before every stream is done with it. Errors are as Communicator's, and name the unit. It
/// refuses cudaStreamPerThread, which differs among threads.
class Unit {
 public:
  /// Not collective, but all ranks give the same names. Its memory comes from the communicator's
  /// allocator, on `stream`, for which it waits. All later streams are of that device.
  Unit(Communicator& communicator, std::string name, std::vector<Parameter> parameters,
       const Recipes& recipes, Stream stream);
  Unit(Unit&& other) noexcept;
  Unit& operator=(Unit&& other) noexcept;
  ~Unit();

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] bool is_unsharded() const;

  // This rank's part, for the optimizer, which may write it without telling the unit. That makes
  // stale only what has already read the shards: a prefetch, a refresh, and Scales.
  [[nodiscard]] Tensor shard(std::string_view parameter) const;
  [[nodiscard]] Tensor gradient(std::string_view parameter) const;

  /// Drops a prefetch and a refresh, and refuses earlier Scales from now on. Every rank must call
  /// it at the same point.
  void invalidate();

  /// Copies this rank's part of `whole`, which has the shard's dtype, and calls invalidate(). It
  /// sends nothing.
  void load(std::string_view parameter, const ConstTensor& whole, Stream stream);

  /// Collective, for forward. Takes the scales from the shards as they are now, or from a refresh.
  /// The unit must be sharded.
  Scales unshard(Stream stream);

  /// Collective, for backward: the weights that the unshard which returned `scales` gave, if the
  /// shards are unchanged. Does nothing if the unit still holds those.
  void unshard(const Scales& scales, Stream stream);

  /// Collective. Casts and gathers on `stream`, so that the matching unshard() only decodes. Any
  /// other unshard drops it, and gathers again. On the host, and over MPI, it blocks.
  void prefetch(Stream stream);
  void prefetch(const Scales& scales, Stream stream);

  /// The whole parameter, for work on `stream` that is queued before reshard(). Throws
  /// InvalidArgument unless the unit is unsharded.
  [[nodiscard]] ConstTensor weight(std::string_view parameter, Stream stream);
  /// The same, for a parameter with keep_fp8.
  [[nodiscard]] ConstScaledTensor scaled_weight(std::string_view parameter, Stream stream);

  /// Not collective. Frees the whole parameters, and any prefetch.
  void reshard();

  /// Collective. Reduce-scatters whole gradients of f32, bf16 or f16, one for each parameter in
  /// order. All ranks leave out the same ones, which count as zero and are not sent.
  Work reduce_gradients(std::span<const std::optional<ConstTensor>> gradients,
                        const GradientOptions& options, Stream stream);

 private:
  class Impl;
  friend void refresh_scales(std::span<Unit* const> units, Communicator& communicator,
                             Stream stream);

  [[nodiscard]] Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

/// Collective, and optional. Measures the shards of all units in one launch and one reduction. Each
/// unit's next unshard for forward uses the result, and later ones measure for themselves again.
/// If the shards change before that unshard, refresh again or call invalidate(). On a unit's own
/// communicator it drops a prefetch for forward.
///
/// Another thread may call it during unshards, with a stream of its own and a communicator of its
/// own over the same ranks. It then blocks, and the ranks agree on which unshard is the next.
void refresh_scales(std::span<Unit* const> units, Communicator& communicator, Stream stream);

}  // namespace fp8comm::fsdp
