# Sets MPI_CXX_FOUND, and with it the target MPI::MPI_CXX.

# Debian's openmpi-bin brings mpicxx without the headers. FindMPI would end the whole run over the
# folder that such a wrapper names.
function(_fp8comm_mpi_lacks_headers result)
  find_program(
    _fp8comm_wrapper NAMES ${MPI_CXX_COMPILER} mpicxx NO_CACHE PATH_SUFFIXES bin
    HINTS ${MPI_ROOT} ENV MPI_ROOT ${MPI_HOME} ENV MPI_HOME ENV I_MPI_ROOT)
  set(${result} OFF PARENT_SCOPE)
  if(NOT _fp8comm_wrapper)
    return()
  endif()
  execute_process(COMMAND ${_fp8comm_wrapper} --showme:incdirs OUTPUT_VARIABLE folders
                  RESULT_VARIABLE is_another_mpi ERROR_QUIET)
  string(REGEX MATCH "^[^ \n]+" first "${folders}")
  if(NOT is_another_mpi AND first AND NOT EXISTS "${first}")
    set(${result} ON PARENT_SCOPE)
  endif()
endfunction()

_fp8comm_mpi_lacks_headers(_fp8comm_no_mpi_headers)
if(NOT _fp8comm_no_mpi_headers)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
