# For setup.sh: writes to missing.txt the Debian packages of those LIBRARIES that CMake cannot find.
# Asking dpkg instead would miss what was installed by other means.
cmake_minimum_required(VERSION 3.22)
project(probe LANGUAGES CXX)

set(fmt_packages libfmt-dev)
set(MPI_packages libopenmpi-dev)
set(GTest_packages libgtest-dev libgmock-dev)
set(CLI11_packages libcli11-dev)
set(nlohmann_json_packages nlohmann-json3-dev)

set(missing "")
foreach(library IN LISTS LIBRARIES)
  if(library STREQUAL "MPI")
    include(../../cmake/Mpi.cmake)
  else()
    find_package(${library} QUIET)
  endif()
  if(NOT ${library}_FOUND)
    list(APPEND missing ${${library}_packages})
  endif()
endforeach()
list(JOIN missing " " missing)
file(WRITE ${PROJECT_BINARY_DIR}/missing.txt "${missing}")
