// The gate and up matrices of Q2_0 experts on NVIDIA's integer matrix units, where four vectors cost no more than one.
// It gives the bits of matmul.h. The short rows of a down matrix gain nothing from it.
//
// Lane (g, t) loads word t of a block for rows 2g and 2g + 1, so its sixteen columns are in the block's group t / 2.
// The eight columns of an instruction are the two groups of four vectors, each with zeros for the other group's lanes.
// So the lane ends up with both groups' sums for vector t, and adds them up in order.
#pragma once
#include "matmul.h"

namespace q2_0_fragments {
enum { BLOCK_BYTES = 18 * TILE };

// One block of a lane's two rows.
struct Block {
    u64 words;
    u32 scales;

    DEVICE void load(const u8* block) {
        scales = load_streaming((const u32*)block + lane_id() / 4);
        words = load_streaming((const u64*)(block + 2 * TILE) + lane_id() % 4 * 8 + lane_id() / 4);
    }

    // `x` is the lane's operand, and `pair` the scales of its vector's two groups.
    DEVICE void add_to(float (&sums)[2], Words4 x, Floats4 pair) const {
        // The codes are those of `centred_q2_0`.
        auto codes = [&](int row, int field) {
            return flip_and_mask((u32)(words >> 32 * row) << (6 - 2 * field), 0x40 * unpack::ONES, 0xc0 * unpack::ONES);
        };
        int dots[4] = {BIAS_BITS, BIAS_BITS, BIAS_BITS, BIAS_BITS};
#pragma unroll
        for (int s = 0; s < 4; s += 2) {
            Words4 weights = {{codes(0, s), codes(1, s), codes(0, s + 1), codes(1, s + 1)}};
            ptx::mma_m16n8k32_s8(dots, weights, x.w[s], x.w[s + 1]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float scale = half_to_float(scales >> i / 2 * 16) * (-1.0f / 64);
            sums[i / 2] = fused(scale_biased(dots[i], scale), pair.f[i % 2 * 2], sums[i / 2]);
        }
    }
};

// Two spans of a tile. They are loaded together, as a warp can wait for only a few sets of loads apart.
struct Run {
    Block blocks[4];

    DEVICE void load(const u8* first) {
#pragma unroll
        for (int b = 0; b < 4; b++) blocks[b].load(first + b * BLOCK_BYTES);
    }

    // `codes` moves on by `step` for each span.
    DEVICE void add_to(float (&totals)[2], const u8*& codes, int step, const Floats4* pairs) const {
#pragma unroll
        for (int first = 0; first < 4; first += 2, codes += step) {
            float sums[2] = {};
#pragma unroll
            for (int b = 0; b < 2; b++)
                blocks[first + b].add_to(sums, *(const Words4*)(codes + 64 * b), pairs[first + b]);
            totals[0] += sums[0], totals[1] += sums[1];
        }
    }
};

// `multiply` where each warp has one `tile`, with rows of whole 256 columns.
template <class Fill> DEVICE Sums multiply(int columns, int vectors, const u8* tile, Fill fill) {
    constexpr int RUN_BYTES = 4 * BLOCK_BYTES;
    int count = columns >> 8;
    Stage stage = Stage::after_zeros(vectors, columns);
    u32 g = lane_id() / 4, t = lane_id() % 4;

#pragma unroll 1
    for (int first_vector = 0; first_vector < vectors; first_vector += 4) {
        Run runs[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (i < count) runs[i].load(tile + i * RUN_BYTES);
        if (first_vector == 0) stage.take(fill);
        // Vectors past the last repeat it. The zeros are read from other banks than the codes.
        auto vector = [&](u32 n) { return lesser<u32>(first_vector + n, vectors - 1); };
        bool has_codes = g % 2 == t / 2;
        const u8* codes = has_codes ? stage.codes_of(vector(g / 2)) + 16 * t
                                    : dynamic_shared<u8>() + 64 + vector(g / 2) % 4 * STAGE_GAP;
        const Floats4* pairs = stage.scales_of(vector(t));
        float totals[2] = {};
#pragma unroll 1
        for (int first = 0; first < count; first += 2)
#pragma unroll
            for (int i = 0, run = first; i < 2; i++, run++) {
                if (run < count) runs[i].add_to(totals, codes, has_codes ? 128 : 0, pairs + 4 * run);
                if (run + 2 < count) runs[i].load(tile + (run + 2) * RUN_BYTES);
            }
        float* own = stage.end() + (warp_id() * vectors + vector(t)) * TILE + 2 * g;
        if (first_vector + t < vectors) own[0] = totals[0], own[1] = totals[1];
    }
    block_sync();
    return {stage.end(), 1, vectors};
}
}  // namespace q2_0_fragments
