#include "plugin/csrc/backend/retyped_work.hpp"

#include <utility>

namespace fp8comm::plugin {
namespace {

class RetypedWork final : public c10d::Work {
 public:
  RetypedWork(WorkPtr work, std::vector<at::Tensor> outputs, c10d::OpType type)
      : c10d::Work(-1, type), work_(std::move(work)), outputs_(std::move(outputs)) {}

  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  void blockCurrentStream() override { work_->blockCurrentStream(); }
  void abort() override { work_->abort(); }
  float getDuration() const override { return work_->getDuration(); }
  std::uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
  FuturePtr getFutureResult() override { return work_->getFutureResult(); }
#ifdef FP8COMM_C10D_HAS_hasFutureResult
  bool hasFutureResult() const override { return work_->hasFutureResult(); }
#endif
#ifdef FP8COMM_C10D_HAS_getTimeout
  std::chrono::milliseconds getTimeout() const override { return work_->getTimeout(); }
#endif

  // The base class takes this handle out of PyTorch's registry of calls in flight.
  void synchronize() override {
    work_->synchronize();
    c10d::Work::synchronize();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const bool done = work_->wait(timeout);
    c10d::Work::synchronize();
    return done;
  }

  std::vector<at::Tensor> result() override {
    work_->result();  // It throws where the call has failed, or is not complete.
    return outputs_;
  }

  FuturePtr getFuture() override {
    return work_->getFuture()->then(
        [outputs = outputs_](c10::ivalue::Future& done) {
          done.value();
          return c10::IValue(outputs);
        },
        c10::ListType::ofTensors());
  }

 private:
  WorkPtr work_;
  std::vector<at::Tensor> outputs_;
};

}  // namespace

WorkPtr retype(WorkPtr work, std::vector<at::Tensor> outputs, std::optional<c10d::OpType> type) {
  if (!work) return nullptr;
  const c10d::OpType named = type.value_or(work->retrieveOpType());
  return c10::make_intrusive<RetypedWork>(std::move(work), std::move(outputs), named);
}

}  // namespace fp8comm::plugin
