// NVML, a library of its own. It comes with the driver, so it answers even when the driver is too old for torch.
// No wheel ships its header, hence the plain types.
#include <cstdint>

#include "card.h"

using nullgpu::card;

namespace {

enum Result { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

struct MemoryInfo {
  unsigned long long total, free, used;
};

template <typename T>
Result answer(T* out, T value) {
  *out = value;
  return SUCCESS;
}

Result answer(char* out, unsigned size, const char* text) {
  snprintf(out, size, "%s", text);
  return SUCCESS;
}

}  // namespace

extern "C" {

Result nvmlInit() { return SUCCESS; }
Result nvmlInit_v2() { return SUCCESS; }
Result nvmlInitWithFlags(unsigned) { return SUCCESS; }
Result nvmlShutdown() { return SUCCESS; }
Result nvmlSystemGetDriverVersion(char* out, unsigned size) { return answer(out, size, card().driver); }
Result nvmlSystemGetCudaDriverVersion(int* out) { return answer(out, card().driver_cuda); }
Result nvmlSystemGetCudaDriverVersion_v2(int* out) { return answer(out, card().driver_cuda); }
Result nvmlDeviceGetCount_v2(int* out) { return answer(out, card().installed); }
Result nvmlDeviceGetName(void*, char* out, unsigned size) { return answer(out, size, card().name); }
Result nvmlDeviceGetMemoryInfo(void*, MemoryInfo* out) { return answer(out, {card().memory, card().memory, 0}); }

Result nvmlDeviceGetHandleByIndex_v2(int index, uintptr_t* out) {
  return index < card().installed ? answer(out, uintptr_t(index + 1)) : INVALID_ARGUMENT;
}

Result nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = card().major;
  *minor = card().minor;
  return SUCCESS;
}

Result nvmlDeviceGetNvLinkState(void*, int link, int* active) {
  return link < card().nvlinks ? answer(active, 1) : card().nvlinks ? INVALID_ARGUMENT : NOT_SUPPORTED;
}

}  // extern "C"
