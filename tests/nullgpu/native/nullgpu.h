// What the parts of the stand-in share.
//
// Preloaded, the library takes the place of libcuda, libcudart, cuBLAS and NCCL. These files define the entry points
// that must answer or be counted. install.py generates all the others, which do nothing and return success.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <mutex>

#include "card.h"

namespace nullgpu {

using Lock = std::lock_guard<std::mutex>;

// The one instance of T. It is made on first use and never destroyed, because torch calls in from its own static
// constructors and destructors.
template <typename T>
T& instance() {
  static T* made = new T;
  return *made;
}

// device.cpp
int current_device();
int use_device();               // as in CUDA, the first real use of a device creates a context on it
unsigned contexts();            // one bit for each device that has a context
cudaError_t fail(cudaError_t);  // also keeps the error for cudaGetLastError
void* new_handle();             // for an object that has no state

// memory.cpp
bool on_device(const void* pointer);
size_t pinned_bytes();

// counts.cpp. The names must live as long as the process.
void count(const char* field, double amount = 1);
void count_launch(const char* kernel);
void count_collective(const char* name);

}  // namespace nullgpu
