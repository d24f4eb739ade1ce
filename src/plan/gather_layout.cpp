#include "src/plan/gather_layout.hpp"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "kernels/piece.hpp"

namespace fp8comm::detail {
namespace {

/// Which scale groups of an item go through the table: all, or those in the slabs that
/// a boundary between ranks cuts. A slab is one layer of groups across the shard axis.
struct TableUse {
  bool all = false;
  std::vector<std::int64_t> slabs;  ///< Their numbers along the shard axis, in order.
  bool spans_ranks = false;
};

class GatherLayout {
 public:
  GatherLayout(std::span<const TensorSpec> items, int size, std::size_t chunk_bytes,
               bool has_header, bool has_one_batch)
      : items_(items),
        size_(size),
        chunk_bytes_(chunk_bytes),
        table_limit_(has_one_batch ? kUnbounded : chunk_bytes / 16),
        packer_(items, size, has_header, false),
        base_slot_(std::max(chunk_bytes / 2 / size, kSmallestSlot)),
        parts_(size) {}

  std::vector<GatherBatch> lay_out() && {
    for (std::size_t item = 0; item < items_.size(); ++item) {
      if (volume(items_[item].whole) > 0)
        add(item, table_use_of(items_[item]), {{}, items_[item].whole});
    }
    close_batch();
    return std::move(batches_);
  }

 private:
  [[nodiscard]] TableUse table_use_of(const TensorSpec& item) const {
    if (item.source != Source::quantize) return {};
    const Scaling scaling = item.recipe.scaling;
    const std::int64_t group = group_extent(scaling)[item.axis];
    TableUse result{false, item.cuts()};
    result.spans_ranks = !result.slabs.empty();
    const auto longest_row = std::min<std::int64_t>(kLongestRow, base_slot_ - kSlotOverhead);
    result.all = has_large_groups(scaling, item.whole[kColumnAxis], longest_row) ||
                 (result.spans_ranks && group == kUnbounded);
    for (std::int64_t& slab : result.slabs) slab /= group;
    result.slabs.erase(std::unique(result.slabs.begin(), result.slabs.end()), result.slabs.end());
    return result;
  }

  /// Adds a region of whole scale groups, in as many batches as its table needs.
  void add(std::size_t index, const TableUse& use, const Box& region) {
    const TensorSpec& item = items_[index];
    Index table = group_counts(region.extent, item.recipe.scaling);
    Index divisible = table;
    if (!use.all) {
      table[item.axis] = std::ssize(use.slabs);
      divisible[item.axis] = 1;
    }
    const std::size_t bytes = volume(table) * sizeof(float);
    const auto axis = static_cast<int>(std::ranges::max_element(divisible) - divisible.begin());
    if (bytes > table_limit_ && divisible[axis] > 1) {
      const auto [first, second] = halve(region, axis, group_extent(item.recipe.scaling)[axis]);
      add(index, use, first);
      add(index, use, second);
      return;
    }
    if (bytes > 0 && batch_.table_bytes + bytes > table_limit_) close_batch();
    for (int rank = 0; rank < size_; ++rank) add_shard(index, rank, use, region, table);
    batch_.table_bytes += bytes;
    batch_.spans_ranks |= use.spans_ranks;
  }

  /// Adds a rank's share of a region. What lies in a cut slab, at either end, is a part of its own.
  void add_shard(std::size_t index, int rank, const TableUse& use, const Box& region,
                 const Index& table) {
    const TensorSpec& item = items_[index];
    const int axis = item.axis;
    const std::int64_t group = group_extent(item.recipe.scaling)[axis];
    const std::int64_t end =
        std::min(item.bounds[rank + 1], region.origin[axis] + region.extent[axis]);
    const auto slab_at = [&](std::int64_t at) -> std::optional<std::int64_t> {
      const auto slab = std::ranges::lower_bound(use.slabs, at / group);
      if (use.all || slab == use.slabs.end() || *slab != at / group) return {};
      return slab - use.slabs.begin();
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
      if (use.all || slab) {
        part.amax_strides = dense_strides(table);
        part.amax = static_cast<std::int64_t>(batch_.table_bytes / sizeof(float)) +
                    slab.value_or((at - region.origin[axis]) / group) * part.amax_strides[axis];
        batch_.measured.push_back(part);
      }
      parts_[rank].push_back(part);
    }
  }

  void close_batch() {
    std::vector<std::size_t> slots(size_, packer_.header_bytes());
    for (int rank = 0; rank < size_; ++rank) {
      for (const Part& part : parts_[rank]) slots[rank] += packer_.wire_bytes(part);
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
      for (const Part& part : parts_[rank]) packer_.place(part, room);
      parts_[rank].clear();
    }
    batch_.chunks = packer_.take();
    if (batch_.chunks.empty()) return;
    batch_.table_bytes = aligned(batch_.table_bytes);
    batches_.push_back(std::exchange(batch_, {}));
  }

  std::span<const TensorSpec> items_;
  int size_;
  std::size_t chunk_bytes_;
  std::size_t table_limit_;
  ChunkPacker packer_;
  std::size_t base_slot_;
  std::vector<GatherBatch> batches_;
  GatherBatch batch_;
  std::vector<std::vector<Part>> parts_;  ///< Of the open batch, by rank.
};

}  // namespace

std::vector<GatherBatch> lay_out_gather(std::span<const TensorSpec> items, int size,
                                        std::size_t chunk_bytes, bool has_header,
                                        bool has_one_batch) {
  return GatherLayout(items, size, chunk_bytes, has_header, has_one_batch).lay_out();
}

std::size_t most_at_once(std::span<const ChunkLayout> chunks, bool writes_all) {
  std::size_t most = 0;
  for (const ChunkLayout& chunk : chunks) {
    most = std::max(most, writes_all ? std::reduce(chunk.bytes.begin(), chunk.bytes.end())
                                     : std::ranges::max(chunk.bytes));
  }
  return most;
}

}  // namespace fp8comm::detail
