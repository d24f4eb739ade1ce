#include "src/communicator/health.hpp"

#include <fmt/format.h>

#include <memory>

namespace fp8comm::detail {
namespace {

/// Never freed or reused: a kernel may still be queued when its communicator is gone.
HeaderFault* new_pinned_fault() {
  constexpr std::size_t kPageFaults = 512;
  static std::mutex mutex;
  static auto& pages = *new std::vector<std::shared_ptr<std::byte>>;
  static std::size_t used = kPageFaults;
  const std::scoped_lock lock(mutex);
  if (used == kPageFaults) {
    pages.push_back(gpu::make_pinned(kPageFaults * sizeof(HeaderFault)));
    used = 0;
  }
  return std::construct_at(reinterpret_cast<HeaderFault*>(pages.back().get()) + used++);
}

HeaderFault read(const HeaderFault* fault) { return {fault == nullptr ? 0 : fault->read()}; }

std::string_view topic_of(HeaderField field) {
  switch (field) {
    case HeaderField::sequence:
      return "the count of calls made";
    case HeaderField::scaling:
      return "the recipe's scaling";
    case HeaderField::dtype:
      return "the recipe's dtype";
    case HeaderField::pow2:
      return "the recipe's pow2";
    default:
      return "a shape, sizes, another argument or an option (FP8COMM_CHECK=1 says which), or in an "
             "FSDP unit's names, scales or divisor";
  }
}

std::exception_ptr as_communication_error(const std::string& prefix) {
  try {
    throw;
  } catch (const CommunicationError&) {
    return std::current_exception();
  } catch (const std::exception& error) {
    return std::make_exception_ptr(CommunicationError(prefix + error.what()));
  }
}

}  // namespace

void Health::check() {
  const std::scoped_lock lock(mutex_);
  poll();
  if (failure_) std::rethrow_exception(failure_);
}

void Health::fail(const Call& call) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) record(as_communication_error(describe(call) + ": "));
  std::rethrow_exception(failure_);
}

HeaderFault* Health::fault_for(const Call& call) {
  const std::scoped_lock lock(mutex_);
  operations_[call.sequence % operations_.size()] = call.operation;
  if (!call.stream.is_cuda()) return &host_fault_;
  if (device_fault_ == nullptr) device_fault_ = new_pinned_fault();
  return device_fault_;
}

void Health::detach() noexcept {
  const std::scoped_lock lock(mutex_);
  poll();
  hooks_.reset();
}

void Health::poll() {
  if (failure_) return;
  // Read first: an aborted transfer leaves foreign headers too, but by then the transport knows
  // why.
  const HeaderFault fault = read(&host_fault_).word != 0 ? read(&host_fault_) : read(device_fault_);
  try {
    if (hooks_) hooks_->probe();
  } catch (...) {
    return record(as_communication_error(""));
  }
  if (fault.word == 0) return;
  const Call call{operations_[fault.sequence() % operations_.size()], fault.sequence()};
  const std::size_t label = fault.sender();
  const int sender =
      label < relayed_.size() ? static_cast<int>(label) : relayed_.at(label - relayed_.size());
  record(std::make_exception_ptr(
      Mismatch(fmt::format("{}: rank {} and rank {} differ in {}", describe(call), rank_, sender,
                           topic_of(fault.field())))));
}

void Health::record(const std::exception_ptr& failure) {
  failure_ = failure;
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    if (dynamic_cast<const Mismatch*>(&error) == nullptr) may_have_lost_a_rank() = true;
    if (hooks_) hooks_->announce(error);
  }
}

}  // namespace fp8comm::detail
