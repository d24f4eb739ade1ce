// Trains a small network on the host with fsdp::Unit: once unquantized, and once in FP8.
//
//   mpirun -np 4 build/cpp/bin/fp8comm-example-fsdp

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "fp8comm/fsdp.hpp"
#include "fp8comm/mpi.hpp"

namespace {

using namespace fp8comm;
using Floats = std::vector<float>;

constexpr int kLayers = 3;
constexpr std::int64_t kWidth = 128;
constexpr std::int64_t kBatch = 16;  // Of each rank.
constexpr int kSteps = 300;
constexpr float kRate = 0.1F;
const Stream kHost = Stream::host();

Floats noise(std::mt19937& engine, std::int64_t count, float deviation) {
  std::normal_distribution<float> normal(0, deviation);
  Floats values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

const float* floats_of(fsdp::Unit& layer, const char* name) {
  return static_cast<const float*>(layer.weight(name, kHost).data);
}

/// x + tanh(x) W + b
Floats forward(fsdp::Unit& layer, const Floats& x) {
  const float* weight = floats_of(layer, "weight");
  const float* bias = floats_of(layer, "bias");
  Floats y = x;
  for (std::int64_t at = 0; at < kBatch * kWidth; ++at) {
    const float activation = std::tanh(x[at]);
    const std::int64_t in = at % kWidth;
    y[at] += bias[in];
    for (std::int64_t out = 0; out < kWidth; ++out)
      y[at - in + out] += activation * weight[in * kWidth + out];
  }
  return y;
}

/// Reduces the layer's gradients, and returns that of its input.
Floats backward(fsdp::Unit& layer, const Floats& x, const Floats& dy) {
  const float* weight = floats_of(layer, "weight");
  Floats dx = dy;
  Floats dweight(kWidth * kWidth);
  Floats dbias(kWidth);
  for (std::int64_t at = 0; at < kBatch * kWidth; ++at) {
    const float activation = std::tanh(x[at]);
    const std::int64_t in = at % kWidth;
    float through = 0;
    for (std::int64_t out = 0; out < kWidth; ++out) {
      dweight[in * kWidth + out] += activation * dy[at - in + out];
      through += weight[in * kWidth + out] * dy[at - in + out];
    }
    dbias[in] += dy[at];
    dx[at] += through * (1 - activation * activation);
  }
  const std::array<std::optional<ConstTensor>, 2> gradients = {
      ConstTensor{dweight.data(), DType::f32, {kWidth, kWidth}},
      ConstTensor{dbias.data(), DType::f32, {kWidth}}};
  layer.reduce_gradients(gradients, {}, kHost);
  return dx;
}

void descend(const fsdp::Unit& layer, const char* name) {
  const Tensor shard = layer.shard(name);
  const auto* gradient = static_cast<const float*>(layer.gradient(name).data);
  for (std::int64_t i = 0; i < numel(shard.shape); ++i)
    static_cast<float*>(shard.data)[i] -= kRate * gradient[i];
}

/// Learns to rotate a noisy vector by one place. Returns the mean squared error.
float step(std::vector<fsdp::Unit>& layers, std::mt19937& data) {
  std::vector<Floats> activations = {noise(data, kBatch * kWidth, 0.5F)};
  std::vector<fsdp::Scales> scales;
  for (int i = 0; i < kLayers; ++i) {
    scales.push_back(layers[i].unshard(kHost));
    if (i + 1 < kLayers) layers[i + 1].prefetch(kHost);
    activations.push_back(forward(layers[i], activations.back()));
    layers[i].reshard();
  }

  float loss = 0;
  Floats gradient = noise(data, kBatch * kWidth, 0.1F);
  for (std::int64_t at = 0; at < kBatch * kWidth; ++at) {
    const float target = activations[0][at - at % kWidth + (at + 1) % kWidth] + gradient[at];
    const float error = activations.back()[at] - target;
    loss += error * error / (kBatch * kWidth);
    gradient[at] = error / kBatch;
  }

  for (int i = kLayers - 1; i >= 0; --i) {
    layers[i].unshard(scales[i], kHost);
    if (i > 0) layers[i - 1].prefetch(scales[i - 1], kHost);
    gradient = backward(layers[i], activations[i], gradient);
    layers[i].reshard();
    descend(layers[i], "weight");
    descend(layers[i], "bias");
  }
  return loss;
}

void train(Communicator& communicator, const char* label, const fsdp::Recipes& recipes) {
  std::mt19937 initial(0);  // All ranks draw alike.
  std::vector<fsdp::Unit> layers;
  for (int i = 0; i < kLayers; ++i) {
    const std::vector<fsdp::Parameter> parameters = {
        {.name = "weight", .shape = {kWidth, kWidth}, .dtype = DType::f32},
        {.name = "bias", .shape = {kWidth}, .dtype = DType::f32}};
    layers.emplace_back(communicator, "layer " + std::to_string(i), parameters, recipes, kHost);
    const Floats weight = noise(initial, kWidth * kWidth, 0.02F);
    layers.back().load("weight", {weight.data(), DType::f32, {kWidth, kWidth}}, kHost);
  }

  const std::uint64_t before = communicator.stats().wire_bytes;
  std::mt19937 data(1 + communicator.rank());
  Floats losses(kSteps);
  std::ranges::generate(losses, [&] { return step(layers, data); });
  if (communicator.rank() != 0) return;
  std::printf("%-9s loss %.4f -> %.4f, %.1f MB sent\n", label, losses.front(), losses.back(),
              static_cast<double>(communicator.stats().wire_bytes - before) / 1e6);
}

}  // namespace

int main() try {
  Communicator communicator = make_mpi_communicator();
  train(communicator, "f32", {std::nullopt, std::nullopt});
  train(communicator, "fp8 block", {});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
