// A window's matmul where there are tiles enough to keep a GPU busy, as with experts: each row stays with one thread or
// two, which add its spans up as they go. That takes half the instructions of matmul.h, and gives the same bits.
#pragma once
#include "matmul.h"

// A slot has a tile. Or with `Shared` a warp has one, and its two slots take the spans in turns. The weights are in a
// quantised format, and their rows are whole turns long. The rest is as for `multiply`, but that a
// later call must wait until the sums have been read.
template <int Format, bool Shared, class TileAt, class Fill>
DEVICE Sums multiply_whole_rows(const Weights& weights, int tiles, int vectors, TileAt tile_at, Fill fill) {
    // So small a span leaves the memory's queues half empty, unless two are on their way.
    constexpr int AHEAD = Format == Q2_0 ? 2 : 1, NO_END = 1 << 30;
    u32 *codebook = dynamic_shared<u32>(), row = thread_id() & 15, second = Shared && lane_id() >= 16;
    int tile = thread_id() >> (4 + Shared), turns = weights.columns >> (7 + Shared);
    u32 step = quotient(weights.tile_bytes, turns), half = has_large_blocks(Format) ? second : 0;
    const u8* next = tile_at(lesser(tile, tiles - 1)) + (second - half) * (step >> 1);
    PackedSpan packed[AHEAD];
    auto load = [&](PackedSpan& packed) {
        Span unused;
        unpack_span(unused, Format, {packed, unpack::LOAD, next, row}, half, NO_END, codebook);
        next += step;
    };
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        if (i < turns) load(packed[i]);

    Stage stage = matmul::stage_after_codebook((float*)codebook, weights, Format, vectors);
    // Each slot has a sum for each vector. Those of a warp's second slot come last, and nobody reads them.
    float* totals = stage.end() + (second ? block_warps() + tile : tile) * vectors * TILE + row;
#pragma unroll 1
    for (int t = 0; t < vectors; t++) totals[t * TILE] = 0;
    stage.take(fill);
#pragma unroll 1
    for (int first = 0; first < turns; first += AHEAD)
#pragma unroll
        for (int turn = first; turn < first + AHEAD; turn++) {
            if (turn >= turns) break;
            Span span;
            unpack_span(span, Format, {packed[turn - first], unpack::DECODE, next, row}, half, NO_END, codebook);
            if (turn + AHEAD < turns) load(packed[turn - first]);
            float* total = totals;
            matmul::each_span_sum(span, Format, (turn << Shared) + second, stage, [&](int, float sum) {
                *total = Shared ? *total + sum + shuffle_xor(sum, 16) : *total + sum;
                total += TILE;
            });
        }
    block_sync();
    return {stage.end(), 1, vectors};
}
