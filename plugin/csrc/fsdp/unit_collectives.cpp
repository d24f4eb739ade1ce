#include "plugin/csrc/fsdp/unit_collectives.hpp"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/WrapDimMinimal.h>

#include <utility>

#include "plugin/csrc/ops/encoding_scales.hpp"
#include "plugin/csrc/ops/streams.hpp"
#include "src/bridge/runtime.hpp"

namespace fp8comm::plugin {
namespace {

bool is_wide(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf;
}

/// As resize_() on its storage does, which Python would take several times as long to call.
void restore_storage(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const std::size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.element_size();
  if (storage.nbytes() > 0 || bytes == 0 || !storage.resizable()) return;
  storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
  storage.set_nbytes(bytes);
}

}  // namespace

std::vector<fsdp::Parameter> cores_of(const std::vector<FsdpParameter>& parameters) {
  std::vector<fsdp::Parameter> cores;
  cores.reserve(parameters.size());
  for (const FsdpParameter& parameter : parameters) cores.push_back(parameter.core);
  return cores;
}

DType wire_dtype_of(at::ScalarType dtype) {
  if (is_wide(dtype)) return dtype_of(dtype);
  const std::size_t width = c10::elementSize(dtype);
  return width == 8 ? DType::i64 : width == 4 ? DType::i32 : DType::u8;
}

FsdpParameter::FsdpParameter(std::string name, Shape shape, int dim, at::ScalarType shard_type,
                             at::ScalarType whole_type, const std::string& exemption, bool keep_fp8,
                             std::vector<SharedCommunicator> amax_peers)
    : core{.name = std::move(name),
           .shape = std::move(shape),
           .dim = dim,
           .shard_dtype = wire_dtype_of(shard_type),
           .dtype = wire_dtype_of(whole_type),
           .exempt = !exemption.empty(),
           .keep_fp8 = keep_fp8,
           .exempt_reason = exemption},
      shard_dtype(shard_type),
      dtype(whole_type),
      peers(std::move(amax_peers)) {
  if (const std::size_t width = c10::elementSize(dtype); width != size_of(core.dtype)) {
    core.dim = static_cast<int>(c10::maybe_wrap_dim(dim, std::ssize(core.shape)));
    core.shape.push_back(static_cast<std::int64_t>(width));
  }
}

UnitCollective::UnitCollective(SharedCommunicator communicator, at::Device device, std::string unit,
                               std::vector<FsdpParameter> parameters)
    : owner_(std::move(communicator)),
      communicator_(owner_->core(device)),
      unit_(std::move(unit)),
      parameters_(std::move(parameters)) {
  for (FsdpParameter& parameter : parameters_) {
    for (const SharedCommunicator& peer : parameter.peers)
      parameter.core.amax_peers.push_back(&peer->core(device));
  }
}

void* UnitCollective::address(const at::Tensor& tensor, std::size_t bytes, at::Device device,
                              std::string_view what) const {
  if (bytes == 0) return nullptr;
  TORCH_CHECK_VALUE(tensor.device() == device && tensor.is_contiguous() && tensor.nbytes() >= bytes,
                    "unit '", unit_, "': ", what, " has ", tensor.nbytes(), " bytes on ",
                    tensor.device(), "; it takes ", bytes, " contiguous bytes on ", device);
  return address_of(tensor);
}

WeightGather::WeightGather(SharedCommunicator communicator, at::Device device, std::string unit,
                           std::vector<FsdpParameter> parameters, const Recipe& recipe,
                           const std::optional<Recipe>& kept)
    : UnitCollective(std::move(communicator), device, std::move(unit), std::move(parameters)),
      kept_(kept.value_or(recipe)),
      gather_(communicator_, unit_, cores_of(parameters_), {recipe, kept_}) {
  for (const FsdpParameter& parameter : parameters_) {
    // The core cannot check this, since one integer may stand in for both types.
    TORCH_CHECK_VALUE(parameter.shard_dtype == parameter.dtype || is_wide(parameter.dtype),
                      "unit '", unit_, "': ", parameter.core.name, " cannot be cast from ",
                      parameter.shard_dtype, " to ", parameter.dtype);
    shard_bytes_.push_back(numel(fsdp::shard_shape(parameter.core, communicator_)) *
                           size_of(parameter.core.shard_dtype));
  }
}

void WeightGather::require_one_each(const std::vector<at::Tensor>& tensors,
                                    std::string_view what) const {
  TORCH_CHECK_VALUE(!tensors.empty() && tensors.size() == parameters_.size(), "unit '", unit_,
                    "' has ", parameters_.size(), " parameters, but is given ", tensors.size(), " ",
                    what);
}

bridge::PendingWeights WeightGather::start(const std::vector<at::Tensor>& shards,
                                           std::optional<c10::Stream> stream,
                                           const std::vector<at::Tensor>& outputs,
                                           const Scales& scales) const {
  require_one_each(shards, "shards");
  const at::Device device = shards.front().device();
  TORCH_CHECK_VALUE(device.is_cpu() || device.is_cuda(), "unit '", unit_, "' is on ", device,
                    "; fp8comm takes cpu and cuda");
  std::vector<void*> addresses;
  addresses.reserve(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const FsdpParameter& parameter = parameters_[i];
    TORCH_CHECK_VALUE(shards[i].scalar_type() == parameter.shard_dtype, "unit '", unit_,
                      "': ", parameter.core.name, " has dtype ", shards[i].scalar_type(), ", not ",
                      parameter.shard_dtype);
    addresses.push_back(address(shards[i], shard_bytes_[i], device, parameter.core.name));
  }
  const c10::DeviceGuard device_guard(device);
  const c10::OptionalStreamGuard stream_guard(device.is_cuda() ? stream : std::nullopt);
  return gather_.start(
      addresses, current_stream(device),
      outputs.empty() ? std::vector<bridge::Whole>() : wholes_in(outputs, scales, device));
}

void WeightGather::finish(const bridge::PendingWeights& pending,
                          const std::vector<at::Tensor>& outputs, const Scales& scales) const {
  const at::Device device = device_of(pending.stream);
  const c10::DeviceGuard guard(device);
  gather_.finish(pending, wholes_in(outputs, scales, device), current_stream(device));
}

std::vector<bridge::Whole> WeightGather::wholes_in(const std::vector<at::Tensor>& outputs,
                                                   const Scales& scales, at::Device device) const {
  require_one_each(outputs, "outputs");
  std::vector<bridge::Whole> wholes;
  wholes.reserve(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const fsdp::Parameter& core = parameters_[i].core;
    TORCH_CHECK_VALUE(core.keep_fp8 || outputs[i].scalar_type() == parameters_[i].dtype, "unit '",
                      unit_, "': unsharded, ", core.name, " has dtype ", outputs[i].scalar_type(),
                      ", not ", parameters_[i].dtype);
    restore_storage(outputs[i]);
    const std::size_t bytes =
        bridge::storage_bytes(core.keep_fp8 ? kept_.dtype : core.dtype, core.shape);
    wholes.push_back({address(outputs[i], bytes, device, core.name)});
  }
  for (const auto& [i, scale] : scales) {
    const fsdp::Parameter& core = parameters_.at(i).core;
    TORCH_CHECK_VALUE(core.keep_fp8 && scale_fits(scale, core.shape, kept_), "unit '", unit_,
                      "': ", core.name, " has no scales of ", scale.toString(), scale.sizes());
    restore_storage(scale);
    wholes[i].scale = address(scale, scale.nbytes(), device, core.name);
  }
  return wholes;
}

void WeightGather::write_scales(const bridge::PendingWeights& pending,
                                const at::Tensor& scales) const {
  const Stream stream = current_stream(device_of(pending.stream));
  gather_.read_amaxes(pending, stream, [&](std::span<const float> amaxes) {
    TORCH_CHECK_VALUE(scales.numel() <= std::ssize(amaxes), "unit '", unit_, "' has ",
                      amaxes.size(), " scales, not ", scales.numel());
    write_encoding_scales(scales, borrow(amaxes.data(), scales.numel(), at::kFloat, stream), kept_);
  });
}

void GradientScatter::run(const at::Tensor& output, const at::Tensor& x,
                          const std::vector<std::size_t>& present, float divisor) const {
  TORCH_CHECK_VALUE(is_wide(x.scalar_type()) && output.scalar_type() == x.scalar_type(), "unit '",
                    unit_, "': gradients of ", x.scalar_type(), " cannot be reduced into ",
                    output.scalar_type());
  const auto flat = [&](const at::Tensor& tensor, std::string_view what) -> Tensor {
    return {address(tensor, tensor.nbytes(), x.device(), what),
            dtype_of(x.scalar_type()),
            {tensor.numel()}};
  };
  const c10::DeviceGuard guard(x.device());
  scatter_.run(present, flat(x, "the gradients"), flat(output, "their output"), divisor,
               current_stream(x.device()));
}

}  // namespace fp8comm::plugin
