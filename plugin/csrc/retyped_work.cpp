#include "plugin/csrc/retyped_work.hpp"

#include <utility>

namespace fp8comm::plugin {
namespace {

class RetypedWork final : public c10d::Work {
 public:
  RetypedWork(WorkPtr work, std::vector<at::Tensor> outputs)
      : c10d::Work(-1, work->retrieveOpType()),
        work_(std::move(work)),
        outputs_(std::move(outputs)) {}

  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  void synchronize() override { work_->synchronize(); }
  bool wait(std::chrono::milliseconds timeout) override { return work_->wait(timeout); }
  void blockCurrentStream() override { work_->blockCurrentStream(); }
  void abort() override { work_->abort(); }
  float getDuration() const override { return work_->getDuration(); }
  std::uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return work_->getFutureResult();
  }

  std::vector<at::Tensor> result() override {
    work_->result();  // It throws where the call has failed, or is not complete.
    return outputs_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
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

WorkPtr retype(WorkPtr work, std::vector<at::Tensor> outputs) {
  if (!work) return nullptr;
  return c10::make_intrusive<RetypedWork>(std::move(work), std::move(outputs));
}

}  // namespace fp8comm::plugin
