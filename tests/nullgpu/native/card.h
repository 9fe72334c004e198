// The card that is imitated. tests/nullgpu/machine.py describes it in environment variables.
#pragma once
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace nullgpu {

inline const char* text_setting(const char* name) {
  if (const char* value = getenv(name)) return value;
  fprintf(stderr, "nullgpu: %s is not set. Start the process with python -m tests.nullgpu.\n", name);
  abort();
}

inline long setting(const char* name) { return atol(text_setting(name)); }

struct Card {
  const char* name = text_setting("NULLGPU_NAME");
  int major = setting("NULLGPU_SM") / 10;
  int minor = setting("NULLGPU_SM") % 10;
  size_t memory = size_t(setting("NULLGPU_MEMORY_MIB")) << 20;
  int processors = setting("NULLGPU_PROCESSORS");
  int threads_per_processor = setting("NULLGPU_THREADS");
  int shared_memory = setting("NULLGPU_SHARED_KIB") << 10;  // the most that one block can opt in to
  int l2_cache = setting("NULLGPU_L2_MIB") << 20;
  int clock_khz = setting("NULLGPU_CLOCK_MHZ") * 1000;
  int memory_clock_khz = setting("NULLGPU_MEMORY_CLOCK_MHZ") * 1000;
  int bus_bits = setting("NULLGPU_BUS_BITS");
  int nvlinks = setting("NULLGPU_NVLINKS");
  int installed = setting("NULLGPU_COUNT");
  const char* driver = text_setting("NULLGPU_DRIVER");
  int driver_cuda = setting("NULLGPU_DRIVER_CUDA");  // the newest CUDA that the driver runs: 12080 is 12.8
};

inline const Card& card() {
  static const Card card;
  return card;
}

// NVML sees all installed cards, and CUDA only these.
inline int visible_devices() {
  const char* variable = getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) return card().installed;
  std::string list = variable;
  if (list.empty() || list[0] == '-') return 0;
  return std::min<int>(card().installed, 1 + std::count(list.begin(), list.end(), ','));
}

}  // namespace nullgpu
