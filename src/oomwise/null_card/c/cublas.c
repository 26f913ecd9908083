// cuBLAS's handles and options. Its routines need no answer, so the build makes each one a launch.
#include "card.h"

HANDLE(cublasCreate_v2) HANDLE(cublasLtCreate) IGNORE(cublasDestroy_v2) IGNORE(cublasLtDestroy)
IGNORE(cublasSetStream_v2) IGNORE(cublasSetWorkspace_v2) IGNORE(cublasSetMathMode) IGNORE(cublasSetPointerMode_v2)
IGNORE(cublasSetSmCountTarget)
API int cublasGetMathMode(void *handle, int *mode) { return *mode = 0, OK; }
ALIAS(cublasGetPointerMode_v2, cublasGetMathMode)

HANDLE(cublasLtMatmulDescCreate) IGNORE(cublasLtMatmulDescSetAttribute) IGNORE(cublasLtMatmulDescDestroy)
HANDLE(cublasLtMatrixLayoutCreate) IGNORE(cublasLtMatrixLayoutSetAttribute) IGNORE(cublasLtMatrixLayoutDestroy)
HANDLE(cublasLtMatmulPreferenceCreate) IGNORE(cublasLtMatmulPreferenceSetAttribute)
IGNORE(cublasLtMatmulPreferenceDestroy) LAUNCH(cublasLtMatmul)

typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status;
    float waves;
    int reserved[4];
} Heuristic;
API int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                       void *preference, int wanted, Heuristic *results, int *count) {
    return results[0] = (Heuristic){0}, *count = 1, OK;
}
