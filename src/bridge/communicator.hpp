#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "fp8comm/communicator.hpp"
#include "src/collectives/fallback.hpp"
#include "src/collectives/reduce_ops.hpp"
#include "src/communicator/make_communicator.hpp"
#include "src/transport/nccl_subgroups.hpp"
#include "src/transport/transport.hpp"

// The part of the bridge (see runtime.hpp) that makes a communicator on a framework's own
// transport, and adds to its public calls.

namespace fp8comm::bridge {

// A framework implements Transport, and gives one to make_communicator().
using detail::AbortFlag;
using detail::Call;
using detail::greet;
using detail::Join;
using detail::kLevels;
using detail::kMostSubgroups;
using detail::Level;
using detail::LinkRanks;
using detail::make_communicator;
using detail::nccl_subgroups;
using detail::NcclSubgroup;
using detail::node_id;
using detail::PeerBuffer;
using detail::resolve;
using detail::share;
using detail::transfer_by_subgroups;
using detail::Transport;

// Whether a tensor travels quantized, and whether it can be reduced as it is.
using detail::fallback_reason;
using detail::Payload;
using detail::require_reducible;

/// The communicator's options, with none left unset.
const Options& options_of(const Communicator& communicator);

/// Collective, and blocks. Makes the links that reductions on the device of `stream` will use,
/// which the first of them would otherwise do in mid-step.
void connect_links(Communicator& communicator, Stream stream);

/// Counts a collective that the framework made itself, unquantized, so that the totals still tell
/// what was saved. It has `bytes` for each other rank: the same ones, unless it `scatters`.
void count_unquantized(Communicator& communicator, std::size_t bytes, bool scatters);

/// Counts tensors that the framework left unquantized although they were asked for in FP8.
void count_fallbacks(Communicator& communicator, std::string_view reason, std::size_t tensors);

/// Collective. An all-reduce with MAX, in place, that is always one operation of the transport.
void all_reduce_max(Communicator& communicator, std::span<std::int32_t> values, Stream stream);

/// Collective. An all_gather() that quantizes a tensor with elements by `tensor` scaling, and also
/// writes the whole tensor's largest magnitude to `amax`, which is on the stream's device.
Work all_gather_with_amax(Communicator& communicator, const GatherItem& item, float* amax,
                          Stream stream);

/// The bytes that all ranks together send in one all_reduce() of `tensors`, of which those without
/// a fallback_reason() take `recipe`. It follows the call's own plan, and sends nothing. A byte
/// counts once for each rank that receives it.
std::size_t all_reduce_bytes(std::span<const Payload> tensors, int ranks, const Recipe& recipe);

}  // namespace fp8comm::bridge
