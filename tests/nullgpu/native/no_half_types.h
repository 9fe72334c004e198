// Include before cuBLAS's and NCCL's headers. They include CUDA's 16-bit and 8-bit float types, whose own headers need
// one (nv/target) that no wheel of torch's ships. Only pointers to these types are used.
#pragma once
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
struct __half;
struct __nv_bfloat16;
