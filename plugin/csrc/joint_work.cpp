#include "plugin/csrc/joint_work.hpp"

#include <algorithm>
#include <exception>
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
    for (const WorkPtr& part : std::exchange(parts_, {})) {
      try {
        part->wait(timeout);
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    }
    finishAndThrow(failure);
    return true;
  }

 private:
  std::vector<WorkPtr> parts_;
};

}  // namespace

WorkPtr join_works(std::vector<WorkPtr> works) {
  std::erase_if(works, [](const WorkPtr& work) { return !work; });
  if (works.empty()) return nullptr;
  if (works.size() == 1) return works.front();
  return c10::make_intrusive<JointWork>(std::move(works));
}

}  // namespace fp8comm::plugin
