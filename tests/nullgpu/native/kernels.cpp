// Kernel launches: checked against the card's limits, counted by name, and not run.
#include <cstring>
#include <unordered_map>

#include "nullgpu.h"

using namespace nullgpu;

namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> names;  // by the address of the kernel's host stub
};

struct Configuration {
  dim3 grid, block;
  size_t shared_memory;
  void* stream;
};

thread_local Configuration pushed;  // between the two halves of a <<<...>>> call

bool launch(const char* name, dim3 grid, dim3 block, size_t shared_memory) {
  use_device();
  count_launch(name);
  unsigned threads = block.x * block.y * block.z;
  bool valid = grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536 && threads && threads <= 1024 &&
               shared_memory <= size_t(card().shared_memory);
  if (!valid) {
    fprintf(stderr, "nullgpu: invalid launch of %s: grid (%u, %u, %u), %u threads, %zu bytes of shared memory\n", name,
            grid.x, grid.y, grid.z, threads, shared_memory);
  }
  return valid;
}

const char* name_of(const void* stub) {
  auto& registry = instance<Registry>();
  Lock lock(registry.mutex);
  auto entry = registry.names.find(stub);
  return entry == registry.names.end() ? "unregistered" : entry->second;
}

}  // namespace

extern "C" {

// Kernels that nvcc compiled into a library, such as torch's own. nvcc generates the calls to the __cuda functions.

void** __cudaRegisterFatBinary(void*) { return static_cast<void**>(new_handle()); }

void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, int, void*, void*, void*, void*, int*) {
  auto& registry = instance<Registry>();
  Lock lock(registry.mutex);
  registry.names[stub] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void* stream) {
  pushed = {grid, block, shared_memory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_memory = pushed.shared_memory;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void**, size_t shared_memory, cudaStream_t) {
  return launch(name_of(stub), grid, block, shared_memory) ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void**, size_t shared_memory, cudaStream_t) {
  return cudaLaunchKernel(stub, grid, block, nullptr, shared_memory, nullptr);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void**) {
  return cudaLaunchKernel(stub, config->gridDim, config->blockDim, nullptr, config->dynamicSmemBytes, nullptr);
}

// CUB picks its algorithm and sizes its grids from the next two answers.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  int sm = card().major * 10 + card().minor;
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = sm == 89 ? 86 : sm;  // torch ships no code for 8.9 itself
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

// Kernels that are compiled at run time, by Triton or NVRTC. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = static_cast<CUmodule>(new_handle());
  count("modules");
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream, void**, void**) {
  auto name = reinterpret_cast<const char*>(function);
  bool valid = launch(name, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_memory);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void**, void**) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, nullptr, nullptr, nullptr);
}

}  // extern "C"
