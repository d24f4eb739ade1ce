#include <algorithm>
#include <array>

#include "fp8comm/cast.hpp"
#include "perf/sweep/collective.hpp"

namespace fp8comm::perf {
namespace {

/// Owns the codes and scales of a tensor.
struct Scaled {
  Scaled() = default;
  Scaled(const Memory& memory, const Shape& shape, const Recipe& recipe)
      : codes(memory.allocate(numel(shape))),
        scales(memory.allocate(numel(scale_shape(shape, recipe.scaling)) *
                               size_of(scale_dtype(recipe.scaling)))),
        view{codes.data(), scales.data(), shape, recipe} {}

  Buffer codes;
  Buffer scales;
  ScaledTensor view;
};

Scaled quantize_on_host(const ConstTensor& input, const Recipe& recipe) {
  Scaled result(host_memory(), input.shape, recipe);
  quantize({input, result.view}, Stream::host());
  return result;
}

class AllGather final : public Trial {
 public:
  AllGather(const Site& site, const Flags& flags, const Point& point)
      : fabric_(site.fabric()),
        memory_(site.memory()),
        rank_(site.job().rank()),
        point_(point),
        form_(flags.form),
        recipe_(flags.recipe),
        original_(host_memory().allocate(point.bytes())),
        shard_(memory_.allocate(point.part_bytes())),
        whole_(memory_.allocate(point.bytes())) {
    for (int rank = 0; rank < point.ranks; ++rank) {
      fill_gaussian(part_of(original_, rank), point.dtype, rank);
    }
    memory_.copy(shard_.data(), part_of(original_, rank_));
    if (form_ == Form::dequantize || form_ == Form::bytes) upload_scaled_shard();
    if (has_fp8_output()) scaled_whole_ = Scaled(memory_, point.whole(), recipe_);
    if (flags.checks > 0) compute_expected();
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
    memory_.copy(part_of(whole_, rank_).data(), shard_.span());
    if (form_ == Form::bytes) {
      memory_.copy(part_of(scaled_whole_.codes, rank_).data(), scaled_shard_.codes.span());
    }
  }

  Work run(Placement placement) override {
    return fabric_.communicator().all_gather(items_[static_cast<int>(placement)], memory_.stream());
  }

  void run_baseline(Placement placement) override {
    fabric_.bare_all_gather(source(placement, shard_, whole_), whole_.data(), point_.count(),
                            point_.dtype);
  }

  [[nodiscard]] std::uint64_t wrong() const override {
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
    if (form_ == Form::quantize) {
      dequantize({scaled_whole_.view, Tensor{whole_.data(), point_.dtype, point_.whole()}},
                 memory_.stream());
    }
    // Each part is measured once, by a rank that it had to travel to.
    const int neighbour = (rank_ + 1) % point_.ranks;
    return sum_squares(memory_, part_of(whole_, neighbour).data(), part_of(original_, neighbour),
                       point_.dtype);
  }

  [[nodiscard]] std::size_t baseline_wire_bytes() const override {
    return point_.ranks > 1 ? point_.part_bytes() : 0;
  }

 private:
  [[nodiscard]] bool has_fp8_output() const {
    return form_ == Form::quantize || form_ == Form::bytes;
  }

  [[nodiscard]] std::span<std::byte> part_of(const Buffer& whole, int rank) const {
    const std::size_t bytes = whole.size() / point_.ranks;
    return whole.span().subspan(rank * bytes, bytes);
  }

  [[nodiscard]] const std::byte* source(Placement placement, const Buffer& shard,
                                        const Buffer& whole) const {
    return placement == Placement::in_place ? part_of(whole, rank_).data() : shard.data();
  }

  [[nodiscard]] Scaled quantize_part(int rank) const {
    return quantize_on_host({part_of(original_, rank).data(), point_.dtype, point_.part()},
                            recipe_);
  }

  void upload_scaled_shard() {
    const Scaled own = quantize_part(rank_);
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
      const Scaled part = quantize_part(rank);
      if (form_ == Form::bytes) {
        std::ranges::copy(part.codes.span(), part_of(expected_scaled_.codes, rank).begin());
      } else {
        dequantize(
            {part.view, Tensor{part_of(expected_, rank).data(), point_.dtype, point_.part()}},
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

  Fabric& fabric_;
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

double bus_factor(int ranks) { return (ranks - 1.0) / ranks; }

Footprint footprint(const Flags& flags, const Point& point) {
  const auto wide = static_cast<double>(point.bytes());
  // A code, and a scale for every row or for every 32 elements.
  const double scaled = wide / size_of(point.dtype) * (1 + 4.0 / point.columns + 1.0 / 32);
  // The library's workspace is never more than two whole messages.
  return {.tensors = (wide + scaled) * (1 + 1.0 / point.ranks) + 2 * scaled,
          .host = flags.checks > 0 ? 2 * wide + scaled : wide};
}

std::unique_ptr<Trial> prepare(const Site& site, const Flags& flags, const Point& point) {
  return std::make_unique<AllGather>(site, flags, point);
}

}  // namespace

Collective all_gather_collective() { return {"all_gather", bus_factor, footprint, prepare}; }

}  // namespace fp8comm::perf
