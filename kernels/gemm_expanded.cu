// A chunk's halves times dense weights that `expand` has turned into plain halves. With nothing left to unpack, a block
// copies a step or two ahead of its products.
#include "common/gemm.h"

namespace {
// Grid: groups of vectors; each matrix's groups of rows one after another. In that order the vectors stay in the cache,
// and the weights are read once.
template <int Rows, int Vectors, int Columns, int Stages, int WarpRows, int WarpVectors>
DEVICE void multiply_expanded(const GemmArgs& args) {
    constexpr int PIECES = Columns / 8, STRIDE = 2 * Columns + LINE_PADDING, LINES = Rows + Vectors;
    constexpr int WARPS_ACROSS = Vectors / WarpVectors, LINES_AT_ONCE = 32 * Rows / WarpRows * WARPS_ACROSS / PIECES;
    constexpr int COPIES = LINES / LINES_AT_ONCE, SHARES = Columns / 16, DOWN = WarpRows / 16, ACROSS = WarpVectors / 16;
    const ProjectPart& part = args.parts[part_index(args, block_y())];
    int rows = part.weights.rows, columns = part.weights.columns, steps = columns / Columns << (args.rests != nullptr);
    int first_row = (block_y() - part.end_block + divide_up(rows, Rows)) * Rows, first_vector = block_x() * Vectors;
    u8* shared = dynamic_shared<u8>();

    // A stage's lines are the weights' rows and then the vectors. Those past the last repeat it.
    int line = thread_id() / PIECES, piece = thread_id() % PIECES;
    u32 offsets[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
        int own = i * LINES_AT_ONCE + line;
        own = i * LINES_AT_ONCE < Rows ? lesser(own, rows - 1 - first_row)
                                       : lesser(own - Rows, args.vectors - 1 - first_vector);
        offsets[i] = 2 * own * columns + 16 * piece;
    }
    // Starts one of a step's shares of copies, which go between the products. With rests, the weights come round twice.
    auto copy = [&](int step, int stage, int share) {
        bool again = step * Columns >= columns;
        int column = step * Columns - (again ? columns : 0);
        const u8* weights = part.weights.data + 2 * ((i64)first_row * columns + column);
        const u8* x = (const u8*)((again ? args.rests : args.x.halves) + (i64)first_vector * columns + column);
        u8* to = shared + (stage * LINES + line) * STRIDE + 16 * piece;
#pragma unroll
        for (int i = share; i < COPIES; i += SHARES)
            if (step < steps)
                copy_past_cache((Words4*)(to + i * LINES_AT_ONCE * STRIDE),
                                (const Words4*)((i * LINES_AT_ONCE < Rows ? weights : x) + offsets[i]));
        if (share == SHARES - 1) group_copies();
    };
#pragma unroll
    for (int i = 0; i < (Stages - 1) * SHARES; i++) copy(i / SHARES, i / SHARES, i % SHARES);

    int own_row = warp_id() / WARPS_ACROSS * WarpRows, own_vector = warp_id() % WARPS_ACROSS * WarpVectors;
    TileSums<float> sums[DOWN][ACROSS] = {};
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps; step++, stage = stage + 1 < Stages ? stage + 1 : 0) {
        await_copies_but<Stages - 2>();
        block_sync();
        const u8 *own_rows = shared + (stage * LINES + own_row) * STRIDE,
                 *own_vectors = shared + (stage * LINES + Rows + own_vector) * STRIDE;
#pragma unroll
        for (int share = 0; share < SHARES; share++) {
            RowTile a[DOWN];
            VectorTile b[ACROSS];
#pragma unroll
            for (int i = 0; i < DOWN || i < ACROSS; i++) {
                if (i < DOWN) a[i] = load_rows(own_rows + 16 * i * STRIDE + 32 * share, STRIDE);
                if (i < ACROSS) b[i] = load_vectors(own_vectors + 16 * i * STRIDE + 32 * share, STRIDE);
            }
            copy(step + Stages - 1, stage ? stage - 1 : Stages - 1, share);
#pragma unroll
            for (int i = 0; i < DOWN * ACROSS; i++)
                add_halves(sums[i / ACROSS][i % ACROSS], a[i / ACROSS], b[i % ACROSS]);
        }
    }

#pragma unroll
    for (int i = 0; i < ACROSS * LANE_VECTORS; i++) {
        int n = i / LANE_VECTORS, v = i % LANE_VECTORS, vector = first_vector + own_vector + 16 * n + tile_vector(v);
        float* out = part.out + (i64)vector * rows + first_row + own_row;
#pragma unroll
        for (int j = 0; j < DOWN * LANE_ROWS; j++) {
            int m = j / LANE_ROWS, r = j % LANE_ROWS, row = 16 * m + tile_row(r);
            if (vector < args.vectors && first_row + own_row + row < rows) out[row] = sums[m][n][r][v];
        }
    }
}
}  // namespace

#define TILE_KERNEL(name, min_blocks, T)                                                              \
    KERNEL(name, 32 * T.rows / T.warp_rows * T.vectors / T.warp_vectors, min_blocks, GemmArgs) {      \
        multiply_expanded<T.rows, T.vectors, T.columns, T.stages, T.warp_rows, T.warp_vectors>(args); \
    }

TILE_KERNEL(gemm_expanded, 2, EXPANDED)
TILE_KERNEL(gemm_expanded_lean, 2, EXPANDED_LEAN)
TILE_KERNEL(gemm_expanded_small, 4, EXPANDED_SMALL)
// These need more than 64 KiB of shared memory.
#if PTX_ARCH >= 800
TILE_KERNEL(gemm_expanded_short, 2, EXPANDED_SHORT)
TILE_KERNEL(gemm_expanded_tall, 1, EXPANDED_TALL)
TILE_KERNEL(gemm_expanded_deep, 2, EXPANDED_DEEP)
TILE_KERNEL(gemm_expanded_large, 1, EXPANDED_LARGE)
#endif
