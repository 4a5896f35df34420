// A chunk's halves times dense weights that `expand` has turned into plain halves. With nothing left to unpack, a block
// copies two steps ahead of its products.
#include "common/gemm.h"

namespace {
enum { STAGES = 3, WARP_TILES = 4 };

// Grid: groups of vectors; each matrix's groups of rows one after another. In that order the vectors stay in the cache,
// and the weights are read once. A warp takes 64 rows and 64 vectors.
template <int Rows, int Columns> DEVICE void multiply_expanded(const GemmArgs& args) {
    constexpr int PIECES = Columns / 8, STRIDE = 2 * Columns + 16, LINES = Rows + EXPANDED_VECTORS,
                  LINES_AT_ONCE = Rows / PIECES;
    constexpr int COPIES = LINES / LINES_AT_ONCE, SHARES = Columns / 16;
    const ProjectPart& part = args.parts[part_index(args, block_y())];
    int rows = part.weights.rows, columns = part.weights.columns, steps = columns / Columns << (args.rests != nullptr);
    int first_row = (block_y() - part.end_block + divide_up(rows, Rows)) * Rows,
        first_vector = block_x() * EXPANDED_VECTORS;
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
    for (int i = 0; i < (STAGES - 1) * SHARES; i++) copy(i / SHARES, i / SHARES, i % SHARES);

    int own_row = warp_id() / 2 * 64, own_vector = warp_id() % 2 * 64;
    TileSums<float> sums[WARP_TILES][WARP_TILES] = {};
#pragma unroll 1
    for (int step = 0, stage = 0; step < steps; step++, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        await_copies_but<STAGES - 2>();
        block_sync();
        const u8 *own_rows = shared + (stage * LINES + own_row) * STRIDE,
                 *own_vectors = shared + (stage * LINES + Rows + own_vector) * STRIDE;
#pragma unroll
        for (int share = 0; share < SHARES; share++) {
            RowTile a[WARP_TILES];
            VectorTile b[WARP_TILES];
#pragma unroll
            for (int i = 0; i < WARP_TILES; i++) {
                a[i] = load_rows(own_rows + 16 * i * STRIDE + 32 * share, STRIDE);
                b[i] = load_vectors(own_vectors + 16 * i * STRIDE + 32 * share, STRIDE);
            }
            copy(step + STAGES - 1, stage ? stage - 1 : STAGES - 1, share);
#pragma unroll
            for (int i = 0; i < WARP_TILES * WARP_TILES; i++)
                add_halves(sums[i / WARP_TILES][i % WARP_TILES], a[i / WARP_TILES], b[i % WARP_TILES]);
        }
    }

#pragma unroll
    for (int i = 0; i < WARP_TILES * LANE_VECTORS; i++) {
        int n = i / LANE_VECTORS, v = i % LANE_VECTORS, vector = first_vector + own_vector + 16 * n + tile_vector(v);
        float* out = part.out + (i64)vector * rows + first_row + own_row;
#pragma unroll
        for (int j = 0; j < WARP_TILES * LANE_ROWS; j++) {
            int m = j / LANE_ROWS, r = j % LANE_ROWS, row = 16 * m + tile_row(r);
            if (vector < args.vectors && first_row + own_row + row < rows) out[row] = sums[m][n][r][v];
        }
    }
}
}  // namespace

KERNEL(gemm_expanded, 128, 2, GemmArgs) { multiply_expanded<128, 32>(args); }
// These need more shared memory than a gaming card has.
#if PTX_ARCH >= 800
KERNEL(gemm_expanded_deep, 128, 2, GemmArgs) { multiply_expanded<128, 64>(args); }
KERNEL(gemm_expanded_large, 256, 1, GemmArgs) { multiply_expanded<256, 64>(args); }
#endif
