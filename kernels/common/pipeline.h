// The usual pipelined GEMM, on the matrix tiles that every GPU has: sums[vector][row] = weights[row] · x[vector].
//
// Both operands are plain halves. A block owns Rows by Vectors sums, and each warp WarpRows by WarpVectors of them.
// The next Stages - 1 steps of Columns columns are on their way to dynamic shared memory meanwhile.
#pragma once
#include "expanded.h"

template <int Rows, int Vectors, int Columns, int Stages, int WarpRows, int WarpVectors> struct Pipeline {
    static constexpr int WARPS_ACROSS = Vectors / WarpVectors, DOWN = WarpRows / 16, ACROSS = WarpVectors / 16;
    typedef ExpandedJob<Rows, Vectors, Columns, 32 * Rows / WarpRows * WARPS_ACROSS> Job;

    // The warp's first, among the block's.
    int own_row = warp_id() / WARPS_ACROSS * WarpRows, own_vector = warp_id() % WARPS_ACROSS * WarpVectors;
    TileSums<float> sums[DOWN][ACROSS] = {};

    DEVICE explicit Pipeline(Job& job) {
        constexpr int STRIDE = 2 * Columns + LINE_PADDING, STAGE_BYTES = (Rows + Vectors) * STRIDE;
        constexpr int SHARES = Columns / 16;
        u8 *shared = dynamic_shared<u8>(), *own_piece = shared + job.line * STRIDE + 16 * job.piece;
#pragma unroll
        for (int stage = 0; stage < Stages - 1; stage++) {
            if (PTX_ARCH) job.template copy<STRIDE, 1>(own_piece + stage * STAGE_BYTES, 0);
            else job.template copy_step_during<STRIDE>(own_piece + stage * STAGE_BYTES, [] {});
        }

        struct Operands {
            RowTile a[DOWN];
            VectorTile b[ACROSS];
        };
        auto load = [&](int stage, int share) {
            const u8* first = shared + stage + 32 * share;
            Operands tiles;
#pragma unroll
            for (int i = 0; i < DOWN || i < ACROSS; i++) {
                if (i < DOWN) tiles.a[i] = load_rows(first + (own_row + 16 * i) * STRIDE, STRIDE);
                if (i < ACROSS) tiles.b[i] = load_vectors(first + (Rows + own_vector + 16 * i) * STRIDE, STRIDE);
            }
            return tiles;
        };
        auto await_step = [] { await_copies_but<Stages - 2>(), block_sync(); };

        // Where copies bypass the registers, those have room to load each share's tiles during the products before.
        constexpr bool LOADS_AHEAD = PTX_ARCH >= 800 && Stages > 2;
        Operands next;
        if (LOADS_AHEAD) await_step(), next = load(0, 0);
        // These are offsets: of the stage that is read, and of the one that was read before it.
        int stage = 0, vacant = (Stages - 1) * STAGE_BYTES;
#pragma unroll 1
        for (int steps = job.steps; steps > 0; steps--) {
            int following = stage == (Stages - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
            if (!LOADS_AHEAD) await_step();
            auto multiply_shares = [&] {
#pragma unroll
                for (int share = 0; share < SHARES; share++) {
                    if (PTX_ARCH && !LOADS_AHEAD) job.template copy<STRIDE, SHARES>(own_piece + vacant, share);
                    Operands tiles = LOADS_AHEAD ? next : load(stage, share);
                    if (LOADS_AHEAD && share + 1 < SHARES) {
                        next = load(stage, share + 1);
                        job.template copy<STRIDE, SHARES - 1>(own_piece + vacant, share);
                    } else if (LOADS_AHEAD) {
                        await_step();
                        next = load(following, 0);
                    }
#pragma unroll
                    for (int i = 0; i < DOWN * ACROSS; i++)
                        add_halves(sums[i / ACROSS][i % ACROSS], tiles.a[i / ACROSS], tiles.b[i % ACROSS]);
#pragma unroll
                    for (int i = 0; i < DOWN * ACROSS; i++) settle(sums[i / ACROSS][i % ACROSS][0][0]);
                }
            };
            if constexpr (PTX_ARCH) multiply_shares();
            else job.template copy_step_during<STRIDE>(own_piece + vacant, multiply_shares);
            vacant = stage;
            stage = following;
        }
    }

    // Calls `visit(row, sum)` for the lane's sums of vector `own_vector + 16 * n + tile_vector(v)`.
    template <class Visit> DEVICE void each_row(int n, int v, Visit visit) const {
#pragma unroll
        for (int j = 0; j < DOWN * LANE_ROWS; j++) {
            int m = j / LANE_ROWS, r = j % LANE_ROWS;
            visit(16 * m + tile_row(r), sums[m][n][r][v]);
        }
    }
};
