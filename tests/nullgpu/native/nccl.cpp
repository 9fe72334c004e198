// NCCL. A collective checks that its buffers are on the device and returns; it does not meet the other ranks.
#include "no_half_types.h"

#include <nccl.h>

#include "nullgpu.h"

using namespace nullgpu;

struct ncclComm {
  int size, rank;
};

namespace {

ncclResult_t create(ncclComm_t* communicator, int size, int rank) {
  use_device();
  *communicator = new ncclComm{size, rank};
  count("communicators");
  return ncclSuccess;
}

ncclResult_t collective(const char* name, const void* from, const void* to, size_t elements) {
  count_collective(name);
  return !elements || (on_device(from) && on_device(to)) ? ncclSuccess : ncclInvalidArgument;
}

using Type = ncclDataType_t;
using Stream = cudaStream_t;

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t) { return "nullgpu: a buffer is not in device memory"; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId, int rank, ncclConfig_t*) {
  return create(made, size, rank);
}

// The ranks do not meet, so a split is taken to keep all of them.
ncclResult_t ncclCommSplit(ncclComm_t parent, int, int key, ncclComm_t* made, ncclConfig_t*) {
  return made ? create(made, parent->size, key) : ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* size) {
  *size = communicator->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t n, Type, ncclRedOp_t, ncclComm_t, Stream) {
  return collective(__func__, from, to, n);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t n, Type, ncclRedOp_t, ncclComm_t, Stream) {
  return collective(__func__, from, to, n);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t n, Type, ncclComm_t, Stream) {
  return collective(__func__, from, to, n);
}

ncclResult_t ncclAlltoAll(const void* from, void* to, size_t n, Type, ncclComm_t, Stream) {
  return collective(__func__, from, to, n);
}

ncclResult_t ncclReduce(const void* from, void*, size_t n, Type, ncclRedOp_t, int, ncclComm_t, Stream) {
  return collective(__func__, from, from, n);  // only the root has an output
}

ncclResult_t ncclBroadcast(const void*, void* to, size_t n, Type, int, ncclComm_t, Stream) {
  return collective(__func__, to, to, n);  // only the root has an input
}

ncclResult_t ncclBcast(void* buffer, size_t n, Type, int, ncclComm_t, Stream) {
  return collective(__func__, buffer, buffer, n);
}

ncclResult_t ncclSend(const void* from, size_t n, Type, int, ncclComm_t, Stream) {
  return collective(__func__, from, from, n);
}

ncclResult_t ncclRecv(void* to, size_t n, Type, int, ncclComm_t, Stream) { return collective(__func__, to, to, n); }

}  // extern "C"
