// The tallies, which tests/nullgpu/counting.py reads as JSON.
#include <cxxabi.h>

#include <map>
#include <string>

#include "nullgpu.h"

namespace nullgpu {
namespace {

using Tally = std::map<const char*, double>;  // by address, which is fast; equal names are merged when read

struct Counts {
  std::mutex mutex;
  Tally fields, kernels, collectives;
};

void add(Tally Counts::* tally, const char* name, double amount) {
  auto& counts = instance<Counts>();
  Lock lock(counts.mutex);
  (counts.*tally)[name] += amount;
}

std::string demangled(const char* name) {
  char* readable =
      std::string(name).rfind("_Z", 0) == 0 ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr) : nullptr;
  std::string result = readable ? readable : name;
  free(readable);
  return result;
}

std::string json(const Tally& tally) {
  std::map<std::string, double> merged;
  for (auto [name, amount] : tally) merged[demangled(name)] += amount;
  std::string members;
  for (auto& [name, amount] : merged)
    members += (members.empty() ? "\"" : ",\"") + name + "\":" + std::to_string(amount);
  return "{" + members + "}";
}

}  // namespace

void count(const char* field, double amount) { add(&Counts::fields, field, amount); }
void count_launch(const char* kernel) { add(&Counts::kernels, kernel, 1); }
void count_collective(const char* name) { add(&Counts::collectives, name, 1); }

extern "C" const char* nullgpu_counts() {
  static thread_local std::string text;
  size_t pinned = pinned_bytes();
  auto& counts = instance<Counts>();
  Lock lock(counts.mutex);
  counts.fields["pinned_bytes"] = pinned;
  text = "{\"fields\":" + json(counts.fields) + ",\"kernels\":" + json(counts.kernels) +
         ",\"collectives\":" + json(counts.collectives) + ",\"contexts\":" + std::to_string(contexts()) + "}";
  return text.c_str();
}

}  // namespace nullgpu
