// A chunk's dense matmul in FP16: out[vector][row] = weights[row] · x[vector]. common/pipeline.h says who owns what.
#include "common/gemm.h"
#include "common/pipeline.h"

namespace {
template <int... Shape> DEVICE void multiply(const GemmArgs& args) {
    typedef Pipeline<Shape...> Product;
    typename Product::Job job(args);
    Product product(job);
    int first_row = job.first_row + product.own_row;
#pragma unroll
    for (int i = 0; i < Product::ACROSS * LANE_VECTORS; i++) {
        int n = i / LANE_VECTORS, v = i % LANE_VECTORS;
        int vector = job.first_vector + product.own_vector + 16 * n + tile_vector(v);
        float* out = in_global_memory(job.part.out) + (i64)vector * job.rows + first_row;
        float scale = job.scale(vector);
        product.each_row(n, v, [&](int row, float sum) {
            if (vector < args.vectors && first_row + row < job.rows) out[row] = sum * scale;
        });
    }
}
}  // namespace

TILE_KERNEL(gemm_expanded, 2, EXPANDED, multiply)
TILE_KERNEL(gemm_expanded_lean, 2, EXPANDED_LEAN, multiply)
TILE_KERNEL(gemm_expanded_small, 4, EXPANDED_SMALL, multiply)
// These need more than 64 KiB of shared memory.
#if PTX_ARCH >= 800
TILE_KERNEL(gemm_expanded_short, 2, EXPANDED_SHORT, multiply)
TILE_KERNEL(gemm_expanded_tall, 1, EXPANDED_TALL, multiply)
TILE_KERNEL(gemm_expanded_deep, 2, EXPANDED_DEEP, multiply)
TILE_KERNEL(gemm_expanded_large, 1, EXPANDED_LARGE, multiply)
#endif

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "hopper/expanded.h"
#endif
