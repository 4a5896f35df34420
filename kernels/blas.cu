// The steps before and after a product that rocBLAS computes, which takes and gives plain rows of halves.
#include "common/halves.h"

// Grid: groups of GEMM_ROWS rows, steps along them.
KERNEL(expand, GEMM_ROWS, 1, ExpandArgs) {
    enum { PIECES = STEP / 8 };
    SHARED Words4 rows[GEMM_ROWS][PIECES + 1];
    const Weights& weights = args.weights;
    int first_row = block_x() * GEMM_ROWS, first = block_y() * STEP;
    const u8* tile = weights.data + lesser(first_row + thread_id(), weights.rows - 1) / TILE * weights.tile_bytes;
    store_halves(rows[thread_id()], weights, tile, first, thread_id() % TILE);
    block_sync();

    int piece = thread_id() % PIECES, column = first + 8 * piece;
    for (int row = thread_id() / PIECES; row < GEMM_ROWS; row += GEMM_ROWS / PIECES)
        if (first_row + row < weights.rows && column < weights.columns)
            *(Words4*)(args.out + (i64)(first_row + row) * weights.columns + column) = rows[row][piece];
}

// Grid: rows. Going from a row's end to its start, a float overwrites only halves that have been read.
KERNEL(widen_rows, 256, 1, WidenArgs) {
    float* row = args.rows + block_x() * args.width;
    for (int end = args.width; end > 0; end -= block_threads()) {
        int column = end - block_threads() + thread_id();
        u16 half = column >= 0 ? ((const u16*)row)[column] : 0;
        block_sync();
        if (column >= 0) row[column] = half_to_float(half);
    }
}
