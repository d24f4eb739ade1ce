// Reduce-scatter, all-reduce and reduce.

#include <array>
#include <vector>

#include "perf/sweep/collective.hpp"
#include "perf/sweep/data.hpp"
#include "perf/sweep/scaled.hpp"

namespace fp8comm::perf {
namespace {

/// A matrix of this rank's terms, and one for results, of which a reduce-scatter writes one part.
struct Ends {
  Ends() = default;
  Ends(const Memory& memory, const Point& point, DType type)
      : dtype(type),
        input(memory.allocate(numel(point.whole()) * size_of(type))),
        output(memory.allocate(input.size())) {}

  [[nodiscard]] std::span<std::byte> source(Placement placement) const {
    return (placement == Placement::in_place ? output : input).span();
  }

  DType dtype = DType::f32;
  Buffer input;
  Buffer output;
};

/// An all-to-all, and then the gather that would share the sums.
class BareExchange final : public Exchange {
 public:
  BareExchange(const Site& site, const Flags& flags, const Point& point, const Ends& wide)
      : site_(site), point_(point), slices_(site.memory().allocate(point.bytes())) {
    site.memory().fill(slices_.span(), kPoison);
    const std::vector<std::int64_t> even(point.ranks, point.count());
    calls_.push_back({.pattern = Pattern::all_to_all,
                      .dtype = point.dtype,
                      .send = wide.input.span(),
                      .receive = slices_.span(),
                      .send_counts = even,
                      .receive_counts = even});
    if (flags.collective->pattern == Pattern::reduce_scatter) return;
    BareCall share{.pattern = Pattern::all_gather,
                   .dtype = point.dtype,
                   .send = point.part_of(slices_, 0),
                   .receive = wide.output.span()};
    if (flags.collective->pattern == Pattern::reduce) {
      const bool is_root = site.job().rank() == flags.root;
      share.pattern = Pattern::gather;
      share.root = flags.root;
      share.send_counts.resize(point.ranks);
      share.send_counts[flags.root] = point.count();
      share.receive_counts.resize(point.ranks, is_root ? point.count() : 0);
      if (!is_root) share.receive = {};
    }
    calls_.push_back(share);
  }

  void run() override {
    for (const BareCall& call : calls_) site_.fabric().run(call);
  }

  [[nodiscard]] std::uint64_t wrong() const override {
    const Buffer term = host_memory().allocate(point_.part_bytes());
    std::uint64_t wrong = 0;
    for (int from = 0; from < point_.ranks; ++from) {
      fill_gaussian(term.span(), point_.dtype, point_.seed(from, site_.job().rank()));
      wrong += count_wrong(site_.memory(), point_.part_of(slices_, from).data(), term.span(),
                           point_.dtype);
    }
    return wrong;
  }

 private:
  const Site& site_;
  Point point_;
  Buffer slices_;
  std::vector<BareCall> calls_;
};

class Reduction final : public Trial {
 public:
  Reduction(const Site& site, const Flags& flags, const Point& point)
      : site_(site),
        memory_(site.memory()),
        flags_(flags),
        point_(point),
        pattern_(flags.collective->pattern),
        rank_(site.job().rank()),
        scaled_(flags.form == Form::both),
        two_levels_(site.nodes() > 1 && site.nodes() < point.ranks),
        wide_(memory_, point, point.dtype) {
    if (!scaled_ || flags.fp8_baseline) codes_ = Ends(memory_, point, flags.recipe.dtype);
    const Buffer scratch = host_memory().allocate(point.part_bytes());
    for (int part = 0; part < point.ranks; ++part) {
      const ConstTensor values = term(rank_, part, scratch);
      for (const Ends* ends : {&wide_, &codes_}) {
        if (ends->input.size() == 0) continue;
        upload_as(memory_, values, point.part_of(ends->input, part).data(), ends->dtype);
      }
      // Each part is judged once. An all-reduce's ranks then compare their results.
      const int judge = pattern_ == Pattern::reduce ? flags.root : part;
      if (flags.checks > 0 && judge == rank_) answers_.push_back(solve(part, scratch));
    }
    if (flags.against_all_to_all) exchange_.emplace(site, flags, point, wide_);
    items_ = {make_item(Placement::out_of_place), make_item(Placement::in_place)};
  }

  [[nodiscard]] bool runs_in_place() const override { return true; }

  void reset(Placement placement) override {
    for (const Ends* ends : {&wide_, &codes_}) {
      if (placement == Placement::in_place) {
        memory_.copy(ends->output.data(), ends->input.span());
      } else {
        memory_.fill(ends->output.span(), kPoison);
      }
    }
  }

  Work run(Placement placement) override {
    Communicator& communicator = site_.fabric().communicator();
    const ReduceItem& item = items_[static_cast<int>(placement)];
    const Stream stream = memory_.stream();
    if (pattern_ == Pattern::reduce)
      return communicator.reduce(item, flags_.op, flags_.root, stream);
    if (pattern_ == Pattern::all_reduce) return communicator.all_reduce(item, flags_.op, stream);
    return communicator.reduce_scatter(item, flags_.op, stream);
  }

  void run_baseline(Placement placement) override {
    const bool receives = pattern_ != Pattern::reduce || rank_ == flags_.root;
    site_.fabric().run({.pattern = pattern_,
                        .dtype = bare().dtype,
                        .send = bare().source(placement),
                        .receive = result(bare()).first(receives ? result(bare()).size() : 0),
                        .op = flags_.op,
                        .root = flags_.root});
  }

  [[nodiscard]] std::uint64_t wrong() const override {
    std::uint64_t wrong = 0;
    if (pattern_ == Pattern::all_reduce && differs_from(0, site_.job(), memory_, result(fp8()))) {
      wrong = 1;
    }
    if (!bits_are_known()) return wrong + beyond(fp8(), tolerance());
    for (const Answer& answer : answers_) {
      wrong += count_wrong(memory_, actual(fp8(), answer), answer.bits.span(), fp8().dtype);
    }
    return wrong;
  }

  [[nodiscard]] std::uint64_t wrong_in_baseline() const override {
    // A term is rounded to the type and at each hop. NCCL's average rounds 1 / ranks and a product.
    const int roundings = point_.ranks + (flags_.op == ReduceOp::avg ? 2 : 0);
    Tolerance tolerance;
    if (flags_.op == ReduceOp::min || flags_.op == ReduceOp::max) {
      tolerance.round_result(Rounding::to(bare().dtype));
    } else {
      tolerance = of_fp32_sums();
      for (int i = 0; i < roundings; ++i) {
        tolerance.round_terms(Rounding::to(bare().dtype), point_.ranks);
      }
    }
    return beyond(bare(), tolerance);
  }

  [[nodiscard]] std::optional<Squares> error() const override { return squares(fp8()); }
  [[nodiscard]] std::optional<Squares> error_in_baseline() const override {
    return squares(bare());
  }

  /// That of a ring in rank order, which for a reduce ends at the root.
  [[nodiscard]] Traffic baseline_traffic() const override {
    Traffic traffic;
    if (point_.ranks == 1) return traffic;
    const std::size_t part = point_.count() * size_of(bare().dtype);
    const bool last_of_node = site_.is_remote((rank_ + 1) % point_.ranks);
    if (pattern_ != Pattern::reduce) {
      traffic.add(part * (point_.ranks - 1), last_of_node);
    } else if (rank_ != flags_.root) {
      traffic.add(part * point_.ranks, last_of_node);
    }
    if (pattern_ == Pattern::all_reduce) traffic.add(part, site_.nodes() > 1);
    return traffic;
  }

  [[nodiscard]] Exchange* exchange() override { return exchange_ ? &*exchange_ : nullptr; }

 private:
  /// One part of the result, on the host.
  struct Answer {
    int part = 0;
    Buffer exact;       ///< In f32, of the unquantized terms.
    Buffer magnitudes;  ///< The sum of theirs, in f32.
    Buffer bits;        ///< If bits_are_known().
  };

  [[nodiscard]] const Ends& fp8() const { return scaled_ ? wide_ : codes_; }
  [[nodiscard]] const Ends& bare() const { return flags_.fp8_baseline ? codes_ : wide_; }

  [[nodiscard]] std::span<std::byte> result(const Ends& ends) const {
    return pattern_ == Pattern::reduce_scatter ? point_.part_of(ends.output, rank_)
                                               : ends.output.span();
  }
  [[nodiscard]] const std::byte* actual(const Ends& ends, const Answer& answer) const {
    return point_.part_of(ends.output, answer.part).data();
  }
  [[nodiscard]] Tensor as_f32(const Buffer& part) const {
    return {part.data(), DType::f32, point_.part()};
  }

  /// Elsewhere they depend on the draws, or on slices and routes that are the library's own.
  [[nodiscard]] bool bits_are_known() const {
    return !scaled_ ||
           (pattern_ == Pattern::reduce_scatter && !two_levels_ && !flags_.recipe.stochastic);
  }

  [[nodiscard]] ConstTensor term(int from, int part, const Buffer& scratch) const {
    fill_gaussian(scratch.span(), point_.dtype, point_.seed(from, part));
    return {scratch.data(), point_.dtype, point_.part()};
  }

  [[nodiscard]] Answer solve(int part, const Buffer& scratch) const {
    const auto floats = [&] { return host_memory().allocate(point_.count() * sizeof(float)); };
    const auto accumulate = [&](int from, const ConstTensor& values, const Buffer& total) {
      if (from == 0) return convert(values, total.data(), DType::f32);
      return fold(values, flags_.op, total.data(), DType::f32);
    };
    const auto finish = [&](const Buffer& total) {
      if (flags_.op == ReduceOp::avg) divide(as_f32(total), point_.ranks);
    };

    Answer answer{part, floats(), floats(), {}};
    host_memory().fill(answer.magnitudes.span(), std::byte{0});
    const Buffer total = bits_are_known() ? floats() : Buffer();
    const Buffer arrived = bits_are_known() ? floats() : Buffer();
    for (int from = 0; from < point_.ranks; ++from) {
      const ConstTensor values = term(from, part, scratch);
      accumulate(from, values, answer.exact);
      add_magnitudes(values, reinterpret_cast<float*>(answer.magnitudes.data()));
      if (bits_are_known()) accumulate(from, as_summed(values, from == part, arrived), total);
    }
    finish(answer.exact);
    finish(answer.magnitudes);
    if (bits_are_known()) {
      finish(total);
      answer.bits = host_memory().allocate(point_.count() * size_of(fp8().dtype));
      convert(as_f32(total), answer.bits.data(), fp8().dtype);
    }
    return answer;
  }

  /// A term as it enters the library's sum.
  [[nodiscard]] ConstTensor as_summed(const ConstTensor& values, bool is_own,
                                      const Buffer& scratch) const {
    if (!scaled_) {
      convert(values, scratch.data(), codes_.dtype);
      return {scratch.data(), codes_.dtype, values.shape};
    }
    if (is_own) return values;
    round_trip(values, flags_.recipe, scratch.data(), DType::f32);
    return as_f32(scratch);
  }

  /// The roundings of two sums in fp32: the one under test, and the one that is called exact.
  [[nodiscard]] Tolerance of_fp32_sums() const {
    Tolerance tolerance;
    for (int i = 0; i < 2 * point_.ranks; ++i) {
      tolerance.round_terms(Rounding::to(DType::f32), point_.ranks);
    }
    return tolerance;
  }

  [[nodiscard]] Tolerance tolerance() const {
    const Rounding of_sum = Rounding::by(flags_.recipe, 2.0 * point_.ranks * kLargestValue);
    Tolerance tolerance = of_fp32_sums();
    tolerance.round_terms(Rounding::by(flags_.recipe, kLargestValue), point_.ranks);
    if (two_levels_) tolerance.round_terms(of_sum, site_.nodes());
    if (pattern_ != Pattern::reduce_scatter) tolerance.round_result(of_sum);
    tolerance.round_result(Rounding::to(point_.dtype));
    return tolerance;
  }

  [[nodiscard]] std::uint64_t beyond(const Ends& ends, const Tolerance& tolerance) const {
    std::uint64_t wrong = 0;
    for (const Answer& answer : answers_) {
      wrong += count_beyond(memory_, actual(ends, answer), ends.dtype, as_f32(answer.exact),
                            reinterpret_cast<const float*>(answer.magnitudes.data()), tolerance);
    }
    return wrong;
  }

  [[nodiscard]] Squares squares(const Ends& ends) const {
    Squares total;
    for (const Answer& answer : answers_) {
      const Squares one =
          sum_squares(memory_, actual(ends, answer), ends.dtype, as_f32(answer.exact));
      total.error += one.error;
      total.exact += one.exact;
    }
    return total;
  }

  [[nodiscard]] ReduceItem make_item(Placement placement) const {
    const Shape shape = pattern_ == Pattern::reduce_scatter ? point_.part() : point_.whole();
    return {{fp8().source(placement).data(), fp8().dtype, point_.whole()},
            {result(fp8()).data(), fp8().dtype, shape},
            scaled_ ? std::optional(flags_.recipe) : std::nullopt};
  }

  const Site& site_;
  const Memory& memory_;
  const Flags& flags_;
  Point point_;
  Pattern pattern_;
  int rank_;
  bool scaled_;
  bool two_levels_;

  Ends wide_;
  Ends codes_;
  std::vector<Answer> answers_;
  std::optional<BareExchange> exchange_;
  std::array<ReduceItem, 2> items_;
};

Footprint footprint(const Flags& flags, const Point& point) {
  const auto wide = static_cast<double>(point.bytes());
  const double floats = static_cast<double>(point.count()) * sizeof(float);
  const int judged = flags.collective->pattern == Pattern::reduce ? point.ranks : 1;
  // Two matrices of codes, and three messages of workspace.
  return {.tensors = (flags.against_all_to_all ? 3 : 2) * wide + 5 * scaled_bytes(point),
          .host = floats * (flags.checks > 0 ? 4 + 3 * judged : 2)};
}

std::unique_ptr<Trial> prepare(const Site& site, const Flags& flags, const Point& point) {
  return std::make_unique<Reduction>(site, flags, point);
}

}  // namespace

const Family kReductions{footprint, prepare};

}  // namespace fp8comm::perf
