#include <fmt/core.h>
#include <mpi.h>

#include <array>
#include <limits>

#include "fp8comm/error.hpp"
#include "fp8comm/mpi.hpp"
#include "perf/sweep/fabric.hpp"

namespace fp8comm::perf {
namespace {

class MpiFabric final : public Fabric {
 public:
  MpiFabric(const Job& job, const Memory& memory, const Options& options)
      : job_(job),
        memory_(memory),
        communicator_(borrow_mpi_communicator(MPI_COMM_WORLD, options)) {}

  Communicator& communicator() override { return communicator_; }

  void bare_all_gather(const std::byte* send, std::byte* receive, std::int64_t count,
                       DType dtype) override {
    if (!memory_.stream().is_cuda()) {
      gather_on_host(send, receive, count, dtype);
      return;
    }
    const std::size_t part = count * size_of(dtype);
    const std::size_t whole = part * job_.size();
    if (staging_.size() < whole) {
      memory_.synchronize();
      staging_ = {};
      staging_ = memory_.allocate_staging(whole);
    }
    std::byte* own = staging_.data() + part * job_.rank();
    memory_.copy(own, {send, part});
    memory_.synchronize();
    gather_on_host(own, staging_.data(), count, dtype);
    memory_.copy(receive, staging_.span().first(whole));
  }

 private:
  void gather_on_host(const std::byte* send, std::byte* receive, std::int64_t count,
                      DType dtype) const {
    if (count > std::numeric_limits<int>::max()) {
      throw Unsupported(
          fmt::format("MPI_Allgather takes at most {} elements a rank, not {}; lower -e",
                      std::numeric_limits<int>::max(), count));
    }
    MPI_Datatype type = size_of(dtype) == 2 ? MPI_UINT16_T : MPI_UINT32_T;
    const bool in_place = send == receive + count * size_of(dtype) * job_.rank();
    MPI_Allgather(in_place ? MPI_IN_PLACE : send, static_cast<int>(count), type, receive,
                  static_cast<int>(count), type, MPI_COMM_WORLD);
  }

  const Job& job_;
  const Memory& memory_;
  Communicator communicator_;
  Buffer staging_;
};

}  // namespace

std::unique_ptr<Fabric> make_mpi_fabric(const Job& job, const Memory& memory,
                                        const Options& options) {
  return std::make_unique<MpiFabric>(job, memory, options);
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace fp8comm::perf
