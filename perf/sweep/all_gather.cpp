#include <algorithm>
#include <array>

#include "perf/sweep/collective.hpp"
#include "perf/sweep/data.hpp"
#include "perf/sweep/scaled.hpp"

namespace fp8comm::perf {
namespace {

class AllGather final : public Trial {
 public:
  AllGather(const Site& site, const Flags& flags, const Point& point)
      : site_(site),
        memory_(site.memory()),
        rank_(site.job().rank()),
        point_(point),
        form_(flags.form),
        recipe_(flags.recipe),
        original_(host_memory().allocate(point.bytes())),
        shard_(memory_.allocate(point.part_bytes())),
        whole_(memory_.allocate(point.bytes())) {
    for (int rank = 0; rank < point.ranks; ++rank) {
      fill_gaussian(point_.part_of(original_, rank), point.dtype, rank);
    }
    memory_.copy(shard_.data(), point_.part_of(original_, rank_));
    if (form_ == Form::dequantize || form_ == Form::bytes) upload_scaled_shard();
    if (has_fp8_output()) scaled_whole_ = Scaled(memory_, point.whole(), recipe_);
    if (flags.checks > 0 && !recipe_.stochastic) compute_expected();
    items_ = {make_item(Placement::out_of_place), make_item(Placement::in_place)};
    memory_.synchronize();
  }

  [[nodiscard]] bool runs_in_place() const override {
    return form_ == Form::both || form_ == Form::bytes;
  }

  void reset(Placement placement) override {
    memory_.fill(whole_.span(), kPoison);
    if (has_fp8_output()) {
      memory_.fill(scaled_whole_.codes.span(), kPoison);
      memory_.fill(scaled_whole_.scales.span(), kPoison);
    }
    if (placement == Placement::out_of_place) return;
    memory_.copy(point_.part_of(whole_, rank_).data(), shard_.span());
    if (form_ == Form::bytes) {
      memory_.copy(point_.part_of(scaled_whole_.codes, rank_).data(), scaled_shard_.codes.span());
    }
  }

  Work run(Placement placement) override {
    return site_.fabric().communicator().all_gather(items_[static_cast<int>(placement)],
                                                    memory_.stream());
  }

  void run_baseline(Placement placement) override {
    site_.fabric().run({.pattern = Pattern::all_gather,
                        .dtype = point_.dtype,
                        .send = {source(placement, shard_, whole_), point_.part_bytes()},
                        .receive = whole_.span()});
  }

  [[nodiscard]] std::uint64_t wrong() const override {
    if (recipe_.stochastic) {
      decode_output();
      return (differs_from(0, site_.job(), memory_, whole_.span()) ? 1 : 0) +
             count_beyond(memory_, whole_.data(), point_.dtype,
                          {original_.data(), point_.dtype, point_.whole()}, nullptr,
                          Tolerance::of_round_trip(recipe_, point_.dtype));
    }
    if (!has_fp8_output()) {
      return count_wrong(memory_, whole_.data(), expected_.span(), point_.dtype);
    }
    const std::uint64_t codes = count_wrong(memory_, scaled_whole_.codes.data(),
                                            expected_scaled_.codes.span(), recipe_.dtype);
    if (form_ == Form::bytes) return codes;
    return codes + count_wrong(memory_, scaled_whole_.scales.data(), expected_scaled_.scales.span(),
                               scale_dtype(recipe_.scaling));
  }

  [[nodiscard]] std::uint64_t wrong_in_baseline() const override {
    return count_wrong(memory_, whole_.data(), original_.span(), point_.dtype);
  }

  [[nodiscard]] std::optional<Squares> error() const override {
    if (form_ == Form::bytes) return std::nullopt;
    decode_output();
    // Each part is measured once, by a rank that it had to travel to.
    const int neighbour = (rank_ + 1) % point_.ranks;
    return sum_squares(memory_, point_.part_of(whole_, neighbour).data(), point_.dtype,
                       original_part(neighbour));
  }

  [[nodiscard]] Traffic baseline_traffic() const override {
    Traffic traffic;
    if (point_.ranks > 1) traffic.add(point_.part_bytes(), site_.nodes() > 1);
    return traffic;
  }

 private:
  [[nodiscard]] bool has_fp8_output() const {
    return form_ == Form::quantize || form_ == Form::bytes;
  }

  /// Leaves the output's values in whole_.
  void decode_output() const {
    if (form_ != Form::quantize) return;
    dequantize({scaled_whole_.view, Tensor{whole_.data(), point_.dtype, point_.whole()}},
               memory_.stream());
  }

  [[nodiscard]] const std::byte* source(Placement placement, const Buffer& shard,
                                        const Buffer& whole) const {
    return placement == Placement::in_place ? point_.part_of(whole, rank_).data() : shard.data();
  }

  [[nodiscard]] ConstTensor original_part(int rank) const {
    return {point_.part_of(original_, rank).data(), point_.dtype, point_.part()};
  }

  void upload_scaled_shard() {
    const Scaled own = quantize_on_host(original_part(rank_), recipe_);
    scaled_shard_ = Scaled(memory_, point_.part(), recipe_);
    memory_.copy(scaled_shard_.codes.data(), own.codes.span());
    memory_.copy(scaled_shard_.scales.data(), own.scales.span());
    memory_.synchronize();
  }

  /// On the host, in this process alone.
  void compute_expected() {
    if (!has_fp8_output()) expected_ = host_memory().allocate(point_.bytes());
    if (form_ == Form::both || form_ == Form::quantize) {
      expected_scaled_ =
          quantize_on_host({original_.data(), point_.dtype, point_.whole()}, recipe_);
      if (form_ == Form::quantize) return;
      dequantize({expected_scaled_.view, Tensor{expected_.data(), point_.dtype, point_.whole()}},
                 Stream::host());
      return;
    }
    // Shards that are FP8 already were quantized apart, each with scales of its own.
    if (form_ == Form::bytes) {
      expected_scaled_.codes = host_memory().allocate(numel(point_.whole()));
    }
    for (int rank = 0; rank < point_.ranks; ++rank) {
      const Scaled part = quantize_on_host(original_part(rank), recipe_);
      if (form_ == Form::bytes) {
        std::ranges::copy(part.codes.span(), point_.part_of(expected_scaled_.codes, rank).begin());
      } else {
        dequantize({part.view,
                    Tensor{point_.part_of(expected_, rank).data(), point_.dtype, point_.part()}},
                   Stream::host());
      }
    }
  }

  [[nodiscard]] GatherItem make_item(Placement placement) const {
    const ConstTensor shard{source(placement, shard_, whole_), point_.dtype, point_.part()};
    const Tensor whole{whole_.data(), point_.dtype, point_.whole()};
    if (form_ == Form::both) return {shard, whole, recipe_};
    if (form_ == Form::quantize) return {shard, scaled_whole_.view};
    if (form_ == Form::dequantize) return {ConstScaledTensor(scaled_shard_.view), whole};
    return {ConstTensor{source(placement, scaled_shard_.codes, scaled_whole_.codes), recipe_.dtype,
                        point_.part()},
            Tensor{scaled_whole_.codes.data(), recipe_.dtype, point_.whole()}};
  }

  const Site& site_;
  const Memory& memory_;
  int rank_;
  Point point_;
  Form form_;
  Recipe recipe_;

  // On the host.
  Buffer original_;
  Buffer expected_;
  Scaled expected_scaled_;

  // In memory_. The baseline uses the wide pair, whatever the form.
  Buffer shard_;
  Buffer whole_;
  Scaled scaled_shard_;
  Scaled scaled_whole_;

  std::array<GatherItem, 2> items_;
};

Footprint footprint(const Flags& flags, const Point& point) {
  const auto wide = static_cast<double>(point.bytes());
  const double scaled = scaled_bytes(point);
  // The library's workspace is never more than two whole messages.
  return {.tensors = (wide + scaled) * (1 + 1.0 / point.ranks) + 2 * scaled,
          .host = flags.checks > 0 ? 2 * wide + scaled : wide};
}

std::unique_ptr<Trial> prepare(const Site& site, const Flags& flags, const Point& point) {
  return std::make_unique<AllGather>(site, flags, point);
}

}  // namespace

const Family kAllGathers{footprint, prepare};

}  // namespace fp8comm::perf
