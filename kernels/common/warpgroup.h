// A chunk's halves times expanded weights, on Hopper's warpgroup instructions. Four warps together multiply 64 vectors
// by 128 rows straight from shared memory, and meanwhile go on to start copies.
#pragma once
#include "expanded.h"

namespace {
// The layout that NVIDIA calls the 128-byte swizzle: piece p of line l lies in place p ^ l % 8.
enum { LINE_BYTES = 128, PATTERN_BYTES = 8 * LINE_BYTES };

DEVICE u64 describe(u32 address) { return 1ull << 62 | (u64)(PATTERN_BYTES >> 4) << 32 | 1 << 16 | address >> 4; }

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)

// Starts adding the products over 16 columns. Lane (g, t) of warp w has in sums[4n + 2v + r] that of vector
// 16w + 8v + g with row 8n + 2t + r.
DEVICE void start_product(float (&sums)[64], u32 vectors, u32 rows) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
                 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
                 "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,"
                 "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, %64, %65, 1, 1, 1, 0, 0;"
                 : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)
                 : "l"(describe(vectors)), "l"(describe(rows)));
}

// Keeps the compiler from touching the sums while products run.
DEVICE void hold(float (&sums)[64]) { asm volatile("" : SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48)::"memory"); }

template <int Pending> DEVICE void await_products_but() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

template <int Rows, int Vectors, int Columns, int Stages, int WarpRows, int WarpVectors>
DEVICE void multiply_in_warpgroups(const GemmArgs& args) {
    static_assert(Rows == 128 && 2 * Columns == LINE_BYTES && WarpRows == Rows && WarpVectors == 16);
    constexpr int STAGE_BYTES = (Rows + Vectors) * LINE_BYTES;
    ExpandedJob<Rows, Vectors, Columns, 2 * Vectors> job(args);
    // The launch has room for padding between lines, which is more than this alignment takes.
    u8* shared = dynamic_shared<u8>();
    shared += -ptx::shared_address(shared) % PATTERN_BYTES;
    u8* own_piece = shared + job.line * LINE_BYTES + 16 * (job.piece ^ job.line % 8);
    auto copy = [&](u32 step) { job.template copy<LINE_BYTES, 1>(own_piece + step % Stages * STAGE_BYTES, step, 0); };
#pragma unroll
    for (int step = 0; step < Stages - 1; step++) copy(step);

    // The shuffle tells the compiler that a warp's lanes agree.
    int own_vectors = shuffle(Rows + warp_id() / 4 * 64, 0) * LINE_BYTES;
    float sums[64] = {};
    hold(sums);
#pragma unroll 1
    for (u32 step = 0; step < job.steps; step++) {
        await_copies_but<Stages - 2>();
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        block_sync();
        u32 rows = ptx::shared_address(shared) + step % Stages * STAGE_BYTES, vectors = rows + own_vectors;
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int at = 0; at < LINE_BYTES; at += 32) start_product(sums, vectors + at, rows + at);
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        // Once every warp has ended the step before, its stage is free.
        await_products_but<1>();
        block_sync();
        copy(step + Stages - 1);
    }
    await_products_but<0>();
    hold(sums);

#pragma unroll
    for (int v = 0; v < 2; v++) {
        int vector = job.first_vector + 16 * warp_id() + 8 * v + lane_id() / 4;
        int own_row = job.first_row + lane_id() % 4 * 2;
        if (vector >= args.vectors) continue;
        float* out = job.part.out + (i64)vector * job.rows + own_row;
#pragma unroll
        for (int n = 0; n < Rows / 8; n++) {
            float2 pair = {sums[4 * n + 2 * v], sums[4 * n + 2 * v + 1]};
            int left = job.rows - own_row - 8 * n;
            if (job.rows % 2 == 0 && left > 0) *(float2*)(out + 8 * n) = pair;
            if (job.rows % 2 == 1 && left > 0) out[8 * n] = pair.x;
            if (job.rows % 2 == 1 && left > 1) out[8 * n + 1] = pair.y;
        }
    }
}
}  // namespace
