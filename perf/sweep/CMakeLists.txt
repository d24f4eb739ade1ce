find_package(CLI11 2 QUIET)
find_package(nlohmann_json 3 QUIET)
if(NOT CLI11_FOUND OR NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "fp8comm-perf needs CLI11 and nlohmann-json (Debian and Ubuntu: libcli11-dev "
                      "and nlohmann-json3-dev), or configure with -DFP8COMM_PERF=OFF")
endif()

add_executable(
  fp8comm-perf
  all_gather.cpp
  check.cpp
  collective.cpp
  data.cpp
  fabric_mpi.cpp
  flags.cpp
  job.cpp
  json.cpp
  main.cpp
  measure.cpp
  memory.cpp
  memory_host.cpp
  move.cpp
  reduction.cpp
  results.cpp
  site.cpp
  table.cpp)
target_link_libraries(fp8comm-perf PRIVATE fp8comm_internal fp8comm::mpi CLI11::CLI11 fmt::fmt
                                           nlohmann_json::nlohmann_json)
# Nothing in these is timed, and optimizing their templates harder doubles the time to build them.
set_source_files_properties(flags.cpp json.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
if(FP8COMM_HAS_CUDA)
  target_sources(fp8comm-perf PRIVATE memory_cuda.cpp)
  target_link_libraries(fp8comm-perf PRIVATE CUDA::cudart_static)
endif()
if(FP8COMM_HAS_NCCL)
  target_sources(fp8comm-perf PRIVATE fabric_nccl.cpp)
  target_link_libraries(fp8comm-perf PRIVATE fp8comm::nccl)
endif()

if(FP8COMM_TESTS)
  add_library(fp8comm_faulty_mpi MODULE ${PROJECT_SOURCE_DIR}/tests/perf/faulty_mpi.cpp)
  target_link_libraries(fp8comm_faulty_mpi PRIVATE fp8comm_internal MPI::MPI_CXX)
  set_target_properties(fp8comm_faulty_mpi PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                                      ${PROJECT_BINARY_DIR}/lib)
endif()
