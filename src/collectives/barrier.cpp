#include "src/communicator/group.hpp"

namespace fp8comm {

Work Communicator::barrier(Stream stream) {
  using namespace detail;
  const auto planner = [](PlanBuilder& plan, const CallSpec&) {
    const Address zeros = plan.reserve(Buffer::amax_table, kWireAlignment);
    plan.add(step::Fill{zeros, kWireAlignment});
    plan.add_maximum(zeros, kWireAlignment);
  };
  PreparedCall& call =
      impl().cache().find(CallKey("barrier"), [&] { return PreparedCall{{"barrier"}, planner}; });
  return impl().execute(call, {}, stream);
}

}  // namespace fp8comm
