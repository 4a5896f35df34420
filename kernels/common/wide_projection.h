// The projections of a wide window, in the formats and with the bits of fragments.h.
//
// There a block holds whole vectors, so it has room for few, and the weights are unpacked again for each batch. Here a
// warp has one tile and up to 32 vectors, and keeps their sums in registers. The block stages 256 columns at a time.
#pragma once
#include "fragments.h"

namespace wide_projection {
using fragments::Codes;

// 256 columns of the block's vectors. A spare piece in each line staggers the banks.
struct Step {
    Words4 codes[WIDE_BATCH][16 + 1];
    Floats4 scales[WIDE_BATCH][4 + 1];
};

// Starts copying a step of 8 * Sets vectors. Those past the last repeat it.
template <int Sets> DEVICE void copy_step(Step& to, const ProjectArgs& args, int first_vector, int columns, int step) {
    static_assert(WIDE_THREADS == 128 && WIDE_BATCH == 32);
    auto start = [&](u32 vector) {
        return lesser<u32>(first_vector + vector, args.vectors - 1) * columns + 256 * step;
    };
    u32 thread = thread_id();
#pragma unroll
    for (u32 vector = thread / 16, set = 0; set < Sets; vector += 8, set++)
        copy_async(&to.codes[vector][thread % 16], (const Words4*)(args.x.codes + start(vector)) + thread % 16);
    if (u32 vector = thread / 4; vector < 8 * Sets)
        copy_async(&to.scales[vector][thread % 4], (const Floats4*)(args.x.scales + start(vector) / 32) + thread % 4);
}

// Adds one of the step's spans to the lane's totals: those of rows 2g and 2g + 1, for vectors 2t and 2t + 1 of each set.
template <Format F, int Sets>
DEVICE void add_span(float (&totals)[Sets][4], const Codes& codes, typename fragments::Packed<F>::Factors factors,
                     const Step& x, int half) {
    u32 t = lane_id() % 4;
    // Only the lanes with t / 2 == half have decoded this span's factors.
#pragma unroll
    for (u32& word : factors.words) word = shuffle(word, lane_id() - t + 2 * half);
    float sums[Sets][4] = {};
#pragma unroll
    for (int pair = 0; pair < 2; pair++)
#pragma unroll
        for (int set = 0; set < Sets; set++) {
            Words4 both = ptx::ldmatrix_x4(&x.codes[8 * set + lane_id() % 8][8 * half + 4 * pair + lane_id() / 8]);
            auto scales_of = [&](int vector) { return x.scales[8 * set + 2 * t + vector][2 * half + pair]; };
            Floats4 scales[2] = {scales_of(0), scales_of(1)};
#pragma unroll
            for (int group = 2 * pair; group < 2 * pair + 2; group++) {
                fragments::Dots<F> dots;
                dots.add(codes[4 * half + group], both, group);
                dots.scale_into(sums[set], factors, scales, group);
            }
        }
#pragma unroll
    for (int i = 0; i < 4 * Sets; i++) totals[i / 4][i % 4] += sums[i / 4][i % 4];
}

template <Format F, int Sets>
DEVICE void multiply(const ProjectArgs& args, const ProjectPart& part, int block, Step (&steps)[2]) {
    using Packed = fragments::Packed<F>;
    const Weights& weights = part.weights;
    u32 g = lane_id() / 4, t = lane_id() % 4;
    int tile = block * part.tiles_per_block + warp_id(), first_vector = block_x() * part.batch;
    int count = weights.columns >> 8;
    const u8* next = weights.data + lesser(tile, (weights.rows - 1) >> 4) * weights.tile_bytes;
    Packed packed;
    packed.load(next, g, t);
    await_inputs();
    copy_step<Sets>(steps[0], args, first_vector, weights.columns, 0);

    float totals[Sets][4] = {};
#pragma unroll 1
    for (int step = 0; step < count; step++) {
        Codes codes;
        auto factors = packed.decode(codes, t / 2);
        if (step + 1 < count) packed.load(next += Packed::BYTES, g, t);
        await_copies();
        block_sync();
        if (step + 1 < count) copy_step<Sets>(steps[~step & 1], args, first_vector, weights.columns, step + 1);
#pragma unroll
        for (int half = 0; half < 2; half++) add_span<F>(totals, codes, factors, steps[step & 1], half);
    }
#pragma unroll
    for (int i = 0; i < 4 * Sets; i++) {
        int row = TILE * tile + 2 * g + i / 2 % 2, vector = first_vector + i / 4 * 8 + 2 * t + i % 2;
        if (row >= weights.rows || vector >= args.vectors) continue;
        float total = totals[i / 4][i % 4];
        part.out[vector * weights.rows + row] = args.scale * with_bias(total, weights, weights.data, row);
    }
}

template <int Sets> DEVICE void multiply(const ProjectArgs& args, const PartBlock& own, Step (&steps)[2]) {
    switch (own.part.weights.format) {
    case Q2_0: return multiply<Q2_0, Sets>(args, own.part, own.block, steps);
    case Q4_K: return multiply<Q4_K, Sets>(args, own.part, own.block, steps);
    case Q5_K: return multiply<Q5_K, Sets>(args, own.part, own.block, steps);
    case Q6_K: return multiply<Q6_K, Sets>(args, own.part, own.block, steps);
    default: return multiply<Q8_0, Sets>(args, own.part, own.block, steps);
    }
}
}  // namespace wide_projection

// The grid is that of `project`.
KERNEL(project_wide, WIDE_THREADS, 3, ProjectArgs) {
    SHARED wide_projection::Step steps[2];
    PartBlock own = PartBlock::of(args);
    int vectors = lesser(args.vectors - block_x() * own.part.batch, own.part.batch);
    if (vectors > WIDE_BATCH / 2) wide_projection::multiply<4>(args, own, steps);
    else wide_projection::multiply<2>(args, own, steps);
}
