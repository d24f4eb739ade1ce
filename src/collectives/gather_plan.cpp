#include "src/collectives/gather_plan.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "kernels/piece.hpp"

namespace fp8comm::detail {
namespace {

/// Which scale groups of an item go through the table: all, or the slabs that boundaries cut.
struct Tabled {
  bool all = false;
  std::vector<std::int64_t> slabs;  ///< Their numbers along the shard axis, in order.
  bool spans_ranks = false;
};

class Planner {
 public:
  Planner(std::span<const Sharding> items, int size, std::size_t chunk_bytes, bool has_header)
      : items_(items),
        size_(size),
        chunk_bytes_(chunk_bytes),
        dealer_(items, size, has_header, false),
        base_slot_(std::max(chunk_bytes / 2 / size, kSmallestSlot)),
        parts_(size) {}

  GatherPlan plan() && {
    for (std::size_t item = 0; item < items_.size(); ++item) {
      if (volume(items_[item].whole) > 0) add(item, tabled(items_[item]), {{}, items_[item].whole});
    }
    close_round();
    return std::move(plan_);
  }

 private:
  [[nodiscard]] Tabled tabled(const Sharding& item) const {
    if (item.source != Source::quantize) return {};
    const Scaling scaling = item.recipe.scaling;
    const std::int64_t group = group_extent(scaling)[item.axis];
    Tabled result{false, item.cuts()};
    result.spans_ranks = !result.slabs.empty();
    const auto longest_row = std::min<std::int64_t>(kLongestRow, base_slot_ - kSlotOverhead);
    result.all = has_large_groups(scaling, item.whole[kColumnAxis], longest_row) ||
                 (result.spans_ranks && group == kUnbounded);
    for (std::int64_t& slab : result.slabs) slab /= group;
    result.slabs.erase(std::unique(result.slabs.begin(), result.slabs.end()), result.slabs.end());
    return result;
  }

  /// Adds a region of whole scale groups, in as many rounds as its table needs.
  void add(std::size_t index, const Tabled& tabled, const Box& region) {
    const Sharding& item = items_[index];
    const std::size_t limit = chunk_bytes_ / 16;
    Index table = group_counts(region.extent, item.recipe.scaling);
    Index divisible = table;
    if (!tabled.all) {
      table[item.axis] = std::ssize(tabled.slabs);
      divisible[item.axis] = 1;
    }
    const std::size_t bytes = volume(table) * sizeof(float);
    const auto axis = static_cast<int>(std::ranges::max_element(divisible) - divisible.begin());
    if (bytes > limit && divisible[axis] > 1) {
      const auto [first, second] = halve(region, axis, group_extent(item.recipe.scaling)[axis]);
      add(index, tabled, first);
      add(index, tabled, second);
      return;
    }
    if (bytes > 0 && round_.table_bytes + bytes > limit) close_round();
    for (int rank = 0; rank < size_; ++rank) add_shard(index, rank, tabled, region, table);
    round_.table_bytes += bytes;
    round_.spans_ranks |= tabled.spans_ranks;
  }

  /// Adds a rank's share of a region. What lies in a cut slab, at either end, is a part of its own.
  void add_shard(std::size_t index, int rank, const Tabled& tabled, const Box& region,
                 const Index& table) {
    const Sharding& item = items_[index];
    const int axis = item.axis;
    const std::int64_t group = group_extent(item.recipe.scaling)[axis];
    const std::int64_t end =
        std::min(item.bounds[rank + 1], region.origin[axis] + region.extent[axis]);
    const auto slab_at = [&](std::int64_t at) -> std::optional<std::int64_t> {
      const auto slab = std::ranges::lower_bound(tabled.slabs, at / group);
      if (tabled.all || slab == tabled.slabs.end() || *slab != at / group) return {};
      return slab - tabled.slabs.begin();
    };
    for (std::int64_t at = std::max(item.bounds[rank], region.origin[axis]), next = 0; at < end;
         at = next) {
      const std::optional<std::int64_t> slab = slab_at(at);
      next = slab               ? std::min(end, (at / group + 1) * group)
             : slab_at(end - 1) ? (end - 1) / group * group
                                : end;
      Part part{index, rank, region};
      part.box.origin[axis] = at;
      part.box.extent[axis] = next - at;
      if (tabled.all || slab) {
        part.amax_strides = dense_strides(table);
        part.amax = static_cast<std::int64_t>(round_.table_bytes / sizeof(float)) +
                    slab.value_or((at - region.origin[axis]) / group) * part.amax_strides[axis];
        round_.measured.push_back(part);
      }
      parts_[rank].push_back(part);
    }
  }

  void close_round() {
    std::vector<std::size_t> slots(size_, dealer_.header_bytes());
    for (int rank = 0; rank < size_; ++rank) {
      for (const Part& part : parts_[rank]) slots[rank] += dealer_.wire_bytes(part);
    }
    const std::size_t total = std::reduce(slots.begin(), slots.end());
    for (int rank = 0; rank < size_; ++rank) {
      // Half of a chunk is shared evenly and half by need, so that ranks finish together.
      const double share = static_cast<double>(slots[rank]) / static_cast<double>(total);
      const std::size_t room =
          total <= chunk_bytes_
              ? total
              : base_slot_ +
                    static_cast<std::size_t>(share * static_cast<double>(chunk_bytes_) / 2);
      for (const Part& part : parts_[rank]) dealer_.place(part, room);
      parts_[rank].clear();
    }
    round_.chunks = dealer_.take();
    if (round_.chunks.empty()) return;

    for (const Chunk& chunk : round_.chunks) {
      plan_.buffer_bytes =
          std::max(plan_.buffer_bytes, GatherLayout(chunk, chunk_bytes_).offsets.back());
      plan_.slot_bytes = std::max(plan_.slot_bytes, std::ranges::max(chunk.bytes));
    }
    round_.table_bytes = aligned(round_.table_bytes);
    plan_.table_bytes = std::max(plan_.table_bytes, round_up<std::size_t>(round_.table_bytes, 256));
    plan_.buffers = std::max<std::size_t>(plan_.buffers, round_.chunks.size() > 1 ? 2 : 1);
    plan_.rounds.push_back(std::exchange(round_, {}));
  }

  std::span<const Sharding> items_;
  int size_;
  std::size_t chunk_bytes_;
  Dealer dealer_;
  std::size_t base_slot_;
  GatherPlan plan_;
  Round round_;
  std::vector<std::vector<Part>> parts_;  ///< Of the open round, by rank.
};

}  // namespace

GatherPlan plan_gather(std::span<const Sharding> items, int size, std::size_t chunk_bytes,
                       bool has_header) {
  return Planner(items, size, chunk_bytes, has_header).plan();
}

}  // namespace fp8comm::detail
