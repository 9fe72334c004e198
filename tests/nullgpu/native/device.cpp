// Devices, contexts and errors, in the runtime API (cuda...) and the driver API (cu...).
#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <utility>

#include "nullgpu.h"

namespace nullgpu {
namespace {

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<unsigned> with_context{0};

// The two APIs number their attributes alike.
int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card().shared_memory;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card().shared_memory + 1024;
    case cudaDevAttrMultiProcessorCount: return card().processors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card().threads_per_processor;
    case cudaDevAttrClockRate: return card().clock_khz;
    case cudaDevAttrMemoryClockRate: return card().memory_clock_khz;
    case cudaDevAttrGlobalMemoryBusWidth: return card().bus_bits;
    case cudaDevAttrL2CacheSize: return card().l2_cache;
    case cudaDevAttrComputeCapabilityMajor: return card().major;
    case cudaDevAttrComputeCapabilityMinor: return card().minor;
    default: return 0;
  }
}

}  // namespace

int current_device() { return current; }
unsigned contexts() { return with_context; }
cudaError_t fail(cudaError_t error) { return last_error = error; }

int use_device() {
  with_context |= 1u << current;
  return current;
}

void* new_handle() {
  static std::atomic<uintptr_t> next{1 << 20};
  return reinterpret_cast<void*>(next += 64);
}

}  // namespace nullgpu

using namespace nullgpu;

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInsufficientDriver: return "CUDA driver version is insufficient for CUDA runtime version";
    default: return "invalid argument";
  }
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = card().driver_cuda;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) {
  *version = card().driver_cuda;
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (card().driver_cuda / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
  *count = visible_devices();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

CUresult cuDeviceGetCount(int* count) {
  *count = visible_devices();
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_devices()) return fail(cudaErrorInvalidDevice);
  current = device;
  use_device();
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static void* only = new_handle();
  *context = static_cast<CUcontext>(only);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = contexts() >> device & 1;
  return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  auto& p = *properties = {};
  snprintf(p.name, sizeof p.name, "%s", card().name);
  p.pciBusID = p.uuid.bytes[15] = device + 1;
  p.totalGlobalMem = card().memory;
  p.unifiedAddressing = 1;
  p.major = attribute(cudaDevAttrComputeCapabilityMajor);
  p.minor = attribute(cudaDevAttrComputeCapabilityMinor);
  p.warpSize = attribute(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  for (int axis = 0; axis < 3; axis++) {
    p.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  p.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  p.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  p.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

// torch and CUTLASS reach the driver API through this, and do not link with it.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

}  // extern "C"
