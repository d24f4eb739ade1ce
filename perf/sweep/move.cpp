// The collectives in which slices of rows go from rank to rank, and nothing is summed.

#include <cmath>
#include <numeric>
#include <vector>

#include "perf/sweep/collective.hpp"
#include "perf/sweep/data.hpp"
#include "perf/sweep/scaled.hpp"

namespace fp8comm::perf {
namespace {

using Lengths = std::vector<std::int64_t>;

/// Shares out a rank's rows as a router might: experts are popular by Zipf's law, and each sender
/// departs from that in its own way.
Lengths route_to_experts(const Point& point, int from) {
  std::vector<double> ends(point.ranks);
  for (int to = 0; to < point.ranks; ++to) ends[to] = (4.0 + (from + 2 * to) % 3) / (1 + to);
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  Lengths rows(point.ranks);
  for (int to = 0; to < point.ranks; ++to) {
    rows[to] = std::llround(ends[to] / ends.back() * (point.rows * point.ranks));
  }
  std::adjacent_difference(rows.begin(), rows.end(), rows.begin());
  return rows;
}

/// The rows that `from` has for each rank. A broadcast's are one slice, which the root keeps.
Lengths route(const Flags& flags, const Point& point, int from) {
  const Pattern pattern = flags.collective->pattern;
  if (pattern == Pattern::all_to_all_uneven) return route_to_experts(point, from);
  const bool is_root = from == flags.root;
  const bool to_all = pattern == Pattern::all_to_all || (pattern == Pattern::scatter && is_root);
  Lengths rows(point.ranks, to_all ? point.rows : 0);
  if (pattern == Pattern::gather) rows[flags.root] = point.rows;
  if (pattern == Pattern::sendrecv) rows[(from + 1) % point.ranks] = point.rows * point.ranks;
  if (pattern == Pattern::broadcast && is_root) rows[from] = point.rows * point.ranks;
  return rows;
}

std::int64_t total(const Lengths& rows) {
  return std::accumulate(rows.begin(), rows.end(), std::int64_t{0});
}

Buffer allocate(const Memory& memory, const Shape& shape, DType dtype) {
  const std::size_t bytes = numel(shape) * size_of(dtype);
  return bytes == 0 ? Buffer() : memory.allocate(bytes);
}

class Move final : public Trial {
 public:
  Move(const Site& site, const Flags& flags, const Point& point)
      : site_(site),
        memory_(site.memory()),
        flags_(flags),
        point_(point),
        pattern_(flags.collective->pattern),
        rank_(site.job().rank()),
        scaled_(flags.form == Form::both),
        sent_(route(flags, point, rank_)) {
    // Every rank of a broadcast receives the slice that the root has for itself.
    const int self = pattern_ == Pattern::broadcast ? flags.root : rank_;
    for (int from = 0; from < point.ranks; ++from) {
      received_.push_back(route(flags, point, from)[self]);
    }
    const Buffer input = generate(sent_, [&](int to) { return point.seed(rank_, to); });
    wide_ = upload(input, point.dtype);
    if (!scaled_) codes_ = upload(input, flags.recipe.dtype);
    if (flags.checks > 0) {
      original_ = generate(received_, [&](int from) { return point.seed(from, self); });
      if (!flags.recipe.stochastic) compute_expected();
    }
    describe_baseline();
  }

  [[nodiscard]] bool runs_in_place() const override { return false; }

  void reset(Placement /*placement*/) override {
    memory_.fill(wide_.output.span(), kPoison);
    memory_.fill(codes_.output.span(), kPoison);
  }

  Work run(Placement /*placement*/) override {
    Communicator& communicator = site_.fabric().communicator();
    const Stream stream = memory_.stream();
    const ConstTensor input{fp8().input.data(), fp8().dtype, shape(sent_)};
    const Tensor output{result(fp8()).data(), fp8().dtype, shape(received_)};
    const auto recipe = scaled_ ? std::optional(flags_.recipe) : std::nullopt;
    switch (pattern_) {
      case Pattern::broadcast:
        return communicator.broadcast({output, recipe}, flags_.root, stream);
      case Pattern::gather:
        return communicator.gather(input, output, flags_.root, stream);
      case Pattern::scatter:
        return communicator.scatter(input, output, flags_.root, stream);
      case Pattern::sendrecv: {
        const SendItem send{input, (rank_ + 1) % point_.ranks};
        const ReceiveItem receive{output, (rank_ + point_.ranks - 1) % point_.ranks};
        return communicator.send_receive({&send, 1}, {&receive, 1}, stream);
      }
      case Pattern::all_to_all:
        return communicator.all_to_all({input, output, recipe}, stream);
      default:
        return communicator.all_to_all({input, output, recipe, sent_, received_}, stream);
    }
  }

  void run_baseline(Placement /*placement*/) override { site_.fabric().run(baseline_); }

  [[nodiscard]] std::uint64_t wrong() const override {
    const std::span<std::byte> actual = result(fp8());
    if (!flags_.recipe.stochastic) {
      return count_wrong(memory_, actual.data(), expected_.span(), fp8().dtype);
    }
    const bool differs =
        pattern_ == Pattern::broadcast &&
        differs_from((flags_.root + 1) % point_.ranks, site_.job(), memory_, actual);
    if (keeps_input()) return wrong_in_baseline();
    return (differs ? 1 : 0) + count_beyond(memory_, actual.data(), point_.dtype, original(),
                                            nullptr,
                                            Tolerance::of_round_trip(flags_.recipe, point_.dtype));
  }

  [[nodiscard]] std::uint64_t wrong_in_baseline() const override {
    return count_wrong(memory_, result(wide_).data(), original_.span(), point_.dtype);
  }

  [[nodiscard]] std::optional<Squares> error() const override {
    if (!scaled_) return std::nullopt;
    if (keeps_input()) return Squares{};
    return sum_squares(memory_, wide_.output.data(), point_.dtype, original());
  }

  [[nodiscard]] Traffic baseline_traffic() const override {
    Traffic traffic;
    if (keeps_input() && point_.ranks > 1) traffic.add(point_.bytes(), site_.nodes() > 1);
    for (int to = 0; to < point_.ranks; ++to) {
      if (to != rank_) traffic.add(sent_[to] * row_bytes(), site_.is_remote(to));
    }
    return traffic;
  }

 private:
  /// An input and an output in memory_.
  struct Ends {
    DType dtype = DType::f32;
    Buffer input;
    Buffer output;
  };

  [[nodiscard]] bool keeps_input() const {
    return pattern_ == Pattern::broadcast && rank_ == flags_.root;
  }
  [[nodiscard]] const Ends& fp8() const { return scaled_ ? wide_ : codes_; }
  [[nodiscard]] std::span<std::byte> result(const Ends& ends) const {
    return (keeps_input() ? ends.input : ends.output).span();
  }
  [[nodiscard]] Shape shape(const Lengths& rows) const { return {total(rows), point_.columns}; }
  [[nodiscard]] std::size_t row_bytes() const { return point_.columns * size_of(point_.dtype); }
  [[nodiscard]] ConstTensor original() const {
    return {original_.data(), point_.dtype, shape(received_)};
  }

  /// Visits each slice that has rows, with its peer and its offset in a wide buffer.
  template <class Visit>
  void for_each_slice(const Lengths& rows, Visit visit) const {
    std::size_t offset = 0;
    for (int peer = 0; peer < point_.ranks; ++peer) {
      if (rows[peer] > 0) visit(peer, offset);
      offset += rows[peer] * row_bytes();
    }
  }

  template <class Seed>
  [[nodiscard]] Buffer generate(const Lengths& rows, Seed seed) const {
    Buffer values = allocate(host_memory(), shape(rows), point_.dtype);
    for_each_slice(rows, [&](int peer, std::size_t offset) {
      fill_gaussian(values.span().subspan(offset, rows[peer] * row_bytes()), point_.dtype,
                    seed(peer));
    });
    return values;
  }

  [[nodiscard]] Ends upload(const Buffer& input, DType dtype) const {
    Ends ends{dtype, allocate(memory_, shape(sent_), dtype),
              allocate(memory_, shape(received_), dtype)};
    upload_as(memory_, {input.data(), point_.dtype, shape(sent_)}, ends.input.data(), dtype);
    return ends;
  }

  void compute_expected() {
    expected_ = allocate(host_memory(), shape(received_), fp8().dtype);
    if (!scaled_ || keeps_input()) {
      convert(original(), expected_.data(), fp8().dtype);
      return;
    }
    for_each_slice(received_, [&](int from, std::size_t offset) {
      round_trip({original_.data() + offset, point_.dtype, {received_[from], point_.columns}},
                 flags_.recipe, expected_.data() + offset, point_.dtype);
    });
  }

  void describe_baseline() {
    baseline_ = {.pattern = pattern_,
                 .dtype = point_.dtype,
                 .send = wide_.input.span(),
                 .receive = result(wide_),
                 .root = flags_.root};
    for (int peer = 0; peer < point_.ranks; ++peer) {
      baseline_.send_counts.push_back(sent_[peer] * point_.columns);
      baseline_.receive_counts.push_back(received_[peer] * point_.columns);
    }
  }

  const Site& site_;
  const Memory& memory_;
  const Flags& flags_;
  Point point_;
  Pattern pattern_;
  int rank_;
  bool scaled_;

  // Rows, for each peer.
  Lengths sent_;
  Lengths received_;

  // The output, on the host.
  Buffer original_;
  Buffer expected_;

  Ends wide_;
  Ends codes_;
  BareCall baseline_;
};

Footprint footprint(const Flags& flags, const Point& point) {
  // In units of the matrix. The rank of the most popular expert receives more than one.
  double output = 1;
  if (flags.collective->pattern == Pattern::all_to_all_uneven) {
    output = 0;
    for (int from = 0; from < point.ranks; ++from) {
      output += static_cast<double>(route(flags, point, from)[0]) / (point.rows * point.ranks);
    }
  }
  const auto wide = static_cast<double>(point.bytes());
  const double scaled = scaled_bytes(point);
  return {.tensors = (1 + output) * (wide + 2 * scaled),
          .host = wide + scaled + (flags.checks > 0 ? 2 * output * wide : 0)};
}

std::unique_ptr<Trial> prepare(const Site& site, const Flags& flags, const Point& point) {
  return std::make_unique<Move>(site, flags, point);
}

}  // namespace

const Family kMoves{footprint, prepare};

}  // namespace fp8comm::perf
