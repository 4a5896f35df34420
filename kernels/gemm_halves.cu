// A chunk's matmul in FP16 for weights that are not expanded first: routed experts, and very large matrices.
//
// A block owns 128 rows and 64 vectors. In each step a thread turns 128 columns of one row, of any format, into halves
// in shared memory, and each warp multiplies its 32 rows by all the vectors.
#include "common/gemm.h"
#include "common/halves.h"

enum { STRIDE = 2 * STEP + LINE_PADDING, PIECES = STEP / 8, COPIED_AT_ONCE = GEMM_ROWS / PIECES };

// Lists the copies for one step of the first `count` vectors, which start at `inputs`.
template <class Copy>
DEVICE void copy_vectors(u8* to, const u16* x, const i64* inputs, int count, int first, int columns, Copy copy) {
    int column = first + thread_id() % PIECES * 8;
#pragma unroll
    for (int i = 0; i < GEMM_VECTORS; i += COPIED_AT_ONCE) {
        int vector = i + thread_id() / PIECES;
        Words4* piece = (Words4*)(to + vector * STRIDE) + thread_id() % PIECES;
        if (column >= columns) *piece = {};
        else if (i / 16 * 16 < count) copy(i / COPIED_AT_ONCE, piece, (const Words4*)(x + inputs[vector] + column));
    }
}

// Dynamic shared memory holds the weights' rows, and then the vectors'.
KERNEL(gemm_halves, GEMM_ROWS, 3, GemmArgs) {
    SHARED i64 inputs[GEMM_VECTORS];
    SHARED float scales[GEMM_VECTORS];
    GemmJob<GEMM_VECTORS> job(args);
    if (job.vectors <= 0) return;
    u8 *weights = dynamic_shared<u8>(), *x = weights + GEMM_ROWS * STRIDE;
    if (int vector = thread_id(); vector < GEMM_VECTORS) {
        inputs[vector] = (i64)job.input(args, vector) * job.part.weights.columns;
        scales[vector] = args.x.half_scales[job.input(args, vector)];
    }

    WarpSums<GEMM_VECTORS> sums = {};
#pragma unroll 1
    for (int first = 0; first < job.part.weights.columns; first += STEP) {
        block_sync();
        auto copies = [&](auto copy) {
            copy_vectors(x, args.x.halves, inputs, job.vectors, first, job.part.weights.columns, copy);
        };
        copy_during<GEMM_VECTORS / COPIED_AT_ONCE>(copies, [&] {
            int row = unpacked_row() % TILE;
            pin_in_register(row);
            store_halves((Words4*)(weights + thread_id() * STRIDE), job.part.weights, job.tile, first, row);
        });
        block_sync();

        int bytes = 2 * lesser<int>(STEP, job.part.weights.columns - first);
        if (job.first_row + 32 * warp_id() >= job.part.weights.rows) continue;
#pragma unroll 2
        for (int at = 0; at < bytes; at += 32) {
            RowTile a[ROW_TILES];
#pragma unroll
            for (int m = 0; m < ROW_TILES; m++)
                a[m] = load_rows(weights + (32 * warp_id() + 16 * m) * STRIDE + at, STRIDE);
#pragma unroll
            for (int n = 0; n < GEMM_VECTORS / 16; n++) {
                if (16 * n >= job.vectors) break;
                VectorTile b = load_vectors(x + 16 * n * STRIDE + at, STRIDE);
#pragma unroll
                for (int m = 0; m < ROW_TILES; m++) add_halves(sums[m][n], a[m], b);
            }
        }
    }
    job.store(sums, [&](int vector) { return scales[vector]; });
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "hopper/q2_0.h"
#endif
