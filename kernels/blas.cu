// The steps before and after a matmul that takes plain rows of halves, as rocBLAS and `gemm_expanded` do.
//
// `expand` unpacks a matrix into [rows][columns] halves: a thread unpacks 128 columns of one row, and the block then
// writes them out in whole lines. `widen_rows` turns rocBLAS's FP16 outputs into floats where they lie.
#include "common/halves.h"

// Grid: each matrix's groups of GEMM_ROWS rows one after another; steps along them.
KERNEL(expand, GEMM_ROWS, 1, ExpandArgs) {
    enum { PIECES = STEP / 8 };
    SHARED Words4 rows[GEMM_ROWS][PIECES + 1];
    const ExpandPart& part = args.parts[part_index(args, block_x())];
    const Weights& weights = part.weights;
    int first_row = first_row_of(part, block_x(), GEMM_ROWS), first = block_y() * STEP;
    const u8* tile = weights.data + lesser(first_row + thread_id(), weights.rows - 1) / TILE * weights.tile_bytes;
    store_halves(rows[thread_id()], weights, tile, first, thread_id() % TILE);
    block_sync();

    int piece = thread_id() % PIECES, column = first + 8 * piece;
    for (int row = thread_id() / PIECES; row < GEMM_ROWS; row += GEMM_ROWS / PIECES)
        if (first_row + row < weights.rows && column < weights.columns)
            *(Words4*)(part.out + (i64)(first_row + row) * weights.columns + column) = rows[row][piece];
}

// Grid: vectors. Going from the end of their outputs to the start, a float overwrites only halves that have been read.
KERNEL(widen_rows, 256, 1, WidenArgs) {
    int rows = args.weights.rows, columns = args.weights.columns;
    float *out = args.out + (i64)block_x() * rows, scale = args.x.half_scales[block_x()];
    const u16 *weights = (const u16*)args.weights.data, *x = args.x.halves + (i64)block_x() * columns;
    for (int end = rows; end > 0; end -= block_threads()) {
        int row = end - block_threads() + thread_id();
        float sum = row >= 0 ? half_to_float(((const u16*)out)[row]) : 0;
        // The few sums that were too large for a half are made again, each by a whole warp.
        for (u32 lanes = ballot(sum * 0 != 0); lanes; lanes &= lanes - 1) {
            int lane = popcount(~lanes & (lanes - 1));
            const u16* again = weights + (i64)(row - lane_id() + lane) * columns;
            float part = 0;
            for (int i = lane_id(); i < columns; i += 32) part = fused(half_to_float(again[i]), half_to_float(x[i]), part);
            part = warp_sum(part);
            if (lane_id() == lane) sum = part;
        }
        block_sync();
        if (row >= 0) out[row] = sum * scale;
    }
}
