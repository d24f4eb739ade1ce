// Preloaded into fp8comm-perf, this spoils the library's transfers or the baseline's as FAULT says,
// on the ranks that FAULTY_RANKS lists. MPI's profiling interface gives it the real calls.

#include <mpi.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <list>
#include <sstream>
#include <string_view>
#include <vector>

namespace {

/// Far beyond a scheduler's noise, so that it decides which side is the faster.
constexpr useconds_t kDelayMicroseconds = 20'000;

bool is_listed(std::size_t number, const char* variable) {
  const char* text = std::getenv(variable);
  std::istringstream list(text == nullptr ? "" : text);
  for (std::size_t entry = 0; list >> entry;) {
    if (entry == number) return true;
  }
  return false;
}

bool has_fault(std::string_view fault) {
  int rank = 0;
  PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const char* chosen = std::getenv("FAULT");
  return chosen != nullptr && fault == chosen && is_listed(rank, "FAULTY_RANKS");
}

/// The sweep's own small exchanges are left alone.
constexpr std::size_t kLeastBytes = 1024;

std::size_t bytes_of(int count, MPI_Datatype type) {
  int width = 0;
  PMPI_Type_size(type, &width);
  return static_cast<std::size_t>(count) * width;
}

bool spoils_messages(std::size_t bytes) {
  return bytes >= kLeastBytes && (has_fault("flip-sent") || has_fault("negate-sent"));
}

void spoil(std::byte* message, std::size_t bytes) {
  if (has_fault("flip-sent")) {
    message[bytes / 2] ^= std::byte{1};
  } else {
    for (std::size_t i = 0; i < 16; ++i) message[bytes / 2 + i] ^= std::byte{0x80};
  }
}

}  // namespace

extern "C" int MPI_Iallgatherv(const void* sendbuf, int sendcount, MPI_Datatype sendtype,
                               void* recvbuf, const int recvcounts[], const int displs[],
                               MPI_Datatype recvtype, MPI_Comm comm, MPI_Request* request) {
  if (has_fault("error")) return MPI_ERR_OTHER;
  if (has_fault("stall")) sleep(60);
  if (has_fault("slow")) usleep(kDelayMicroseconds);
  const int status = PMPI_Iallgatherv(sendbuf, sendcount, sendtype, recvbuf, recvcounts, displs,
                                      recvtype, comm, request);
  if (has_fault("flip")) {
    PMPI_Wait(request, MPI_STATUS_IGNORE);
    // The middle of rank 0's part is a code, whatever header and scales lie around it.
    static_cast<std::byte*>(recvbuf)[bytes_of(recvcounts[0], recvtype) / 2] ^= std::byte{1};
  }
  // Two ranks swap the slices of a reduction by a gather.
  if (const std::size_t bytes = bytes_of(recvcounts[0], recvtype); spoils_messages(bytes)) {
    PMPI_Wait(request, MPI_STATUS_IGNORE);
    spoil(static_cast<std::byte*>(recvbuf), bytes);
  }
  return status;
}

extern "C" int MPI_Isend(const void* buf, int count, MPI_Datatype datatype, int dest, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  const std::size_t bytes = bytes_of(count, datatype);
  if (spoils_messages(bytes)) {
    // The buffer may be the caller's input, and a copy must outlive the send.
    static std::list<std::vector<std::byte>> copies;
    const auto* first = static_cast<const std::byte*>(buf);
    auto& copy = copies.emplace_back(first, first + bytes);
    spoil(copy.data(), bytes);
    buf = copy.data();
  }
  return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

extern "C" int MPI_Alltoall(const void* sendbuf, int sendcount, MPI_Datatype sendtype,
                            void* recvbuf, int recvcount, MPI_Datatype recvtype, MPI_Comm comm) {
  if (has_fault("skip-all-to-all")) return MPI_SUCCESS;
  return PMPI_Alltoall(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
}

extern "C" int MPI_Reduce(const void* sendbuf, void* recvbuf, int count, MPI_Datatype datatype,
                          MPI_Op op, int root, MPI_Comm comm) {
  return PMPI_Reduce(sendbuf, recvbuf, count, datatype, has_fault("wrong-op") ? MPI_MAX : op, root,
                     comm);
}

extern "C" int MPI_Allgather(const void* sendbuf, int sendcount, MPI_Datatype sendtype,
                             void* recvbuf, int recvcount, MPI_Datatype recvtype, MPI_Comm comm) {
  const std::size_t part = bytes_of(recvcount, recvtype);
  if (part >= kLeastBytes && has_fault("stall-baseline")) sleep(60);
  if (has_fault("slow") && is_listed(part, "SLOWER_BASELINE_PARTS")) usleep(3 * kDelayMicroseconds);
  if (part >= kLeastBytes && has_fault("skip-baseline")) return MPI_SUCCESS;
  return PMPI_Allgather(sendbuf, sendcount, sendtype, recvbuf, recvcount, recvtype, comm);
}
