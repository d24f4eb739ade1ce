#include <algorithm>

#include "src/fsdp/gradients.hpp"
#include "src/fsdp/unsharded.hpp"
#include "src/runtime/arguments.hpp"
#include "src/runtime/launch.hpp"
#include "src/runtime/require.hpp"

namespace fp8comm::fsdp {

using detail::in_unit;
using detail::TensorChecker;

class Unit::Impl {
 public:
  Impl(Communicator::Impl& group, std::string name, std::vector<Parameter> list,
       const Recipes& chosen, Stream stream)
      : communicator(group),
        recipes(chosen),
        device(stream.device),
        gather(group, std::move(name), list, {chosen.weights, chosen.weights}),
        parameters(group, gather.unit(), std::move(list), stream) {
    if (chosen.grads)
      in_unit(gather.unit(), nullptr, [&] { detail::require_valid(*chosen.grads, {1, 1}); });
  }

  template <class Check>
  auto check(Check body) const {
    return in_unit(gather.unit(), nullptr, body);
  }

  void require_device(Stream stream) const {
    check([&] { detail::require_fixed_stream(stream); });
    FP8COMM_REQUIRE(stream.device == device, "unit '{}' is on {}, but the stream is on {}",
                    gather.unit(), detail::describe_device(device),
                    detail::describe_device(stream.device));
  }

  [[nodiscard]] std::size_t find(std::string_view name) const {
    return check([&] { return parameters.find(name); });
  }

  /// Whether there is anything to gather. `scales` is null for forward.
  [[nodiscard]] bool lacks(const detail::Snapshot& scales, Stream stream) const {
    require_device(stream);
    FP8COMM_REQUIRE(!unsharded || (scales && scales == unsharded->scales()),
                    "unit '{}' still holds the weights of an earlier unshard; reshard it first",
                    gather.unit());
    return !unsharded;
  }

  void prefetch(const detail::Snapshot& scales, Stream stream,
                std::span<const detail::TensorPointers> wholes = {}) {
    if (message && message_is_for == scales) return;
    message.reset();
    loaded.await(stream);
    if (!scales && !taken) taken = refreshes.take();
    message = gather.start(parameters.pointers(), scales ? scales : *taken, stream, wholes);
    if (!scales) taken.reset();
    message_is_for = scales;
    parameters.note_use(stream);
  }

  void unshard(const detail::Snapshot& scales, Stream stream) {
    auto fresh = std::make_unique<detail::Unsharded>(parameters.list(), recipes.weights,
                                                     communicator.options().allocator, stream);
    prefetch(scales, stream, fresh->pointers());
    const std::unique_ptr<detail::Message> arrived = std::move(message);
    drop_message();
    fresh->decode(*arrived);
    unsharded = std::move(fresh);
  }

  void drop_message() {
    message.reset();
    message_is_for.reset();
  }

  const detail::Output& read(std::string_view name, bool scaled, Stream stream) const {
    require_device(stream);
    const std::size_t i = find(name);
    in_unit(gather.unit(), &parameters.list()[i], [&] {
      FP8COMM_REQUIRE(unsharded, "the unit is sharded; a weight lasts from unshard to reshard");
      FP8COMM_REQUIRE(parameters.list()[i].keep_fp8 == scaled, "{}",
                      scaled ? "it has no keep_fp8; call weight" : "it is FP8; call scaled_weight");
    });
    return unsharded->read(i, stream);
  }

  Communicator::Impl& communicator;
  Recipes recipes;
  int device;
  detail::WeightGather gather;
  detail::ShardedParameters parameters;
  detail::LastWrite loaded;
  detail::LastWrite reduced;
  detail::ScaleStore refreshes;
  /// From `refreshes`, until its gather has started, so that a refused call can be made again.
  std::optional<detail::Snapshot> taken;
  // Reshard frees these, and nothing above.
  std::unique_ptr<detail::Message> message;
  detail::Snapshot message_is_for;
  std::unique_ptr<detail::Unsharded> unsharded;
};

Shape shard_shape(const Parameter& parameter, const Communicator& communicator) {
  return detail::shard_shape(parameter, communicator.rank(), communicator.size());
}

Unit::Unit(Communicator& communicator, std::string name, std::vector<Parameter> parameters,
           const Recipes& recipes, Stream stream)
    : impl_(std::make_unique<Impl>(Communicator::Impl::of(communicator), std::move(name),
                                   std::move(parameters), recipes, stream)) {}
Unit::Unit(Unit&& other) noexcept = default;
Unit& Unit::operator=(Unit&& other) noexcept = default;
Unit::~Unit() = default;

Unit::Impl& Unit::impl() const {
  FP8COMM_REQUIRE(impl_ != nullptr, "this unit has been moved from");
  return *impl_;
}

const std::string& Unit::name() const { return impl().gather.unit(); }

bool Unit::is_unsharded() const { return impl().unsharded != nullptr; }

Tensor Unit::shard(std::string_view parameter) const {
  return impl().parameters.shard(impl().find(parameter));
}

Tensor Unit::gradient(std::string_view parameter) const {
  const Impl& unit = impl();
  const std::size_t i = unit.find(parameter);
  FP8COMM_REQUIRE(unit.parameters.list()[i].role == Role::trained,
                  "unit '{}', parameter '{}': it is not trained, and so has no gradient",
                  unit.gather.unit(), parameter);
  return unit.parameters.gradient(i);
}

void Unit::invalidate() {
  Impl& unit = impl();
  unit.drop_message();
  unit.refreshes.clear();
  if (unit.taken) unit.taken->reset();
  unit.gather.outdate_scales();
}

void Unit::load(std::string_view parameter, const ConstTensor& whole, Stream stream) {
  Impl& unit = impl();
  unit.require_device(stream);
  const std::size_t i = unit.find(parameter);
  const Parameter& target = unit.parameters.list()[i];
  in_unit(unit.gather.unit(), &target, [&] {
    FP8COMM_REQUIRE(whole.shape == target.shape && whole.dtype == target.shard_dtype,
                    "load is given {} {}; it takes {} {}", fp8comm::name(whole.dtype),
                    detail::describe(whole.shape), fp8comm::name(target.shard_dtype),
                    detail::describe(target.shape));
    TensorChecker checker("load", stream);
    checker.check_one([&] {
      checker.add(whole, TensorChecker::kRead, "whole");
      checker.add(unit.parameters.shard(i), TensorChecker::kWrite, "shard");
    });
  });
  invalidate();

  const detail::TensorSpec& sharding = unit.gather.sharding(i);
  const detail::Box box = sharding.box_of(unit.communicator.rank());
  if (detail::volume(box.extent) == 0) return;
  detail::Piece copy = detail::copy_piece(whole.data, whole.dtype, sharding.whole, box);
  copy.codes = static_cast<std::byte*>(target.shard);
  const detail::gpu::DeviceGuard guard(stream);
  unit.parameters.await_uses(stream);  // A prefetch, even one just dropped, may still be reading.
  detail::run_pack({copy}, {}, stream);
  unit.loaded.record(stream);
  unit.parameters.note_use(stream);
}

Scales Unit::unshard(Stream stream) {
  if (impl().lacks(nullptr, stream)) impl().unshard(nullptr, stream);
  return Scales(impl().unsharded->scales());
}

void Unit::unshard(const Scales& scales, Stream stream) {
  impl().gather.require_own(scales.state_);
  if (impl().lacks(scales.state_, stream)) impl().unshard(scales.state_, stream);
}

void Unit::prefetch(Stream stream) {
  if (impl().lacks(nullptr, stream)) impl().prefetch(nullptr, stream);
}

void Unit::prefetch(const Scales& scales, Stream stream) {
  impl().gather.require_own(scales.state_);
  if (impl().lacks(scales.state_, stream)) impl().prefetch(scales.state_, stream);
}

ConstTensor Unit::weight(std::string_view parameter, Stream stream) {
  return std::get<Tensor>(impl().read(parameter, false, stream));
}

ConstScaledTensor Unit::scaled_weight(std::string_view parameter, Stream stream) {
  return std::get<ScaledTensor>(impl().read(parameter, true, stream));
}

void Unit::reshard() {
  impl().drop_message();
  impl().unsharded.reset();
}

Work Unit::reduce_gradients(std::span<const std::optional<ConstTensor>> gradients,
                            const GradientOptions& options, Stream stream) {
  Impl& unit = impl();
  unit.require_device(stream);
  const std::vector<Parameter>& list = unit.parameters.list();
  std::vector<detail::Gradient> present;
  std::vector<Tensor> absent;
  unit.check([&] {
    FP8COMM_REQUIRE(gradients.size() == list.size(),
                    "reduce_gradients is given {} entries; it takes one for each of {} parameters",
                    gradients.size(), list.size());
    FP8COMM_REQUIRE(options.op == ReduceOp::sum || options.op == ReduceOp::avg,
                    "op is {}; gradients take sum or avg", fp8comm::name(options.op));
    TensorChecker checker("reduce_gradients", stream);
    checker.check_items(list.size(), [&](std::size_t i) {
      const Parameter& parameter = list[i];
      const std::optional<ConstTensor>& whole = gradients[i];
      const bool trained = parameter.role == Role::trained;
      FP8COMM_REQUIRE(trained || !whole, "'{}' has a gradient, but is not trained", parameter.name);
      if (!trained) return;
      checker.add(unit.parameters.gradient(i), TensorChecker::kWrite, "the sharded gradient");
      if (!whole) return absent.push_back(unit.parameters.gradient(i));
      FP8COMM_REQUIRE(whole->shape == parameter.shape, "'{}' has shape {}, but its gradient {}",
                      parameter.name, detail::describe(parameter.shape),
                      detail::describe(whole->shape));
      detail::require_wide(whole->dtype, "the gradient");
      checker.add(*whole, TensorChecker::kRead, "the gradient");
      present.push_back({&parameter, parameter.shape, whole->data, whole->dtype, parameter.gradient,
                         parameter.shard_dtype});
    });
  });
  const int divisor = options.op == ReduceOp::avg ? unit.communicator.size() : 1;
  if (options.accumulate) absent.clear();
  unit.reduced.await(stream);
  Work work =
      detail::scatter_gradients(unit.communicator, unit.gather.unit(), present, unit.recipes.grads,
                                {static_cast<float>(divisor), options.accumulate, absent}, stream);
  unit.reduced.record(stream);
  unit.parameters.note_use(stream);
  return work;
}

void refresh_scales(std::span<Unit* const> units, Communicator& communicator, Stream stream) {
  Communicator::Impl& group = Communicator::Impl::of(communicator);
  std::vector<detail::WeightGather::Shards> shards;
  std::vector<detail::ScaleStore*> stores;
  bool apart = false;
  for (const Unit* given : units) {
    FP8COMM_REQUIRE(given != nullptr, "refresh_scales: a unit is null");
    Unit::Impl& unit = given->impl();
    unit.require_device(stream);
    const detail::Transport& own = unit.communicator.transport();
    unit.check([&] {
      FP8COMM_REQUIRE(std::ranges::count(stores, &unit.refreshes) == 0,
                      "refresh_scales is given it twice");
      FP8COMM_REQUIRE(own.rank() == communicator.rank() && own.size() == communicator.size(),
                      "it is rank {} of {}, but refresh_scales is given rank {} of {}", own.rank(),
                      own.size(), communicator.rank(), communicator.size());
      if (&unit.communicator != &group && unit.gather.has_peers()) {
        throw Unsupported(
            "its amax_peers take one thread at a time; refresh it on its own communicator");
      }
    });
    unit.loaded.await(stream);
    apart |= &unit.communicator != &group;
    shards.push_back({&unit.gather, unit.parameters.pointers()});
    stores.push_back(&unit.refreshes);
  }
  const std::vector<detail::Snapshot> snapshots =
      detail::WeightGather::measure(shards, group, stream);
  for (const Unit* given : units) {
    Unit::Impl& unit = given->impl();
    unit.parameters.note_use(stream);
    if (&unit.communicator == &group && !unit.message_is_for) unit.drop_message();
  }
  // So that unshards are held up only for the agreement.
  for (std::size_t i = 0; apart && i < snapshots.size(); ++i) snapshots[i]->measured.wait();
  detail::ScaleStore::publish(stores, snapshots, apart ? &group : nullptr, stream);
}

}  // namespace fp8comm::fsdp
