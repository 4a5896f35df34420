// A chunk's halves times expanded weights, on Hopper's warpgroup instructions. Each warpgroup multiplies 64 vectors by
// 128 rows, and meanwhile goes on to start copies.
#pragma once
#include "../common/expanded.h"
#include "warpgroup.h"

namespace hopper {
template <int Rows, int Vectors, int Columns, int Stages, int WarpRows, int WarpVectors>
DEVICE void multiply(const GemmArgs& args) {
    static_assert(Rows == 128 && 2 * Columns == LINE_BYTES && WarpRows == Rows && WarpVectors == 16);
    constexpr int STAGE_BYTES = (Rows + Vectors) * LINE_BYTES;
    ExpandedJob<Rows, Vectors, Columns, 2 * Vectors> job(args);
    // The launch has room for padding between lines, which is more than this alignment takes.
    u8 *shared = shared_patterns(), *own_piece = shared + swizzled(job.line, job.piece);
    auto copy = [&](u32 step) { job.template copy<LINE_BYTES, 1>(own_piece + step % Stages * STAGE_BYTES, 0); };
#pragma unroll
    for (int step = 0; step < Stages - 1; step++) copy(step);

    // The shuffle tells the compiler that a warp's lanes agree.
    int own_vectors = shuffle(Rows + warp_id() / 4 * 64, 0) * LINE_BYTES;
    int own_vector = job.first_vector + 16 * warp_id() + lane_id() / 4;
    float scales[2] = {job.scale(own_vector), job.scale(own_vector + 8)}, sums[64] = {};
    hold(sums);
#pragma unroll 1
    for (u32 step = 0; step < job.steps; step++) {
        await_copies_but<Stages - 2>();
        publish_shared_memory();
        Operand rows(shared + step % Stages * STAGE_BYTES), vectors = rows.skip(own_vectors);
        begin_wgmmas();
#pragma unroll
        for (int at = 0; at < LINE_BYTES; at += 32) start_wgmma(sums, vectors.skip(at), rows.skip(at));
        commit_wgmmas();
        // Once every warp has ended the step before, its stage is free.
        await_wgmmas_but<1>();
        block_sync();
        copy(step + Stages - 1);
    }
    await_wgmmas_but<0>();
    hold(sums);

#pragma unroll
    for (int v = 0; v < 2; v++) {
        int vector = own_vector + 8 * v;
        int own_row = job.first_row + lane_id() % 4 * 2;
        if (vector >= args.vectors) continue;
        float* out = job.part.out + (i64)vector * job.rows + own_row;
#pragma unroll
        for (int n = 0; n < Rows / 8; n++) {
            float2 pair = {sums[4 * n + 2 * v] * scales[v], sums[4 * n + 2 * v + 1] * scales[v]};
            int left = job.rows - own_row - 8 * n;
            if (job.rows % 2 == 0 && left > 0) *(float2*)(out + 8 * n) = pair;
            if (job.rows % 2 == 1 && left > 0) out[8 * n] = pair.x;
            if (job.rows % 2 == 1 && left > 1) out[8 * n + 1] = pair.y;
        }
    }
}
}  // namespace hopper

TILE_KERNEL(gemm_warpgroup, 2, WARPGROUP, hopper::multiply)
TILE_KERNEL(gemm_warpgroup_deep, 1, WARPGROUP_DEEP, hopper::multiply)
TILE_KERNEL(gemm_warpgroup_narrow, 2, WARPGROUP_NARROW, hopper::multiply)
