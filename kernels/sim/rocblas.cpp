// A stand-in for rocBLAS's FP16 product. Among its solutions are fast ones with the faults that a tuner must catch.
#include <cstdio>

#include "runtime.h"

namespace sim {
namespace {
enum BlasStatus : unsigned {
    BLAS_SUCCESS = 0,
    BLAS_NOT_IMPLEMENTED = 2,
    BLAS_INTERNAL_ERROR = 6,
    BLAS_INVALID_VALUE = 11
};
enum Flaw { NONE, WRONG_VALUE, PAST_THE_END, REFUSES_ODD_TOKENS, WHOLE_TILES_ONLY };

struct Solution {
    int index;
    // What events report for it. That dwarfs the real time, so a busy machine cannot change the order.
    int64_t seconds;
    Flaw flaw;
};

constexpr Solution DEFAULT{0, 1000, NONE};
constexpr Solution SOLUTIONS[] = {
    {-100, 700, NONE},         {-101, 500, NONE},               {-102, 100, WRONG_VALUE},
    {-103, 100, PAST_THE_END}, {-104, 100, REFUSES_ODD_TOKENS}, {-105, 100, WHOLE_TILES_ONLY},
};

struct Blas {
    Stream* stream = nullptr;
    Counted counted;
};

const Solution* find_solution(bool by_index, int index) {
    for (const Solution& solution : SOLUTIONS)
        if (by_index && solution.index == index) return &solution;
    return by_index ? nullptr : &DEFAULT;
}
}  // namespace

EXPORT BlasStatus rocblas_get_version_string(char* text, size_t room) {
    return snprintf(text, room, "5.0.0.simulated"), BLAS_SUCCESS;
}

EXPORT BlasStatus rocblas_create_handle(Blas** result) {
    return begin_call() ? BLAS_INTERNAL_ERROR : (*result = new Blas, BLAS_SUCCESS);
}

EXPORT BlasStatus rocblas_destroy_handle(Blas* blas) { return drain(), delete blas, BLAS_SUCCESS; }
EXPORT BlasStatus rocblas_set_stream(Blas* blas, Stream* stream) { return blas->stream = stream, BLAS_SUCCESS; }

#define PRODUCT_PARAMETERS                                                                                         \
    Blas *blas, unsigned a_form, unsigned b_form, int m, int n, int k, const float *alpha, const _Float16 *a,      \
        unsigned a_type, int lda, const _Float16 *b, unsigned b_type, int ldb, const float *beta, const void *c,   \
        unsigned c_type, int ldc, _Float16 *d, unsigned d_type, int ldd, unsigned sum_type, unsigned algorithm

EXPORT BlasStatus rocblas_gemm_ex(PRODUCT_PARAMETERS, int index, unsigned) {
    if (begin_call() || knobs->refuse_products) return BLAS_INTERNAL_ERROR;
    // Only D = transpose(A) * B, in column-major halves with float sums.
    bool halves = a_type == 150 && b_type == 150 && c_type == 150 && d_type == 150 && sum_type == 151;
    if (!halves || a_form != 112 || b_form != 111 || *alpha != 1 || *beta != 0 || c != d || ldc != ldd) {
        return BLAS_NOT_IMPLEMENTED;
    }
    const Solution* solution = find_solution(algorithm == 1, index);
    if (!solution || (solution->flaw == REFUSES_ODD_TOKENS && n % 2)) return BLAS_INVALID_VALUE;
    knobs->blas_solution = solution->index;
    knobs->tuned_products += solution != &DEFAULT;
    enqueue(blas->stream, [=](Multiprocessor&) {
        int columns = solution->flaw == WHOLE_TILES_ONLY ? (n + 15) / 16 * 16 : n;
        for (long column = 0; column < columns; column++)
            for (long row = 0; row < m; row++) {
                float sum = 0;
                for (int i = 0; i < k; i++) sum += (float)a[row * lda + i] * (float)b[column * ldb + i];
                d[column * ldd + row] = sum;
            }
        if (solution->flaw == WRONG_VALUE) d[m - 1] += 1;
        if (solution->flaw == PAST_THE_END) d[(long)n * ldd] = 0;
        pretended_seconds += solution->seconds;
    });
    return BLAS_SUCCESS;
}

EXPORT BlasStatus rocblas_gemm_ex_get_solutions(PRODUCT_PARAMETERS, unsigned, int* list, int* count) {
    if (!list) *count = std::size(SOLUTIONS);
    for (int i = 0; list && i < std::min<int>(*count, std::size(SOLUTIONS)); i++) list[i] = SOLUTIONS[i].index;
    return BLAS_SUCCESS;
}
}  // namespace sim
