#include "src/collectives/reducer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "src/collectives/moves.hpp"
#include "src/collectives/pipeline.hpp"
#include "src/runtime/launch.hpp"

namespace fp8comm::detail {
namespace {

/// Sets the messages of an all-reduce's gather apart from those that lay in its buffer before.
constexpr std::uint32_t kGatherTag = 1;

/// Enough for the sum of any node to stay within f32.
std::uint8_t node_headroom(int ranks) {
  return static_cast<std::uint8_t>(std::bit_width(static_cast<unsigned>(ranks)));
}

/// An all-reduce quantizes its sums again, and an Inf would turn a whole scale group into NaN. So
/// an overflow travels as 1.75 times the power of two above the output's range: a code's exact
/// value, and further out than any rounding takes a result that fits.
void mark_overflows(Sum& sum) {
  sum.result.headroom = 1;
  sum.largest /= sum.result.headroom_factor();
  sum.overflow_mark = std::ldexp(1.75F, std::ilogb(sum.largest) + 1);
}

}  // namespace

// Plain tensors keep to one level, since a second would round them twice.
Reducer::Reducer(Communicator::Impl& communicator, std::string_view operation, Stream stream,
                 Slices slices, ReduceRule rule)
    : communicator_(communicator),
      slices_(std::move(slices)),
      rule_(rule),
      rank_(communicator.transport().rank()),
      size_(communicator.transport().size()),
      shared_(rule.shared && size_ > 1),
      levels_(communicator.levels(slices_.header.has_value())),
      chunks_(plan_slices(slices_.shardings, size_, *communicator.options().chunk_bytes / size_,
                          slices_.header.has_value())) {
  std::size_t largest = 0;
  for (const Chunk& chunk : chunks_) {
    largest = std::max(largest, std::reduce(chunk.bytes.begin(), chunk.bytes.end()));
    buffer_bytes_ = std::max(buffer_bytes_, routes_.emplace_back(route(chunk)).bytes);
    table_bytes_ = std::max(table_bytes_, amax_bytes(slices_.shardings, chunk));
    std::size_t scratch = 0;
    for (const Part& part : chunk.parts) scratch += scratch_bytes(part);
    scratch_bytes_ = std::max(scratch_bytes_, scratch);
  }
  if (slices_.header) link_ = communicator.link_for(operation, stream, largest);
  if (link_ != nullptr) buffer_bytes_ = 0;
}

std::size_t Reducer::workspace_bytes() const {
  return std::min<std::size_t>(chunks_.size(), 2) * buffer_bytes_ + table_bytes_ + scratch_bytes_;
}

void Reducer::run(const Call& call, std::byte* workspace) {
  call_ = call;
  call_.overlap = chunks_.size() > 1;
  rng_key_ = Communicator::Impl::rng_key_for(call, slices_.shardings);
  Frame of_call = communicator_.frame_for(call, slices_.header);
  of_call.device_rng_offset = rng_key_.on_device.get();
  table_ = workspace + workspace_bytes() - scratch_bytes_ - table_bytes_;
  if (link_ != nullptr) {
    for (std::size_t number = 0; number < chunks_.size(); ++number) {
      frame_ = of_chunk(of_call, number);
      read_peers(chunks_[number], routes_[number]);
    }
    return link_->poison_on_failure(regions_of(slices_.outputs, slices_.shardings,
                                               shared_ ? std::nullopt : std::optional(rank_)),
                                    call.stream);
  }
  const bool two_levels = levels_.teams().size() > 1;
  run_pipeline(chunks_.size(), two_levels ? 4 : 3, [&](std::size_t number, int stage) {
    const Chunk& chunk = chunks_[number];
    frame_ = of_chunk(of_call, number);
    std::byte* buffer = workspace + number % 2 * buffer_bytes_;
    if (stage == 0) return send(chunk, routes_[number], buffer);
    if (stage == 1 && two_levels) return forward(chunk, routes_[number], buffer);
    if (stage == (two_levels ? 2 : 1)) return finish(chunk, routes_[number], buffer);
    if (shared_)
      deliver(chunk, GatherLayout(chunk, *communicator_.options().chunk_bytes).slots(buffer));
    return Join{};
  });
}

int Reducer::delegate(int owner) const { return levels_.delegate(levels_.team_of(rank_), owner); }

// The gather of an all-reduce reuses the start of the buffer, whose messages have long been sent.
Reducer::Routes Reducer::route(const Chunk& chunk) const {
  Routes routes;
  routes.seats.resize(size_);
  std::vector<std::size_t> loads(size_);
  std::vector<std::size_t> onward(size_);
  for (int owner = 0; owner < size_; ++owner) {
    routes.seats[owner] = loads[delegate(owner)];
    loads[delegate(owner)] += chunk.bytes[owner];
    if (delegate(owner) == rank_ && owner != rank_) onward[owner] = chunk.forwarded_bytes[owner];
  }
  std::vector<std::size_t> from_team(size_);
  std::vector<std::size_t> from_delegates(size_);
  for (const int peer : levels_.team_of(rank_)) from_team[peer] = loads[rank_];
  for (const auto& team : levels_.teams())
    from_delegates[levels_.delegate(team, rank_)] = chunk.forwarded_bytes[rank_];
  loads[rank_] = from_team[rank_] = from_delegates[rank_] = 0;

  routes.within.out = offsets_of(loads);
  routes.within.in = offsets_of(from_team);
  routes.across.out = offsets_of(onward);
  routes.across.in = offsets_of(from_delegates);
  const std::size_t gathered =
      shared_ ? GatherLayout(chunk, *communicator_.options().chunk_bytes).offsets.back() : 0;
  routes.within.receive = std::max(routes.within.out.back(), gathered);
  routes.across.send = routes.within.receive + routes.within.in.back();
  routes.across.receive = routes.across.send + routes.across.out.back();
  routes.bytes = routes.across.receive + routes.across.in.back();
  return routes;
}

std::size_t Reducer::scratch_bytes(const Part& part) const {
  const bool quantized_here = delegate(part.rank) == rank_ && (shared_ || part.rank != rank_);
  const Sharding& item = slices_.shardings[part.item];
  if (item.source == Source::bytes || !quantized_here ||
      can_requantize(item.recipe.scaling, part.box.extent))
    return 0;
  return aligned(volume(part.box.extent) * sizeof(float));
}

void Reducer::pack(const Chunk& chunk, const Routes& routes, std::byte* buffer) {
  std::vector<Piece> pieces;
  for (const Part& part : chunk.parts) {
    if (delegate(part.rank) == rank_) continue;
    const Sharding& item = slices_.shardings[part.item];
    add_packing(pieces, item, in_whole(slices_.inputs[part.item], item, part), part,
                buffer + routes.within.out[delegate(part.rank)] + routes.seats[part.rank],
                {rng_key_.value, communicator_.rng_rank()}, slices_.header.has_value());
  }
  run_quantize(std::move(pieces), frame_, table_, call_.stream);
}

Join Reducer::send(const Chunk& chunk, const Routes& routes, std::byte* buffer) {
  pack(chunk, routes, buffer);
  return communicator_.exchange(call_, buffer, routes.within.out, buffer + routes.within.receive,
                                routes.within.in);
}

Join Reducer::forward(const Chunk& chunk, const Routes& routes, std::byte* buffer) {
  std::byte* onward = buffer + routes.across.send;
  std::vector<Sum> sums;
  for (const Part& part : chunk.parts) {
    if (delegate(part.rank) != rank_ || part.rank == rank_) continue;
    Sum& sum = sums.emplace_back(sum_of(part, routes.seats[part.rank]));
    sum.result.headroom = node_headroom(size_);
    if (!sum.result.has_scales()) sum.result.element = sum.result.wire = Element::f32;
    aim_at_slot(sum, part, onward + routes.across.out[part.rank] + part.forwarded_offset, 1);
  }
  reduce(std::move(sums), {team_terms(routes, buffer, 0), rule_.op});
  return communicator_.exchange(call_, onward, routes.across.out, buffer + routes.across.receive,
                                routes.across.in);
}

Join Reducer::finish(const Chunk& chunk, const Routes& routes, std::byte* buffer) {
  std::vector<Term> terms;
  for (const auto& team : levels_.teams()) {
    const int sender = levels_.delegate(team, rank_);
    if (sender == rank_) {
      std::ranges::copy(team_terms(routes, buffer, routes.seats[rank_]), std::back_inserter(terms));
    } else {
      terms.push_back({buffer + routes.across.receive + routes.across.in[sender],
                       static_cast<std::uint32_t>(sender), true, node_headroom(size_)});
    }
  }
  const GatherLayout layout(chunk, *communicator_.options().chunk_bytes);
  sum_own(chunk, terms, shared_ ? layout.slot(buffer, rank_) : std::span<std::byte>());
  return shared_ ? communicator_.gather_slots(call_, buffer, layout) : Join{};
}

void Reducer::read_peers(const Chunk& chunk, const Routes& routes) {
  const std::size_t sent = routes.within.out.back();
  pack(chunk, routes, communicator_.begin_round(call_, *link_, sent));
  const auto buffers = communicator_.meet(call_, *link_, sent);
  std::vector<Term> terms(size_);
  for (int sender = 0; sender < size_; ++sender) {
    if (sender == rank_) continue;
    // A buffer holds every slot but its sender's own.
    const std::size_t seat = routes.within.out[rank_] - (sender < rank_ ? chunk.bytes[sender] : 0);
    terms[sender] = {buffers[sender] + seat, static_cast<std::uint32_t>(sender)};
  }
  if (!shared_) return sum_own(chunk, terms, {});
  const std::size_t bytes = chunk.bytes[rank_];
  sum_own(chunk, terms, {communicator_.begin_round(call_, *link_, bytes), bytes});
  deliver(chunk, communicator_.meet(call_, *link_, bytes));
}

void Reducer::sum_own(const Chunk& chunk, std::span<const Term> terms, std::span<std::byte> slot) {
  std::vector<Sum> sums;
  for (const Part& part : chunk.parts) {
    if (part.rank != rank_) continue;
    Sum& sum = sums.emplace_back(sum_of(part, 0));
    const Element output = element_of(*slices_.outputs[part.item].dtype);
    if (levels_.teams().size() > 1) sum.forwarded_offset = part.forwarded_offset;
    visit_wide(output, [&]<class Wide>(Wide) { sum.largest = Wide::kLargest; });
    if (shared_) {
      if (sum.result.has_scales()) mark_overflows(sum);
      aim_at_slot(sum, part, slot.data(), 2);
      sum.result.header_tag = kGatherTag;
      continue;
    }
    const Place place = in_shard(slices_.outputs[part.item], slices_.shardings[part.item], part);
    sum.result.strided = address_of(place);
    sum.result.element = output;
  }
  if (shared_) {
    // Only the kernels that quantize write the padding among their parts.
    const auto rest = slot.subspan(slices_.header ? chunk.bytes[rank_] : 0);
    zero_bytes(rest.data(), rest.size(), call_.stream);
  }
  reduce(std::move(sums), {terms, rule_.op, rule_.divisor, rule_.accumulates});
}

void Reducer::deliver(const Chunk& chunk, std::span<std::byte* const> slots) {
  std::vector<Piece> pieces;
  std::ptrdiff_t earlier = 0;
  for (const Part& part : chunk.parts) {
    const Sharding& item = slices_.shardings[part.item];
    add_unpacking(pieces, item, in_whole(slices_.outputs[part.item], item, part), part,
                  slots[part.rank], slices_.header.has_value());
    pieces.back().overflows = true;
    if (part.rank < rank_) earlier = std::ssize(pieces);
  }
  for (Piece& piece : pieces) piece.header_tag = kGatherTag;
  // See GatherSteps::staggered.
  if (link_ != nullptr) std::ranges::rotate(pieces, pieces.begin() + earlier);
  run_unpack(std::move(pieces), frame_, call_.stream);
}

Sum Reducer::sum_of(const Part& part, std::size_t seat) const {
  const Sharding& item = slices_.shardings[part.item];
  const Place own = in_whole(slices_.inputs[part.item], item, part);
  Sum sum{{address_of(own), seat, seat + part.codes, seat + part.scales, *own.end.dtype}};
  if (item.source == Source::quantize) {
    sum.result = cast_at(own, item.recipe);
  } else if (slices_.header) {
    sum.result = unscaled_piece(own.end.data, item.dtype, item.dtype, own.extent, own.box);
  }
  sum.result.extent = part.box.extent;
  return sum;
}

std::vector<Term> Reducer::team_terms(const Routes& routes, std::byte* buffer,
                                      std::size_t seat) const {
  std::vector<Term> terms;
  for (const int peer : levels_.team_of(rank_)) {
    terms.push_back(
        {peer == rank_ ? nullptr : buffer + routes.within.receive + routes.within.in[peer] + seat,
         static_cast<std::uint32_t>(peer)});
  }
  return terms;
}

void Reducer::aim_at_slot(Sum& sum, const Part& part, std::byte* slot, int stage) const {
  Piece& result = sum.result;
  if (!result.has_scales()) result.strided = slot + part.codes;
  if (!slices_.header) return;
  result.forwards_faults = true;
  result.codes = slot + part.codes;
  result.scales = slot + part.scales;
  if (part.codes == sizeof(Header)) result.header = reinterpret_cast<Header*>(slot);
  RngStream{rng_key_.value, communicator_.rng_rank(), stage}.apply(
      result, slices_.shardings[part.item], part);
}

void Reducer::reduce(std::vector<Sum> sums, const Terms& terms) {
  if (!slices_.header) return run_plain_reduce(sums, terms, call_.stream);
  // Sums whose groups the kernel cannot measure pass through memory in f32.
  std::vector<Piece> later;
  std::byte* scratch = table_ + table_bytes_;
  for (Sum& sum : sums) {
    Piece& result = sum.result;
    if (result.codes == nullptr || !result.has_scales() ||
        can_requantize(result.scaling, result.extent))
      continue;
    result.element = Element::f32;
    result.strided = scratch;
    result.strides = dense_strides(result.extent);
    scratch += aligned(volume(result.extent) * sizeof(float));
    later.push_back(result);
    result.codes = nullptr;
  }
  run_sum(std::move(sums), terms, frame_, call_.stream);
  run_quantize(std::move(later), frame_, table_, call_.stream);
}

}  // namespace fp8comm::detail
