#include "plugin/csrc/backend/done_work.hpp"

#include <utility>

namespace fp8comm::plugin {
namespace {

FuturePtr future_of(c10::IValue value, c10::TypePtr type) {
  auto future = c10::make_intrusive<c10::ivalue::Future>(std::move(type));
  future->markCompleted(std::move(value));
  return future;
}

class DoneWork final : public c10d::Work {
 public:
  DoneWork(c10d::OpType type, std::vector<at::Tensor> outputs)
      : c10d::Work(-1, type), outputs_(std::move(outputs)) {
    finish();
  }

  std::vector<at::Tensor> result() override { return outputs_; }
  FuturePtr getFuture() override { return future_of(outputs_, c10::ListType::ofTensors()); }
  FuturePtr getFutureResult() override {
    return future_of(static_cast<std::int64_t>(c10d::WorkResult::SUCCESS), c10::IntType::get());
  }
#ifdef FP8COMM_C10D_HAS_hasFutureResult
  bool hasFutureResult() const override { return true; }
#endif

 private:
  std::vector<at::Tensor> outputs_;
};

}  // namespace

WorkPtr done_work(c10d::OpType type, std::vector<at::Tensor> outputs) {
  return c10::make_intrusive<DoneWork>(type, std::move(outputs));
}

}  // namespace fp8comm::plugin
