#include "src/collectives/maximum.hpp"

namespace fp8comm::detail {

Work take_maximum(Communicator::Impl& group, std::string_view operation,
                  std::span<std::int32_t> values, Stream stream, MultiStreamBuffer* held) {
  const auto prepare = [&] {
    PreparedCall call{{operation},
                      [bytes = values.size_bytes()](PlanBuilder& plan, const CallSpec&) {
                        plan.add_maximum({Buffer::held}, bytes);
                      }};
    call.spec.items.emplace_back().shape = {std::ssize(values)};
    return call;
  };
  PreparedCall& call = group.cache().find(CallKey("maximum", operation, values.size()), prepare);
  return group.execute(call, {.held = {std::as_writable_bytes(values).data()}}, stream, held);
}

}  // namespace fp8comm::detail
