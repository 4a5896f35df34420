// The head of a draft step, which would else spend most of its time in reading the output matrix.
//
// A copy of that matrix in Q2_0 gives rough logits. The tokens are dealt into classes by their number, and the best of
// each class gets its exact logit. No token is left out, so this suits any language, and neighbours such as the digits
// never compete. A token that is overlooked only makes a draft worse, and drafts never change the text.
#include "common/matmul.h"

namespace {
enum { CLASSES = SHORTLIST_CLASSES, CLASSES_OF_BLOCK = CLASSES / SHORTLIST_BLOCKS };

// Calls `take(column, weight)` for a span's 128 columns.
template <class Take> DEVICE void each_weight(Span& span, int format, Take take) {
#pragma unroll
    for (int first = 0; first < 128; first += 16) {
        Sixteen sixteen(span, format, first / 16);
#pragma unroll
        for (int i = first; i < first + 16; i++) {
            // Or the compiler would keep all the weights from one call for the next.
            if (i % 4 == 0) pin_in_register(span.words[i / 4]);
            take(i, fused((i8)(span.words[i / 4] >> i % 4 * 8), sixteen.scale, -sixteen.minimum));
        }
    }
}

// The largest of some logits, and their sum of exponentials relative to it.
struct Leader {
    float logit, weight;
    u32 token;

    DEVICE void meet(Leader other) {
        bool is_better = other.logit > logit || (other.logit == logit && other.token < token);
        float gap = is_better ? logit - other.logit : other.logit - logit;
        float higher = is_better ? other.weight : weight, lower = is_better ? weight : other.weight;
        weight = lower > 0 ? fused(lower, fast_exp(gap), higher) : higher;
        if (is_better) logit = other.logit, token = other.token;
    }

    // Among the lanes that differ in the bits from `first` up to `end`.
    DEVICE void meet_lanes(int first, int end) {
        for (int mask = first; mask < end; mask *= 2)
            meet({shuffle_xor(logit, mask), shuffle_xor(weight, mask), shuffle_xor(token, mask)});
    }
};
}  // namespace

// Makes the copy. Grid: groups of 8 tiles, spans. The rows are whole spans.
KERNEL(coarsen, 128, 1, ShortlistArgs) {
    enum { BLOCK_BYTES = 18 };
    int tile = 8 * block_x() + thread_id() / TILE, row = thread_id() % TILE;
    if (tile * TILE >= args.head.rows) return;
    const Weights& head = args.head;
    Span span;
    unpack_span(span, head.format, head.data + tile * head.tile_bytes, block_y(), row, head.columns, head.codebook);
    // The levels are -1 to 2 steps. A step of 1.2 times the RMS suits normal weights, with the sign of the longer tail.
    float squares[2] = {}, cubes[2] = {}, inverses[2], products[2] = {};
    each_weight(span, head.format, [&](int i, float weight) {
        squares[i / 64] += weight * weight;
        cubes[i / 64] += weight * weight * weight;
        settle(squares[i / 64]), settle(cubes[i / 64]);
    });
    for (int b = 0; b < 2; b++)
        inverses[b] = squares[b] > 1e-30f ? (cubes[b] < 0 ? -1 : 1) * fast_inverse_root(squares[b] / 64) / 1.2f : 0;
    u32 words[8] = {};
    each_weight(span, head.format, [&](int i, float weight) {
        float level = greater(-1.0f, lesser(round_even(weight * inverses[i / 64]), 2.0f));
        products[i / 64] += level * weight;
        words[i / 16] |= (u32)(level + 1) << (i % 4 * 8 + i / 4 % 4 * 2);
        settle(products[i / 64]), settle(words[i / 16]);
    });
#pragma unroll
    for (int b = 0; b < 2; b++) {
        u8* block = args.coarse.data + tile * args.coarse.tile_bytes + (2 * block_y() + b) * TILE * BLOCK_BYTES;
        // This scale keeps the logits at their size. That of least squares would shrink them by the error's share.
        ((u16*)block)[row] = float_to_half(products[b] != 0 ? squares[b] / products[b] : 0);
#pragma unroll
        for (int k = 0; k < 4; k++) ((u32*)(block + 2 * TILE))[k * TILE + row] = words[4 * b + k];
    }
}

// Grid: SHORTLIST_BLOCKS, rows. There are at least CLASSES tokens.
KERNEL(shortlist, 32 * CLASSES_OF_BLOCK, 2, ShortlistArgs) {
    enum { IN_FLIGHT = 16 };
    SHARED Leader leaders[2][CLASSES_OF_BLOCK][CLASSES_OF_BLOCK];
    const Weights& head = args.head;
    const float* logits = args.logits + (i64)block_y() * head.rows;
    auto capped = [&](float logit) { return args.soft_cap > 0 ? soft_capped(logit, args.soft_cap) : logit; };
    Stage stage = matmul::stage_after_codebook(dynamic_shared<float>(), head, Q2_0, 1);
    await_inputs();
    stage.copy(args.x, [&](int) { return block_y() * head.columns; });

    Leader leader = {minus_infinity(), 0, 0};
    int first =
        thread_id() / CLASSES_OF_BLOCK * CLASSES + block_x() * CLASSES_OF_BLOCK + thread_id() % CLASSES_OF_BLOCK;
    for (; first < head.rows; first += 32 * CLASSES * IN_FLIGHT) {
        float found[IN_FLIGHT];
        Leader own = {minus_infinity(), 0, (u32)first};
#pragma unroll
        for (int i = 0, token = first; i < IN_FLIGHT; i++, token += 32 * CLASSES) {
            found[i] = token < head.rows ? logits[token] : minus_infinity();
            if (found[i] > own.logit) own.logit = found[i], own.token = token;
        }
#pragma unroll
        for (float logit : found) own.weight += fast_exp(logit - own.logit);
        leader.meet(own);
    }
    leader.meet_lanes(CLASSES_OF_BLOCK, 32);
    if (lane_id() < CLASSES_OF_BLOCK) leaders[0][lane_id()][warp_id()] = leader;
    await_copies();
    block_sync();

    // Each warp now has one class.
    leader = leaders[0][warp_id()][lane_id() % CLASSES_OF_BLOCK];
    leader.meet_lanes(1, CLASSES_OF_BLOCK);
    float sum = 0;
    for (int index = lane_id(); 128 * index < head.columns; index += 32) {
        Span span;
        unpack_span(span, head.format, head.data + leader.token / TILE * head.tile_bytes, index, leader.token % TILE,
                    head.columns, head.codebook);
        matmul::each_span_sum(span, head.format, index, stage, [&](int, float own) { sum += own; });
    }
    Leader exact = {capped(args.scale * warp_sum(sum)), 1, leader.token};
    exact.weight += (leader.weight - 1) * fast_exp(lesser(leader.logit - exact.logit, 60.0f));
    if (lane_id() == 0) leaders[1][0][warp_id()] = exact;
    block_sync();

    if (warp_id() > 0) return;
    Shortlist& out = args.shortlists[block_y()];
    leader = leaders[1][0][lane_id() % CLASSES_OF_BLOCK];
    if (lane_id() < CLASSES_OF_BLOCK) out.best[block_x() * CLASSES_OF_BLOCK + lane_id()] = {leader.token, leader.logit};
    leader.meet_lanes(1, CLASSES_OF_BLOCK);
    if (lane_id() == 0) out.log_sum_exps[block_x()] = leader.logit + fast_log(leader.weight);
}
