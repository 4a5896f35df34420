// Matrix products that a warp computes together, in NVIDIA's layouts. With g = lane / 4 and t = lane % 4:
//
//   a.w[0], a.w[2]   words t and t + 4 of row g of A, whose 16 rows are 8 words long; a.w[1], a.w[3]: of row g + 8
//   b0, b1           words t and t + 4 of row g of B, which has 8 such rows
//   sum[0], sum[1]   row g of A times rows 2t and 2t + 1 of B; sum[2], sum[3]: row g + 8 of A
#pragma once
#include "hardware.h"

#if defined(__CUDA_ARCH__)
// Sixteen rows of 32 bytes in shared memory, as A. Words 0 and 2 are also the first eight as B, and 1 and 3 the others.
DEVICE Words4 load_tile(const u8* first, int stride) {
    Words4 tile;
    u32 address = __cvta_generic_to_shared(first + lane_id() % 16 * stride + lane_id() / 16 * 16);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(tile.w[0]), "=r"(tile.w[1]), "=r"(tile.w[2]), "=r"(tile.w[3])
                 : "r"(address)
                 : "memory");
    return tile;
}

// Over the first or the last four words of the rows.
DEVICE void half_tile_product_bytes(int (&sum)[4], u32 a0, u32 a1, u32 b) {
#if defined(AMPERE_INSTRUCTIONS)
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a0), "r"(a1), "r"(b));
#else
#pragma unroll
    for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(sum[2 * half]), "+r"(sum[2 * half + 1])
            : "r"(half ? a1 : a0), "r"(b));
#endif
}

DEVICE void tile_product_bytes(int (&sum)[4], Words4 a, u32 b0, u32 b1) {
#if defined(AMPERE_INSTRUCTIONS)
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "r"(b0), "r"(b1));
#else
    half_tile_product_bytes(sum, a.w[0], a.w[1], b0);
    half_tile_product_bytes(sum, a.w[2], a.w[3], b1);
#endif
}

DEVICE void tile_product_halves(float (&sum)[4], Words4 a, u32 b0, u32 b1) {
#if defined(AMPERE_INSTRUCTIONS)
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
    for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(a.w[2 * half]), "r"(a.w[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}
#else
DEVICE Words4 load_tile(const u8* first, int stride) {
    const u32 *upper = (const u32*)(first + lane_id() / 4 * stride) + lane_id() % 4, *lower = upper + 2 * stride;
    return {{upper[0], lower[0], upper[4], lower[4]}};
}

// Without matrix units, each lane fetches the words that its four sums need.
template <class Sum, class Dot> DEVICE void exchange_and_multiply(Sum (&sum)[4], u32 a0, u32 a1, u32 b, Dot dot) {
    int own_rows = lane_id() & ~3, columns = (lane_id() & 3) * 8;
#pragma unroll
    for (int t = 0; t < 4; t++) {
        u32 rows[2] = {shuffle(a0, own_rows + t), shuffle(a1, own_rows + t)};
        u32 others[2] = {shuffle(b, columns + t), shuffle(b, columns + 4 + t)};
#pragma unroll
        for (int i = 0; i < 4; i++) sum[i] = dot(rows[i / 2], others[i % 2], sum[i]);
    }
}

DEVICE void half_tile_product_bytes(int (&sum)[4], u32 a0, u32 a1, u32 b) {
    exchange_and_multiply(sum, a0, a1, b, [](u32 a, u32 b, int sum) { return dot4(a, b, sum); });
}

DEVICE void tile_product_bytes(int (&sum)[4], Words4 a, u32 b0, u32 b1) {
    half_tile_product_bytes(sum, a.w[0], a.w[1], b0);
    half_tile_product_bytes(sum, a.w[2], a.w[3], b1);
}

DEVICE void tile_product_halves(float (&sum)[4], Words4 a, u32 b0, u32 b1) {
    auto dot = [](u32 a, u32 b, float sum) {
        return fused(half_to_float(a >> 16), half_to_float(b >> 16), fused(half_to_float(a), half_to_float(b), sum));
    };
    exchange_and_multiply(sum, a.w[0], a.w[1], b0, dot);
    exchange_and_multiply(sum, a.w[2], a.w[3], b1, dot);
}
#endif
