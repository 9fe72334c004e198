// Device memory, pinned memory and copies.
//
// Device memory is address space with no pages behind it: a 70B model costs nothing, and host code that dereferences
// a device pointer crashes as it would on a GPU. A copy to the host gives zeros.
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "nullgpu.h"

namespace nullgpu {
namespace {

constexpr size_t GRANULE = 2 << 20;          // of CUDA's virtual memory API
constexpr size_t CONTEXT_BYTES = 500 << 20;  // what a context takes before anything is allocated
constexpr size_t PAGE = 4096;

enum class Kind { pageable, device, pinned, registered };

struct Region {
  Kind kind = Kind::pageable;
  size_t size = 0;
  int device = 0;
};

struct Memory {
  std::mutex mutex;
  std::map<uintptr_t, Region> regions;  // by first address
  std::map<uintptr_t, Region> charges;  // physical device memory, by address (cudaMalloc) or handle (cuMemCreate)
  std::map<int, size_t> used;           // by device
};

uintptr_t round_up(uintptr_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

void remember(const void* start, Kind kind, size_t size) {
  auto& memory = instance<Memory>();
  Lock lock(memory.mutex);
  memory.regions[uintptr_t(start)] = {kind, size, use_device()};
}

size_t forget(const void* start) {
  auto& memory = instance<Memory>();
  Lock lock(memory.mutex);
  auto entry = memory.regions.extract(uintptr_t(start));
  return entry ? entry.mapped().size : 0;
}

Region region_of(const void* pointer) {
  auto& memory = instance<Memory>();
  Lock lock(memory.mutex);
  auto after = memory.regions.upper_bound(uintptr_t(pointer));
  if (after == memory.regions.begin()) return {};
  auto [start, region] = *--after;
  return uintptr_t(pointer) < start + region.size ? region : Region{};
}

// Aligned as CUDA's allocations are, because Triton and Inductor specialize on alignment.
void* map(Kind kind, size_t size) {
  int protection = kind == Kind::device ? PROT_NONE : PROT_READ | PROT_WRITE;
  size_t length = round_up(size, PAGE);
  void* mapped = mmap(nullptr, length + GRANULE, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    perror("nullgpu: mmap");
    abort();
  }
  size_t before = round_up(uintptr_t(mapped), GRANULE) - uintptr_t(mapped);
  char* start = static_cast<char*>(mapped) + before;
  if (before) munmap(mapped, before);
  munmap(start + length, GRANULE - before);
  remember(start, kind, size);
  return start;
}

void unmap(void* start) {
  if (size_t size = forget(start)) munmap(start, size);
}

size_t free_bytes(Memory& memory, int device) { return card().memory - CONTEXT_BYTES - memory.used[device]; }

bool charge(const void* key, size_t size, int device) {
  auto& memory = instance<Memory>();
  Lock lock(memory.mutex);
  if (size > free_bytes(memory, device)) return false;
  memory.used[device] += size;
  memory.charges[uintptr_t(key)] = {Kind::device, size, device};
  return true;
}

void refund(const void* key) {
  auto& memory = instance<Memory>();
  Lock lock(memory.mutex);
  if (auto entry = memory.charges.extract(uintptr_t(key))) memory.used[entry.mapped().device] -= entry.mapped().size;
}

// Whole pages of our own mappings are dropped, not written, so that offloading a large model takes no host memory.
void zero(void* to, size_t size, Kind kind) {
  uintptr_t start = uintptr_t(to), end = start + size, first = round_up(start, PAGE), last = end / PAGE * PAGE;
  if (kind != Kind::pinned || first >= last) {
    memset(to, 0, size);
    return;
  }
  memset(to, 0, first - start);
  madvise(reinterpret_cast<void*>(first), last - first, MADV_DONTNEED);
  memset(reinterpret_cast<void*>(last), 0, end - last);
}

}  // namespace

bool on_device(const void* pointer) { return region_of(pointer).kind == Kind::device; }

size_t pinned_bytes() {
  auto& memory = instance<Memory>();
  Lock lock(memory.mutex);
  size_t total = 0;
  for (auto& [start, region] : memory.regions) total += region.kind == Kind::device ? 0 : region.size;
  return total;
}

}  // namespace nullgpu

using namespace nullgpu;

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  auto& memory = instance<Memory>();
  Lock lock(memory.mutex);
  *free = free_bytes(memory, use_device());
  *total = card().memory;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  void* start = map(Kind::device, size);
  if (!charge(start, size, current_device())) {
    unmap(start);
    return fail(cudaErrorMemoryAllocation);
  }
  *pointer = start;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  refund(pointer);
  unmap(pointer);
  return cudaSuccess;
}

// With expandable segments, torch reserves addresses once and then creates and releases physical memory under them.

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *size = GRANULE;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *start = CUdeviceptr(map(Kind::device, size));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  unmap(reinterpret_cast<void*>(start));
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                     unsigned long long) {
  void* key = new_handle();
  if (!charge(key, size, properties->location.id)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = uintptr_t(key);
  count("maps");
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  refund(reinterpret_cast<void*>(handle));
  count("unmaps");
  return CUDA_SUCCESS;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  *pointer = map(Kind::pinned, size);
  count("pinnings");
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  unmap(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  remember(pointer, Kind::registered, size);
  count("pinnings");
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  forget(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Region region = region_of(pointer);
  *attributes = {};
  attributes->device = region.device;
  attributes->type = region.kind == Kind::device     ? cudaMemoryTypeDevice
                     : region.kind == Kind::pageable ? cudaMemoryTypeUnregistered
                                                     : cudaMemoryTypeHost;
  return cudaSuccess;
}

// Triton asks this of each pointer argument, and so refuses a CPU tensor as it would on a GPU.
CUresult cuPointerGetAttribute(void* device_pointer, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(device_pointer) = pointer;
  return region_of(reinterpret_cast<void*>(pointer)).kind == Kind::pageable ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  use_device();
  Kind target = region_of(to).kind, source = region_of(from).kind;
  if (target == Kind::device && source == Kind::device) {
    count_launch("cudaMemcpyAsync");
    count("device_copy_bytes", size);
  } else if (target == Kind::device) {
    count(source == Kind::pageable ? "pageable_upload_bytes" : "pinned_upload_bytes", size);
  } else if (source == Kind::device) {
    count(target == Kind::pageable ? "pageable_download_bytes" : "pinned_download_bytes", size);
    zero(to, size, target);
  } else {
    memcpy(to, from, size);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  count("syncs");
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

}  // extern "C"
