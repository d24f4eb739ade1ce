#pragma once

#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <deque>

#include "src/runtime/workspace.hpp"
#include "src/transport/transport.hpp"

namespace fp8comm::detail {

inline void check_mpi(int status, const Call& call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw CommunicationError(fmt::format("{}: MPI reports: {}", describe(call), text.data()));
}

/// The buffers to send to one peer, or to receive from one. They go in slices, so that staging is
/// bounded. Each queue keeps its own pace, since the peers may have grouped their transfers
/// differently.
class PeerQueue {
 public:
  static constexpr std::size_t kSliceBytes = std::size_t{2} << 20;

  void add(const PeerBuffer& buffer) { buffers_.push_back(buffer); }

  /// Makes what progress it can without blocking, and returns whether all is done. `staging` is
  /// null for host memory.
  bool advance(const Call& call, MPI_Comm comm, int rank, bool sends, std::byte* staging) {
    while (!buffers_.empty()) {
      auto& [data, left, peer] = buffers_.front();
      const std::size_t bytes = std::min(left, kSliceBytes);
      std::byte* host = staging != nullptr ? staging : data;
      if (request_ == MPI_REQUEST_NULL) {
        if (sends) copy(host, data, bytes, call.stream);
        const auto count = static_cast<int>(bytes);
        check_mpi(sends ? MPI_Isend(host, count, MPI_BYTE, peer, channel_of(call), comm, &request_)
                        : MPI_Irecv(host, count, MPI_BYTE, peer, channel_of(call), comm, &request_),
                  call);
      }
      int done = 0;
      MPI_Status status;
      const int result = MPI_Test(&request_, &done, &status);
      if (result == MPI_ERR_TRUNCATE) {
        throw Mismatch(fmt::format("{}: rank {} sends more bytes than rank {} expects",
                                   describe(call), peer, rank));
      }
      check_mpi(result, call);
      if (done == 0) return false;
      if (!sends) {
        int count = 0;
        MPI_Get_count(&status, MPI_BYTE, &count);
        if (static_cast<std::size_t>(count) != bytes)
          throw wrong_size(call, peer, done_ + count, rank, done_ + left);
        copy(data, host, bytes, call.stream);
      }
      data += bytes;
      left -= bytes;
      done_ = bytes < kSliceBytes ? 0 : done_ + bytes;
      // A buffer always ends with a short slice, if need be an empty one, so that the receiver
      // notices any difference in size.
      if (bytes < kSliceBytes) buffers_.pop_front();
    }
    return true;
  }

 private:
  static void copy(std::byte* to, const std::byte* from, std::size_t bytes, Stream stream) {
    copy_bytes(to, from, bytes, stream);
    synchronize(stream);
  }

  std::deque<PeerBuffer> buffers_;
  std::size_t done_ = 0;  ///< The bytes of the first buffer that have been moved.
  MPI_Request request_ = MPI_REQUEST_NULL;
};

}  // namespace fp8comm::detail
