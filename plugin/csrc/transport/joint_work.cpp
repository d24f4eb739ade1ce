#include "plugin/csrc/transport/joint_work.hpp"

#include <algorithm>
#include <exception>
#include <iterator>
#include <utility>

namespace fp8comm::plugin {
namespace {

class JointWork final : public c10d::Work {
 public:
  explicit JointWork(std::vector<WorkPtr> parts)
      : c10d::Work(-1, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

  // Each part is waited for once, since a second wait on Gloo's send or recv never returns, and
  // even after another has failed, since the caller may free the buffers next.
  bool wait(std::chrono::milliseconds timeout) override {
    std::exception_ptr failure = exception();
    const bool again = std::exchange(waited_, true);
    for (const WorkPtr& part : parts_) {
      try {
        if (again) {
          part->synchronize();
        } else {
          part->wait(timeout);
        }
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    }
    finishAndThrow(failure);
    return true;
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const WorkPtr& part : parts_) std::ranges::move(part->result(), std::back_inserter(all));
    return all;
  }

  // CUDA's parts come last, so the future that this one follows knows of any device.
  FuturePtr getFuture() override {
    std::vector<FuturePtr> futures;
    futures.reserve(parts_.size());
    for (const WorkPtr& part : parts_) futures.push_back(part->getFuture());
    return futures.back()->then(
        [earlier = std::vector(futures.begin(), futures.end() - 1)](c10::ivalue::Future& last) {
          c10::List<at::Tensor> all;
          const auto add = [&](c10::ivalue::Future& future) {
            future.waitAndThrow();
            if (future.value().isTensorList()) all.append(future.value().toTensorList());
          };
          for (const FuturePtr& future : earlier) add(*future);
          add(last);
          return c10::IValue(all);
        },
        c10::ListType::ofTensors());
  }

 private:
  std::vector<WorkPtr> parts_;
  bool waited_ = false;
};

}  // namespace

WorkPtr join_works(std::vector<WorkPtr> works) {
  std::erase_if(works, [](const WorkPtr& work) { return !work; });
  if (works.empty()) return nullptr;
  if (works.size() == 1) return works.front();
  return c10::make_intrusive<JointWork>(std::move(works));
}

}  // namespace fp8comm::plugin
