#pragma once

// The whole API that needs no header of MPI, NCCL or CUDA. Namespace `detail` is not part of it.

#include "fp8comm/allocator.hpp"
#include "fp8comm/cast.hpp"
#include "fp8comm/communicator.hpp"
#include "fp8comm/concat.hpp"
#include "fp8comm/dtype.hpp"
#include "fp8comm/error.hpp"
#include "fp8comm/fill.hpp"
#include "fp8comm/float8.hpp"
#include "fp8comm/fsdp.hpp"
#include "fp8comm/items.hpp"
#include "fp8comm/optim.hpp"
#include "fp8comm/recipe.hpp"
#include "fp8comm/stream.hpp"
#include "fp8comm/tensor.hpp"
#include "fp8comm/threads.hpp"
#include "fp8comm/work.hpp"
