// cuBLAS and cuBLASLt: each matmul counts as one launch, with its FLOPs. These are all the real-valued products that
// torch calls. The library's own header gives the signatures, so the compiler checks where each size is passed.
#include "no_half_types.h"

#include <cublasLt.h>
#include <cublas_v2.h>

#include "nullgpu.h"

using namespace nullgpu;

namespace {

cublasStatus_t matmul(const char* name, double m, double n, double k, double batch = 1, bool fp8 = false) {
  use_device();
  count_launch(name);
  count("matmul_flops", 2 * m * n * k * batch);
  if (fp8) count("fp8_flops", 2 * m * n * k * batch);
  return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
  cudaDataType type;
  uint64_t rows, columns;
  int32_t batch = 1;
};

Matrix& matrix(cublasLtMatrixLayout_t layout) { return *reinterpret_cast<Matrix*>(layout); }

using Handle = cublasHandle_t;
using Op = cublasOperation_t;
using Stride = long long;

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(Handle* handle) {
  *handle = static_cast<Handle>(new_handle());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(Handle, Op, Op, int m, int n, int k, const void*, const void*, cudaDataType, int,
                            const void*, cudaDataType, int, const void*, void*, cudaDataType, int, cublasComputeType_t,
                            cublasGemmAlgo_t) {
  return matmul(__func__, m, n, k);
}

cublasStatus_t cublasGemmStridedBatchedEx(Handle, Op, Op, int m, int n, int k, const void*, const void*, cudaDataType,
                                          int, Stride, const void*, cudaDataType, int, Stride, const void*, void*,
                                          cudaDataType, int, Stride, int batch, cublasComputeType_t, cublasGemmAlgo_t) {
  return matmul(__func__, m, n, k, batch);
}

cublasStatus_t cublasSgemmEx(Handle, Op, Op, int m, int n, int k, const float*, const void*, cudaDataType, int,
                             const void*, cudaDataType, int, const float*, void*, cudaDataType, int) {
  return matmul(__func__, m, n, k);
}

cublasStatus_t cublasDotEx(Handle, int n, const void*, cudaDataType, int, const void*, cudaDataType, int, void*,
                           cudaDataType, cudaDataType) {
  return matmul(__func__, 1, 1, n);
}

#define PRODUCTS(LETTER, T)                                                                                           \
  cublasStatus_t cublas##LETTER##gemm_v2(Handle, Op, Op, int m, int n, int k, const T*, const T*, int, const T*, int, \
                                         const T*, T*, int) {                                                         \
    return matmul(__func__, m, n, k);                                                                                 \
  }                                                                                                                   \
  cublasStatus_t cublas##LETTER##gemmStridedBatched(Handle, Op, Op, int m, int n, int k, const T*, const T*, int,     \
                                                    Stride, const T*, int, Stride, const T*, T*, int, Stride,         \
                                                    int batch) {                                                      \
    return matmul(__func__, m, n, k, batch);                                                                          \
  }                                                                                                                   \
  cublasStatus_t cublas##LETTER##gemv_v2(Handle, Op, int m, int n, const T*, const T*, int, const T*, int, const T*,  \
                                         T*, int) {                                                                   \
    return matmul(__func__, m, 1, n);                                                                                 \
  }                                                                                                                   \
  cublasStatus_t cublas##LETTER##dot_v2(Handle, int n, const T*, int, const T*, int, T*) {                            \
    return matmul(__func__, 1, 1, n);                                                                                 \
  }

PRODUCTS(S, float)
PRODUCTS(D, double)

// cuBLASLt, which torch uses for a matmul with a bias and for FP8, takes its sizes from layout objects.

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = static_cast<cublasLtHandle_t>(new_handle());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t) {
  *layout = reinterpret_cast<cublasLtMatrixLayout_t>(new Matrix{type, rows, columns});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, size_t) {
  if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) matrix(layout).batch = *static_cast<const int32_t*>(value);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  delete reinterpret_cast<Matrix*>(layout);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  results[0] = {};
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,
                              cublasLtMatrixLayout_t a_layout, const void*, cublasLtMatrixLayout_t, const void*,
                              const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t out_layout,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t) {
  const Matrix &a = matrix(a_layout), &out = matrix(out_layout);
  double k = a.rows == out.rows ? a.columns : a.rows;  // A is m x k, or its transpose
  return matmul(__func__, out.rows, out.columns, k, out.batch, a.type == CUDA_R_8F_E4M3 || a.type == CUDA_R_8F_E5M2);
}

}  // extern "C"
