#include "src/collectives/all_gather.hpp"

#include "src/collectives/gatherer.hpp"
#include "src/collectives/moves.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {
namespace detail {
namespace {

constexpr std::string_view kAllGather = "all_gather";

/// A whole of no dimensions is left for divide() to refuse.
int dim_of(const GatherItem& item) {
  const Shape& whole = shape_of(item.whole);
  return whole.empty() ? 0 : resolve_dim(item.dim, whole);
}

Sharding check_item(const GatherItem& item, int rank, int size) {
  const Shape& whole = shape_of(item.whole);
  const int dim = dim_of(item);
  Sharding sharding = divide(whole, dim, item.sizes, size, {"the whole"});
  const Shape expected = shard_shape(whole, dim, item.sizes, rank, size);
  FP8COMM_REQUIRE(shape_of(item.shard) == expected,
                  "the shard has shape {}, but rank {}'s part of {} along dim {} has shape {}",
                  describe(shape_of(item.shard)), rank, describe(whole), dim, describe(expected));
  static_cast<Encoding&>(sharding) =
      choose_encoding(item.shard, item.whole, item.recipe, "the shard", "the whole");
  sharding.overflows = item.overflows;
  FP8COMM_REQUIRE(item.shard.index() == 0 || item.whole.index() == 0 || sharding.cuts().empty(),
                  "the shards' {} scale groups do not line up with the whole's along dim {}; "
                  "gather into a wide dtype, or gather the unquantized shards",
                  name(sharding.recipe.scaling), item.dim);
  return sharding;
}

Gather check_items(std::span<const GatherItem> items, int rank, int size, std::size_t chunk_bytes,
                   Stream stream) {
  Gather gather;
  HeaderMaker header(chunk_bytes);
  TensorChecker checker(kAllGather, stream);
  checker.check_items(items.size(), [&](std::size_t i) {
    const GatherItem& item = items[i];
    const Sharding& sharding = gather.shardings.emplace_back(check_item(item, rank, size));
    const End& shard = gather.shards.emplace_back(end_of(item.shard));
    const End& whole = gather.wholes.emplace_back(end_of(item.whole));
    checker.add_either(item.whole, TensorChecker::kWrite, "whole");
    if (!is_in_place(shard, whole, sharding, rank))
      checker.add_either(item.shard, TensorChecker::kRead, "shard");
    header.add(sharding, shape_of(item.whole), sharding.bounds, dim_of(item));
  });
  gather.header = header.header();
  return gather;
}

/// Whether the caller's own buffers already are the message. It looks at no pointer, so that all
/// ranks decide alike.
bool is_direct(const Gather& gather, int size, std::size_t bytes) {
  if (gather.shardings.size() != 1 || gather.header) return false;
  const Sharding& item = gather.shardings[0];
  for (int rank = 1; rank < size; ++rank) {
    if (item.box_of(rank).extent != item.box_of(0).extent) return false;
  }
  return item.has_dense_shards() && bytes > 0 && bytes % kWireAlignment == 0;
}

}  // namespace

Work all_gather(Communicator::Impl& communicator, std::span<const GatherItem> items, Stream stream,
                float* amax) {
  const int rank = communicator.transport().rank();
  const int size = communicator.transport().size();
  const Options& options = communicator.options();
  const Gather gather = check_items(items, rank, size, *options.chunk_bytes, stream);
  std::size_t original = 0;
  for (std::size_t i = 0; i < items.size(); ++i) {
    original +=
        numel(shape_of(items[i].shard)) * original_width(gather.shards[i], gather.wholes[i]);
  }
  const bool direct = is_direct(gather, size, original);
  GatherPlan plan =
      direct ? GatherPlan{}
             : plan_gather(gather.shardings, size, *options.chunk_bytes, gather.header.has_value());
  // Even if one rank holds the whole tensor, the others need its amax.
  if (amax != nullptr) plan.rounds.at(0).spans_ranks = true;
  const Gatherer gatherer(communicator, kAllGather, stream, gather, std::move(plan));

  const auto sign = [&](Signature& signature) {
    for (std::size_t i = 0; i < items.size(); ++i) {
      signature.add(gather.shardings[i], shape_of(items[i].whole), gather.shardings[i].bounds,
                    dim_of(items[i]));
    }
  };
  const auto body = [&](const Call& call, std::byte* workspace) {
    if (direct) {
      wait_for(communicator.gather_bytes(call, mutable_bytes(gather.shards[0].data),
                                         mutable_bytes(gather.wholes[0].data), original));
    } else {
      gatherer.run(call, workspace);
    }
    if (amax != nullptr) copy_bytes(amax, workspace, sizeof(float), stream);
    for (const GatherItem& item : items) write_empty_scales(item.whole, stream, *options.allocator);
    communicator.count_original(original);
  };
  return communicator.run(kAllGather, stream, gatherer.workspace_bytes(), sign, body);
}

}  // namespace detail

Work Communicator::all_gather(std::span<const GatherItem> items, Stream stream) {
  return detail::all_gather(impl(), items, stream);
}

}  // namespace fp8comm
