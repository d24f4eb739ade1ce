#pragma once

#include <stdexcept>

namespace fp8comm {

/// Base of all that the library throws. Messages name the operation and the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Refused before anything was written or sent. A communicator stays usable.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// Well formed, but beyond this build or transport. A communicator stays usable.
class Unsupported : public Error {
 public:
  using Error::Error;
};

/// The library could not allocate workspace, or other memory of its own.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A call to CUDA failed. Once a collective is under way, that is a CommunicationError instead.
class CudaError : public Error {
 public:
  using Error::Error;
};

/// The communicator has failed for good: every later call throws the same error.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

/// A collective outlasted Options::timeout.
class Timeout : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

/// A rank sent another recipe, shape or call than this one expected. Its part of the output is NaN.
class Mismatch : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

}  // namespace fp8comm
