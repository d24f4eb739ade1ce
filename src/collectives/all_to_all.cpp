#include <algorithm>
#include <limits>

#include "src/collectives/communicator_impl.hpp"
#include "src/collectives/moves.hpp"
#include "src/collectives/pipeline.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm {
namespace detail {
namespace {

constexpr std::string_view kAllToAll = "all_to_all";

/// What this rank sends, or what it receives.
struct Side {
  std::vector<Sharding> shardings;
  std::vector<End> ends;
  std::vector<Chunk> chunks;
  std::vector<std::uint32_t> tags;  ///< By peer: a hash of the lengths of its slices.

  void add(const End& end) {
    const std::vector<std::int64_t>& bounds = shardings.back().bounds;
    tags.resize(bounds.size() - 1);
    for (std::size_t peer = 0; peer < tags.size(); ++peer) {
      tags[peer] = static_cast<std::uint32_t>(hash_of(tags[peer], bounds[peer + 1] - bounds[peer]));
    }
    ends.push_back(end);
  }

  /// Marks the pieces from `first` on as those of `peer`.
  void tag(std::vector<Piece>& pieces, std::size_t first, int peer) const {
    for (Piece& piece : std::span(pieces).subspan(first)) piece.header_tag = tags[peer];
  }

  /// The slots of the other ranks, end to end. This rank's own lies behind those that it sends.
  [[nodiscard]] std::vector<std::size_t> offsets(std::size_t chunk, int rank) const {
    std::vector<std::size_t> bytes = chunks[chunk].bytes;
    bytes[rank] = 0;
    return offsets_of(bytes);
  }

  [[nodiscard]] std::size_t buffer_bytes() const {
    std::size_t most = 0;
    for (const Chunk& chunk : chunks) most = std::max(most, offsets_of(chunk.bytes).back());
    return most;
  }
};

std::span<const std::int64_t> row_shape(const AllToAllItem& item) {
  return std::span(shape_of(item.input)).subspan(1);
}

void check_item(const AllToAllItem& item, int rank, int size, Side& sent, Side& received) {
  const Shape& input = shape_of(item.input);
  const Shape& output = shape_of(item.output);
  Sharding& from = sent.shardings.emplace_back(
      divide(input, 0, item.input_sizes, size, {"the input", "input_sizes"}));
  Sharding& to = received.shardings.emplace_back(
      divide(output, 0, item.output_sizes, size, {"the output", "output_sizes"}));
  const Shape own = shard_shape(input, 0, item.input_sizes, rank, size);
  const Shape kept = shard_shape(output, 0, item.output_sizes, rank, size);
  FP8COMM_REQUIRE(
      own == kept,
      "rank {}'s own slice has shape {} in the input and {} in the output; they must be equal",
      rank, describe(own), describe(kept));
  static_cast<Encoding&>(from) = static_cast<Encoding&>(to) =
      choose_encoding(item.input, item.output, item.recipe, "the input", "the output");
  to.overflows = item.overflows;

  const bool shares_one_scale = group_extent(from.recipe.scaling)[from.axis] == kUnbounded;
  FP8COMM_REQUIRE(item.input.index() == 0 || shares_one_scale || from.cuts().empty(),
                  "the slices cut the input's {} scale groups; use lengths that are whole groups, "
                  "or send it unquantized",
                  name(from.recipe.scaling));
  FP8COMM_REQUIRE(item.output.index() == 0 || to.cuts().empty(),
                  "the senders' {} scale groups do not line up with the output's; receive a wide "
                  "dtype, or use groups that lie within a slice",
                  name(from.recipe.scaling));
  sent.add(end_of(item.input));
  received.add(end_of(item.output));
}

class Exchanger {
 public:
  Exchanger(Communicator::Impl& communicator, const Side& sent, const Side& received,
            std::optional<Header> header)
      : communicator_(communicator),
        sent_(sent),
        received_(received),
        header_(header),
        rank_(communicator.transport().rank()),
        send_bytes_(sent.buffer_bytes()),
        lane_bytes_(send_bytes_ + received.buffer_bytes()) {
    for (const Chunk& chunk : sent.chunks)
      table_bytes_ = std::max(table_bytes_, amax_bytes(sent.shardings, chunk));
  }

  [[nodiscard]] std::size_t workspace_bytes() const {
    return std::min<std::size_t>(sent_.chunks.size(), 2) * lane_bytes_ + table_bytes_;
  }

  void run(Call call, std::byte* workspace) const {
    const RngKey key = Communicator::Impl::rng_key_for(call, sent_.shardings);
    Frame of_call = communicator_.frame_for(call, header_);
    of_call.device_rng_offset = key.on_device.get();
    call.overlap = sent_.chunks.size() > 1;
    run_pipeline(sent_.chunks.size(), 2, [&](std::size_t chunk, int stage) {
      const Frame frame = of_chunk(of_call, chunk);
      std::byte* send = workspace + chunk % 2 * lane_bytes_;
      std::byte* receive = send + send_bytes_;
      const std::vector<std::size_t> out = sent_.offsets(chunk, rank_);
      const std::vector<std::size_t> in = received_.offsets(chunk, rank_);
      std::byte* own = send + out.back();
      std::vector<Piece> pieces;
      if (stage == 0) {
        for (const Part& part : sent_.chunks[chunk].parts) {
          const Sharding& item = sent_.shardings[part.item];
          const std::size_t first = pieces.size();
          add_packing(pieces, item, in_whole(sent_.ends[part.item], item, part), part,
                      part.rank == rank_ ? own : send + out[part.rank],
                      {key.value, communicator_.rng_rank()}, header_.has_value());
          sent_.tag(pieces, first, part.rank);
        }
        run_quantize(std::move(pieces), frame, workspace + workspace_bytes() - table_bytes_,
                     call.stream);
        return communicator_.exchange(call, send, out, receive, in);
      }
      for (const Part& part : received_.chunks[chunk].parts) {
        const Sharding& item = received_.shardings[part.item];
        const std::size_t first = pieces.size();
        add_unpacking(pieces, item, in_whole(received_.ends[part.item], item, part), part,
                      part.rank == rank_ ? own : receive + in[part.rank], header_.has_value());
        received_.tag(pieces, first, part.rank);
      }
      run_unpack(std::move(pieces), frame, call.stream);
      return Join{};
    });
  }

 private:
  Communicator::Impl& communicator_;
  const Side& sent_;
  const Side& received_;
  std::optional<Header> header_;
  int rank_;
  std::size_t send_bytes_;
  std::size_t lane_bytes_;
  std::size_t table_bytes_ = 0;
};

}  // namespace
}  // namespace detail

Work Communicator::all_to_all(std::span<const AllToAllItem> items, Stream stream) {
  using namespace detail;
  Impl& communicator = impl();
  const Options& options = communicator.options();
  Side sent;
  Side received;
  // With sizes, no rank knows how many chunks the others would need.
  const bool even = std::ranges::all_of(items, [](const AllToAllItem& item) {
    return item.input_sizes.empty() && item.output_sizes.empty();
  });
  HeaderMaker maker(*options.chunk_bytes);
  std::size_t original = 0;
  TensorChecker checker(kAllToAll, stream);
  checker.check_items(items.size(), [&](std::size_t i) {
    const AllToAllItem& item = items[i];
    check_item(item, rank(), size(), sent, received);
    checker.add_either(item.input, TensorChecker::kRead, "input");
    checker.add_either(item.output, TensorChecker::kWrite, "output");
    const Sharding& from = sent.shardings[i];
    maker.add(from, row_shape(item), {});
    original += (volume(from.whole) - volume(from.box_of(rank()).extent)) *
                original_width(sent.ends[i], received.ends[i]);
  });
  std::optional<Header> header = maker.header();
  const bool direct = items.size() == 1 && !header;
  const std::size_t room =
      even ? *options.chunk_bytes / size() : std::numeric_limits<std::size_t>::max();
  for (Side* side : {&sent, &received}) {
    if (direct) break;
    side->chunks = plan_slices(side->shardings, size(), room, header.has_value());
    // A rank with nothing to move still takes part.
    if (side->chunks.empty()) side->chunks.emplace_back().bytes.resize(size());
  }
  if (header) header->layout += sent.chunks.size();
  const Exchanger exchanger(communicator, sent, received, header);

  const auto sign = [&](Signature& signature) {
    for (std::size_t i = 0; i < items.size(); ++i) {
      signature.add(sent.shardings[i], row_shape(items[i]));
      signature.add_pairs(sent.shardings[i].byte_offsets(1), received.shardings[i].byte_offsets(1));
    }
    signature.set_chunks(sent.chunks.size());
  };
  const auto body = [&](const Call& call, std::byte* workspace) {
    if (direct) {
      const std::size_t width = size_of(sent.shardings[0].dtype);
      wait_for(communicator.exchange(
          call, mutable_bytes(sent.ends[0].data), sent.shardings[0].byte_offsets(width),
          mutable_bytes(received.ends[0].data), received.shardings[0].byte_offsets(width)));
    } else {
      exchanger.run(call, workspace);
    }
    for (const AllToAllItem& item : items)
      write_empty_scales(item.output, stream, *options.allocator);
    communicator.count_original(original);
  };
  return communicator.run(kAllToAll, stream, exchanger.workspace_bytes(), sign, body);
}

}  // namespace fp8comm
