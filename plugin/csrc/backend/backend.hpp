#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "plugin/csrc/backend/side_communicator.hpp"
#include "plugin/csrc/transport/coalescing.hpp"
#include "plugin/csrc/transport/joint_work.hpp"
#include "plugin/csrc/transport/nccl_links.hpp"

namespace fp8comm::plugin {

/// Backend "fp8". It wraps two of PyTorch's backends, here called its sides: Gloo for CPU tensors
/// and NCCL for CUDA tensors. One-byte floats are moved as bytes. Their reductions, and what
/// fp8comm.compress quantizes, go to the core. Every other call passes through to a side.
class Backend final : public c10d::Backend {
 public:
  using OptionsPtr = c10::intrusive_ptr<Options>;

  /// Who is in a group, and how long its calls may take.
  struct Members {
    int rank = 0;
    int size = 0;
    /// Empty where they are 0 to size - 1.
    std::vector<std::uint64_t> global_ranks;
    std::string name;
    std::chrono::milliseconds timeout{};
  };

  /// Python supplies them, because wheels lack the headers to build the sides' options.
  struct Makers {
    /// Collective, unless `pairwise`: then two ranks connect when they first talk.
    BackendPtr (*gloo)(const StorePtr&, const Members&, bool pairwise);
    /// One that is bound to no device, and connects at its first use.
    BackendPtr (*nccl)(const StorePtr&, const Members&, const OptionsPtr&);
  };

  /// Collective. `cuda` is null where there is no GPU or no NCCL. Only then does Gloo connect now.
  Backend(StorePtr store, const Members& members, Makers make, BackendPtr cuda);

  /// Null without NCCL.
  const BackendPtr& nccl();
  /// NCCL if there is one, or else Gloo.
  const BackendPtr& primary() { return cuda_ ? nccl() : cpu_; }
  const std::vector<std::uint64_t>& nodes() const { return nodes_; }
  AbortFlag abort_flag() const { return aborted_; }
  /// The communicator of the side that serves `device`. For the CPU, it may first connect Gloo.
  std::shared_ptr<SideCommunicator> communicator_of(at::Device device) {
    return communicator_of(side_for(device, Among::all_ranks), device.type());
  }
  /// The communicator of primary(). It connects nothing.
  std::shared_ptr<SideCommunicator> primary_communicator() {
    return communicator_of(primary(), cuda_ ? at::kCUDA : at::kCPU);
  }
  /// The counters of both sides.
  Stats stats() const;

  // The calls that move data, under their older names: newer PyTorch forwards to those.

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
#ifdef FP8COMM_C10D_HAS_gather_into_tensor
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) override;
#endif

  // The life of a group.

  const std::string getBackendName() const override { return "fp8"; }
  OptionsPtr getBackendOptions() override { return primary()->getBackendOptions(); }
  bool supportsSplitting() const override { return !splits_nccl() || cuda_->supportsSplitting(); }
  bool supportsCoalescing() const override { return cuda_ && cuda_->supportsCoalescing(); }
  BackendPtr split(const StorePtr& store, const std::vector<int>& ranks,
                   const OptionsPtr& options) override;
  BackendPtr merge(const StorePtr& store, const OptionsPtr& options, const int& rank,
                   const int& size) override;
  void eagerConnectSingleDevice(at::Device device) override;
  void setGroupUid(const std::string& name) override;
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override;
  std::uint64_t getSequenceNumberForGroup() override;
  void enableCollectivesTiming() override;
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override;
  void waitForPendingWorks() override { primary()->waitForPendingWorks(); }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;
  void release_resources() override;

  // NCCL's extras. Gloo answers that it lacks them.

  bool supportsTimeEstimation() const override { return cuda_ && cuda_->supportsTimeEstimation(); }
  std::shared_ptr<c10::Allocator> getMemAllocator() override {
    return primary()->getMemAllocator();
  }
  bool supportsTensorAlloc(c10::DeviceIndex device) override {
    return primary()->supportsTensorAlloc(device);
  }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return primary()->allocateTensor(size, options);
  }
#ifdef FP8COMM_C10D_HAS_isInitialized
  bool isInitialized() override { return !splits_nccl() || nccl()->isInitialized(); }
#endif
#ifdef FP8COMM_C10D_HAS_addEphemeralTimeout
  void addEphemeralTimeout(const std::chrono::milliseconds& timeout) override {
    primary()->addEphemeralTimeout(timeout);
    for (const BackendPtr& link : nccl_links_of(primary())) link->addEphemeralTimeout(timeout);
  }
#endif
#ifdef FP8COMM_C10D_HAS_collectivesTimingEnabled
  bool collectivesTimingEnabled() const override {
    return cpu_pairs_->collectivesTimingEnabled() && (!cuda_ || cuda_->collectivesTimingEnabled());
  }
#endif
#ifdef FP8COMM_C10D_HAS_startTimeEstimate
  void startTimeEstimate() override { primary()->startTimeEstimate(); }
  float endTimeEstimate() override { return primary()->endTimeEstimate(); }
#endif
#ifdef FP8COMM_C10D_HAS_suspend
  void suspend() override {
    primary()->suspend();
    for (const BackendPtr& link : nccl_links_of(primary())) link->suspend();
  }
  void resume() override {
    primary()->resume();
    for (const BackendPtr& link : nccl_links_of(primary())) link->resume();
  }
  std::unordered_map<std::string, std::uint64_t> getMemoryStats() override {
    return primary()->getMemoryStats();
  }
#endif
#ifdef FP8COMM_C10D_HAS_new_window
  bool supportsWindow() const override { return cuda_ && cuda_->supportsWindow(); }
  c10::intrusive_ptr<c10d::Window> new_window(const std::optional<at::Tensor>& tensor) override {
    return primary()->new_window(tensor);
  }
#endif
#ifdef FP8COMM_C10D_HAS_supportsAbortHooks
  bool supportsAbortHooks() const override { return cuda_ && cuda_->supportsAbortHooks(); }
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override {
    primary()->registerAbortHook(id, std::move(hook));
  }
  void unregisterAbortHook(int64_t id) override { primary()->unregisterAbortHook(id); }
#endif

 private:
  /// The sides that exist so far.
  std::vector<BackendPtr> sides() const;
  /// The sides, and the connections of SideCommunicator::max_among_ranks().
  std::vector<BackendPtr> connections() const;
  void describe_sides();
  std::optional<at::Device> bound_gpu() const;

  /// Whether a child's NCCL is split from this one. Otherwise the child makes its own, which
  /// connects at its first use.
  bool splits_nccl() const { return cuda_ && bound_gpu(); }
  Members members_as(std::string name);

  /// Collective the first time, which takes up to `timeout` if that is given.
  const BackendPtr& gloo(std::optional<std::chrono::milliseconds> timeout = {});
  const BackendPtr& nccl_on(at::Device device);

  enum class Among : std::uint8_t { all_ranks, two_ranks };
  const BackendPtr& side_for(at::Device device, Among among);
  std::shared_ptr<SideCommunicator> communicator_of(const BackendPtr& side, at::DeviceType device);
  SideCommunicator& communicator_for(const at::Tensor& tensor, Among among = Among::all_ranks) {
    return *communicator_of(side_for(tensor.device(), among), tensor.device().type());
  }

  /// Runs `call` on the side that serves the device of `tensor`.
  template <typename Call>
  WorkPtr pass(const at::Tensor& tensor, Call call, Among among = Among::all_ranks) {
    c10d::Backend& side = *side_for(tensor.device(), among);
    Coalescing* block = coalescing_of(*this);
    if (block == nullptr) return call(side);
    if (tensor.is_cpu()) return block->on_cpu.emplace_back(call(side));
    if (block->nccl == nullptr) {
      side.startCoalescing();
      block->nccl = &side;
    }
    return call(side);
  }

  /// Gives the request to the core if any of it needs that, and otherwise runs `exactly`.
  WorkPtr route(Request request, c10::function_ref<WorkPtr()> exactly);

  // `call` runs the operation on a side. `describe` and `sent` run only if FP8 is involved, so that
  // a call which passes through pays nothing for them.

  template <typename Call>
  WorkPtr reduce_by(const Tensors& inputs, c10::function_ref<Request()> describe, Call call);
  /// `own` are tensors that every rank gives. `call` has one-byte floats as bytes.
  template <typename Call>
  WorkPtr move_by(const Tensors& own, const Tensors& outputs,
                  c10::function_ref<std::vector<SentBytes>()> sent, Call call,
                  Among among = Among::all_ranks);
  template <typename Call>
  WorkPtr gather_by(const Tensors& inputs, const Tensors& outputs,
                    c10::function_ref<Request()> describe, Call call);
  template <typename Call>
  WorkPtr transfer_by(const Tensors& tensors, std::optional<int> destination, Call call);

  /// PyTorch 2.11 asks for a child once for each device type, and keeps only the first.
  template <typename Make>
  BackendPtr child_once(const StorePtr& store, Make make);

  StorePtr store_;
  std::vector<std::uint64_t> global_ranks_;
  Makers make_;
  BackendPtr cuda_;
  std::vector<std::uint64_t> nodes_;

  /// For collectives. Set once, before `has_cpu_` is.
  BackendPtr cpu_;
  std::atomic<bool> has_cpu_ = false;
  std::mutex connect_mutex_;
  std::exception_ptr connect_failure_;
  /// For sends and receives, which must not wait for the other ranks. Without NCCL it is `cpu_`.
  BackendPtr cpu_pairs_;

  std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>(false);

  std::once_flag described_;
  std::once_flag device_chosen_;
  /// PyTorch binds the group that it splits off to a device, but not that group's backend.
  std::optional<at::Device> parents_gpu_;

  std::map<std::vector<int>, int> splits_;
  StorePtr last_child_store_;
  c10::weak_intrusive_ptr<c10d::Backend> last_child_{BackendPtr()};

  /// By side, from their first use.
  std::map<const c10d::Backend*, std::shared_ptr<SideCommunicator>> communicators_;
  mutable std::mutex communicators_mutex_;
};

}  // namespace fp8comm::plugin
