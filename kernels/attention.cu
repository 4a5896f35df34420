// Attention over the positions that a row sees, on the matrix units, with a running softmax.
//
// Queries are [rows][heads][key_width], each perhaps followed by a gate, and outputs [rows][heads][value_width].
// A block takes one row, one KV head and one split of the positions. The query heads that share the KV head are the
// rows of its tiles. It takes 64 positions a step: each of its four warps scores 16 of them, and then sums a quarter of
// the values' width. A matmul does not care how its inner dimension or its columns are ordered, so every lane loads
// whole runs of a key or a value straight into its fragments. `merge_splits` or `finish_heads` then divides by the sum.
//
// The `_wide` kernels score HEAD_WIDTH values at a time, and have a block for every HEAD_WIDTH of a head's outputs.
#include "common/kv_cache.h"
#include "common/vectors.h"
#include "tiles/tiles.h"

namespace {
enum { WARPS = 4, SCORE_STRIDE = ATTEND_POSITIONS + 16 };

// A row's positions are cut by their number alone, so its result does not depend on the rest of the window.
DEVICE int positions_per_split(int seen, int splits) { return divide_up(seen, splits * ATTEND_POSITIONS) * ATTEND_POSITIONS; }

// Two of four stored bytes as halves. 0x64 in front of a byte makes 1024 more than it.
DEVICE u32 widen(u32 bytes, int pair, u32 scales) {
    return multiply_halves(subtract_halves(byte_permute(bytes, 0x64646464, pair ? 0x4342 : 0x4140), 0x64806480),
                           scales);
}

// The same for the low four bits of each half of a word.
DEVICE u32 widen_nibbles(u32 codes, u32 scales) {
    return multiply_halves(subtract_halves((codes & 0x000f000f) | 0x64006400, 0x64086408), scales);
}

// Eight values of a record, as they are loaded and then as four pairs of halves.
template <int Bits> struct Eight {
    Words4 words = {};

    DEVICE void load(const u8* record, int first, int width) {
        if (first >= width) return;
        if constexpr (Bits == 4) {
            words = {{((const u32*)record)[first / 8], 0, ((const u16*)(record + width / 2))[first / 32]}};
        } else if constexpr (Bits == 8) {
            u64 bytes = *(const u64*)(record + first);
            words = {{(u32)bytes, (u32)(bytes >> 32), ((const u16*)(record + width))[first / 64]}};
        } else {
            words = *(const Words4*)(record + 2 * first);
        }
    }

    DEVICE u32 pair(int i) const {
        if constexpr (Bits == 4) return widen_nibbles(words.w[0] >> nibble_shift(2 * i), words.w[2] * 0x10001);
        return Bits == 8 ? widen(words.w[i / 2], i % 2, words.w[2] * 0x10001) : words.w[i];
    }
};

// Steps take turns with two sets of scores and records, so that each needs one barrier.
template <int ScoredWidth> struct Shared {
    Words4 queries[ScoredWidth / 16][32];
    alignas(16) float scores[2][ATTEND_HEADS * SCORE_STRIDE];
    const u8* records[2][ATTEND_POSITIONS];
};

// `Full` heads, of HEAD_WIDTH and without a soft cap, have code of their own, with no branch between its matmuls.
template <int Bits, bool Full, int ScoredWidth>
DEVICE void attend_positions(const AttentionArgs& args, Shared<ScoredWidth>& shared) {
    constexpr bool WIDE = ScoredWidth > HEAD_WIDTH;
    int row = args.first_row + block_z(), g = lane_id() / 4, t = lane_id() % 4;
    int key_width = Full ? HEAD_WIDTH : WIDE ? scored_width(args) : args.key_width;
    int value_width = Full ? HEAD_WIDTH : args.value_width, slabs = WIDE ? divide_up(value_width, HEAD_WIDTH) : 1;
    int tile = block_y() / slabs, own_column = block_y() % slabs * HEAD_WIDTH + 64 * (warp_id() % WARPS);
    int group = args.heads / args.cache.kv_heads, tiles = divide_up(group, ATTEND_HEADS), kv_head = tile / tiles;
    int first_head = kv_head * group + tile % tiles * ATTEND_HEADS, end_head = (kv_head + 1) * group;
    PassRow place = args.pass.rows[row];
    int seen = positions_seen(args, place.position), share = positions_per_split(seen, args.splits);
    int first_seen = block_x() * share, end_seen = lesser(seen, first_seen + share);
    await_inputs();
    if (first_seen >= seen) return;

    auto find_record = [&](int step) {
        int position = position_seen(args, block_z(), place.position, lesser(step + thread_id(), end_seen - 1));
        return nearest_copy(args, place.slot, position) + kv_head * (args.cache.key_bytes + args.cache.value_bytes);
    };
    if (thread_id() < ATTEND_POSITIONS) shared.records[0][thread_id()] = find_record(first_seen);

    // Fragment 4c + j of lane (g, t) holds the values 64c + 16t + 4j and the three after them.
    for (int fragment = warp_id(); fragment < 4 * divide_up(key_width, 64); fragment += WARPS) {
        int column = fragment / 4 * 64 + 16 * t + fragment % 4 * 4;
        Floats4 four[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (int head = first_head + g + 8 * half; head < end_head)
                four[half] = four_queries(args, (i64)row * args.heads + head, column);
        shared.queries[fragment][lane_id()] = {
            {pack_halves(four[0].f[0], four[0].f[1]), pack_halves(four[1].f[0], four[1].f[1]),
             pack_halves(four[0].f[2], four[0].f[3]), pack_halves(four[1].f[2], four[1].f[3])}};
    }
    block_sync();

    float sums[8][4] = {}, largest[2] = {minus_infinity(), minus_infinity()}, weights[2] = {};
    bool sums_values = own_column < value_width;
    for (int step = first_seen, turn = 0; step < end_seen; step += ATTEND_POSITIONS, turn ^= 1) {
        auto record = [&](int index) { return in_global_memory(shared.records[turn][index]); };
        float* scores = shared.scores[turn];
        Eight<Bits> keys[2][HEAD_WIDTH / 32], values[4][4];
        auto load_keys = [&](int first) {
#pragma unroll
            for (int i = 0; i < HEAD_WIDTH / 16; i++) {
                const u8* entry = record(16 * warp_id() + i % 2 * 8 + g);
                int column = first + i / 4 * 64 + 16 * t + i / 2 % 2 * 8;
                if (ScoredColumn own(args, column); WIDE)
                    (keys[i % 2][i / 2] = {}).load(entry + own.offset, own.column, own.width);
                else
                    keys[i % 2][i / 2].load(entry, column, key_width);
            }
        };
        if (!WIDE) load_keys(0);
        auto load_values = [&] {
#pragma unroll
            for (int i = 0; i < 16; i++)
                values[i / 4][i % 4].load(record(i / 4 * 16 + 4 * t + i % 4) + args.cache.key_bytes,
                                          own_column + 8 * g, value_width);
        };
        // Only codes leave registers enough to load both at once.
        if (Bits < 16 && !WIDE) load_values();
        if (thread_id() < ATTEND_POSITIONS && step + ATTEND_POSITIONS < end_seen)
            shared.records[turn ^ 1][thread_id()] = find_record(step + ATTEND_POSITIONS);

        float dots[2][4] = {};
#pragma unroll 1
        for (int first = 0; first < (WIDE ? key_width : 1); first += HEAD_WIDTH) {
            if (WIDE) load_keys(first);
#pragma unroll
            for (int i = 0; i < HEAD_WIDTH / 16; i++) {
                if (!Full && (first + i / 4 * 64 >= key_width || step + 16 * warp_id() >= end_seen)) break;
                Words4 queries = shared.queries[first / 16 + i][lane_id()];
#pragma unroll
                for (int half = 0; half < 2; half++)
                    mma_halves(dots[half], queries, keys[half][i / 2].pair(i % 2 * 2),
                               keys[half][i / 2].pair(i % 2 * 2 + 1));
            }
        }
        if (Bits == 16 || WIDE) load_values();
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int index = 16 * warp_id() + i / 4 * 8 + 2 * t + i % 2;
            float score = dots[i / 4][i % 4] * args.scale;
            if (!Full && args.soft_cap > 0) score = soft_capped(score, args.soft_cap);
            scores[(g + i / 2 % 2 * 8) * SCORE_STRIDE + index] = step + index < end_seen ? score : minus_infinity();
        }
        block_sync();
        if (!sums_values) continue;

        Words4 shares[4];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Floats4 own[4];
            float top = largest[half];
#pragma unroll
            for (int i = 0; i < 16; i++) {
                if (i % 4 == 0) own[i / 4] = *(const Floats4*)(scores + (g + 8 * half) * SCORE_STRIDE + 4 * i + 4 * t);
                top = greater(top, own[i / 4].f[i % 4]);
            }
            top = greater(top, shuffle_xor(top, 1));
            top = greater(top, shuffle_xor(top, 2));
            float fade = fast_exp(largest[half] - top);
            largest[half] = top;
            weights[half] *= fade;
#pragma unroll
            for (int j = 0; j < 8; j++) {
                float a = fast_exp(own[j / 2].f[j % 2 * 2] - top), b = fast_exp(own[j / 2].f[j % 2 * 2 + 1] - top);
                shares[j / 2].w[j % 2 * 2 + half] = pack_halves(a, b);
                weights[half] += a + b;
                sums[j][2 * half] *= fade;
                sums[j][2 * half + 1] *= fade;
            }
        }
#pragma unroll
        for (int part = 0; part < 4; part++) {
            if (!Full && step + 16 * part >= end_seen) break;
#pragma unroll
            for (int j = 0; j < 8; j++) {
                const auto& four = values[part];
                u32 select = j % 2 ? 0x7632 : 0x5410;
                mma_halves(sums[j], shares[part],
                                    byte_permute(four[0].pair(j / 2), four[1].pair(j / 2), select),
                                    byte_permute(four[2].pair(j / 2), four[3].pair(j / 2), select));
            }
        }
    }
    if (!sums_values) return;

#pragma unroll
    for (int half = 0; half < 2; half++) {
        weights[half] += shuffle_xor(weights[half], 1);
        weights[half] += shuffle_xor(weights[half], 2);
        int head = first_head + g + 8 * half, column = own_column + 16 * t;
        if (head >= end_head || column >= value_width) continue;
        i64 split = ((i64)block_z() * args.heads + head) * args.splits + block_x();
        float* partial = args.partials + split * (value_width + 4);
#pragma unroll
        for (int quad = 0; quad < 4; quad++) {
            int j = quad % 2 * 4, i = 2 * half + quad / 2;
            ((Floats4*)(partial + column))[quad] = {{sums[j][i], sums[j + 1][i], sums[j + 2][i], sums[j + 3][i]}};
        }
        if (column == 0) partial[value_width] = largest[half], partial[value_width + 1] = weights[half];
    }
}

template <int Bits> DEVICE void attend(const AttentionArgs& args) {
    SHARED Shared<HEAD_WIDTH> shared;
    bool is_full = args.key_width == HEAD_WIDTH && args.value_width == HEAD_WIDTH && args.soft_cap == 0;
    if (is_full) attend_positions<Bits, true>(args, shared);
    else attend_positions<Bits, false>(args, shared);
}

template <int Bits> DEVICE void attend_wide(const AttentionArgs& args) {
    SHARED Shared<SCORED_WIDTH> shared;
    attend_positions<Bits, false>(args, shared);
}

// What a head's sink adds to the softmax's sum, whose terms are relative to the score `top`.
DEVICE float sink_weight(const AttentionArgs& args, int head, float top) {
    return args.sinks ? fast_exp(args.sinks[head] - top) : 0;
}

DEVICE const float* gates_of(const AttentionArgs& args, int row, int head) {
    return args.query + ((i64)row * args.heads + head) * query_stride(args) + args.key_width;
}
}  // namespace

// Grid: splits; tiles of heads for each KV head; rows.
KERNEL(attend_fp16, 32 * WARPS, 2, AttentionArgs) { attend<16>(args); }
KERNEL(attend_int8, 32 * WARPS, 3, AttentionArgs) { attend<8>(args); }
KERNEL(attend_int4, 32 * WARPS, 3, AttentionArgs) { attend<4>(args); }
KERNEL(attend_wide_fp16, 32 * WARPS, 2, AttentionArgs) { attend_wide<16>(args); }
KERNEL(attend_wide_int8, 32 * WARPS, 2, AttentionArgs) { attend_wide<8>(args); }
KERNEL(attend_wide_int4, 32 * WARPS, 2, AttentionArgs) { attend_wide<4>(args); }

// Grid: heads, rows. A thread for each of a head's values.
KERNEL(merge_splits, WIDE_HEAD, 1, AttentionArgs) {
    SHARED float factors[ATTEND_SPLITS];
    await_inputs();
    int row = args.first_row + block_y(), width = args.value_width, column = thread_id();
    int seen = positions_seen(args, args.pass.rows[row].position);
    int splits = divide_up(seen, positions_per_split(seen, args.splits));
    const float* partials = args.partials + ((i64)block_y() * args.heads + block_x()) * args.splits * (width + 4);
    if (warp_id() == 0) {
        float largest[2], weights[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            int split = lane_id() + 32 * i;
            largest[i] = split < splits ? partials[split * (width + 4) + width] : minus_infinity();
            weights[i] = split < splits ? partials[split * (width + 4) + width + 1] : 0;
        }
        float top = warp_max(greater(largest[0], largest[1])),
              fades[2] = {fast_exp(largest[0] - top), fast_exp(largest[1] - top)};
        float total = warp_sum(fades[0] * weights[0] + fades[1] * weights[1]) + sink_weight(args, block_x(), top);
        factors[lane_id()] = fades[0] / total;
        factors[lane_id() + 32] = fades[1] / total;
    }
    block_sync();
    if (column >= width) return;
    i64 head = ((i64)row * args.heads + block_x()) * width;
    float gate = args.gated ? sigmoid(gates_of(args, row, block_x())[column]) : 1, sum = 0;
#pragma unroll 8
    for (int split = 0; split < splits; split++)
        sum = fused(factors[split], partials[split * (width + 4) + column], sum);
    store_activation(args.out, head + column, sum * gate);
}

// The same where rows have one split, as a chunk's do. Grid: rows.
KERNEL(finish_heads, 256, 1, AttentionArgs) {
    await_inputs();
    int width = args.value_width, values = args.heads * width;
    int row = args.first_row + block_x();
    store_vector<Block>(args.out, row, values, [&](int i) {
        int head = i / width, column = i % width;
        const float* partial = args.partials + ((i64)block_x() * args.heads + head) * (width + 4);
        Floats4 sums = *(const Floats4*)(partial + column), gates = {};
        if (args.gated) gates = load_four(gates_of(args, row, head) + column);
        float factor = 1 / (partial[width + 1] + sink_weight(args, head, partial[width]));
#pragma unroll
        for (int k = 0; k < 4; k++) sums.f[k] = factor * sums.f[k] * (args.gated ? sigmoid(gates.f[k]) : 1);
        return sums;
    });
}
