// A window's matmul where there are tiles enough to keep a GPU busy, as with experts: each row stays with one thread or
// two, which add its spans up as they go. That takes half the instructions of matmul.h, and gives the same bits.
#pragma once
#include "matmul.h"

// A slot has a tile. Or with `Shared` a warp has one, and its two slots take the spans in turns. The weights are in a
// quantised format, and their rows are whole turns long unless that is MXFP4 or NVFP4. The rest is as for `multiply`,
// but that a later call must wait until the sums have been read.
template <int Format, bool Shared, int Threads = EXPERT_THREADS, class TileAt, class Fill>
DEVICE Sums multiply_whole_rows(const Weights& weights, int tiles, int vectors, TileAt tile_at, Fill fill) {
    // So small a span leaves the memory's queues half empty, unless two are on their way.
    constexpr int AHEAD = Format == Q2_0 || (Format == MXFP4 && !Shared) ? 2 : 1, NO_END = 1 << 30;
    // Where one turn is not like the next, spans are found by their number, and not by stepping an address.
    constexpr bool IS_RAGGED = Format == MXFP4 || Format == NVFP4;
    constexpr bool BY_NUMBER = IS_RAGGED || (has_large_blocks(Format) && !Shared);
    u32 *codebook = dynamic_shared<u32>(), row = thread_id() & 15, second = Shared && lane_id() >= 16;
    int tile = thread_id() >> (4 + Shared), turns = weights.columns >> (7 + Shared);
    int last_span = (weights.columns - 1) >> 7;
    if constexpr (IS_RAGGED) turns = (last_span >> Shared) + 1;
    u32 step = quotient(weights.tile_bytes, turns), half = has_large_blocks(Format) ? second : 0;
    const u8* next = tile_at(lesser(tile, tiles - 1)) + (BY_NUMBER ? 0 : (second - half) * (step >> 1));
    auto number = [&](int turn) { return (turn << Shared) + (int)second; };
    auto within_row = [&](int turn) { return IS_RAGGED ? lesser(number(turn), last_span) : number(turn); };
    auto unpack_turn = [&](Span& span, PackedSpan& packed, unpack::Step what, int turn) {
        unpack_span(span, Format, {packed, what, next, row}, BY_NUMBER ? within_row(turn) : half,
                    BY_NUMBER ? weights.columns : NO_END, codebook);
    };
    PackedSpan packed[AHEAD];
    auto load = [&](PackedSpan& packed, int turn) {
        Span unused;
        unpack_turn(unused, packed, unpack::LOAD, turn);
        if constexpr (!BY_NUMBER) next += step;
    };
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        if (i < turns) load(packed[i], i);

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
            transpose_span<Format, Threads>(packed[turn - first], codebook);
            unpack_turn(span, packed[turn - first], unpack::DECODE, turn);
            if (turn + AHEAD < turns) load(packed[turn - first], turn + AHEAD);
            float* total = totals;
            matmul::each_span_sum(span, Format, within_row(turn), stage, [&](int, float sum) {
                if (IS_RAGGED && Shared && number(turn) > last_span) sum = 0;
                *total = Shared ? *total + sum + shuffle_xor(sum, 16) : *total + sum;
                total += TILE;
            });
        }
    block_sync();
    return {stage.end(), 1, vectors};
}
