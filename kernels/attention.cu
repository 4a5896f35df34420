// Attention over the positions that a row sees, on the matrix units, with a running softmax.
//
// Queries are [rows][heads][key_width], each perhaps followed by a gate, and outputs [rows][heads][value_width].
// A block takes one row, one KV head and one split of the positions. The query heads that share the KV head are the
// rows of its tiles. It takes 64 positions a step: each of its four warps scores 16 of them, and then sums a quarter of
// the values' width. A matmul does not care how its inner dimension or its columns are ordered, so every lane loads
// whole runs of a key or a value straight into its tiles. `merge_splits` or `finish_heads` then divides by the sum.
//
// The `_wide` kernels score HEAD_WIDTH values at a time, and have a block for every HEAD_WIDTH of a head's outputs.
#include "common/kv_cache.h"
#include "common/vectors.h"
#include "tiles/tiles.h"

namespace {
enum { WARPS = 4, SCORE_STRIDE = ATTEND_POSITIONS + (PTX_ARCH ? 16 : 4) };
// Where lanes supply more of a tile, their registers hold fewer of a key's columns and of a step's quarters of values.
enum { KEY_ROUND = LANE_QUADS < 4 ? HEAD_WIDTH : HEAD_WIDTH / 2, PARTS_AHEAD = 4 / LANE_QUADS };
// A lane's runs of eight in such a round, the length of its run in a value, and the lanes whose queries differ.
enum { KEY_RUNS = KEY_ROUND / 32 * LANE_QUADS, VALUE_RUN = 4 * LANE_ROWS, QUERY_LANES = 64 / LANE_ROWS / LANE_QUADS };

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

// Four or eight values of a record, as they are loaded and then as pairs of halves.
template <int Bits, int Count> struct Run {
    enum { WORDS = (Count * Bits + 31) / 32 };
    struct alignas(4 * WORDS) Stored { u32 w[WORDS]; };
    u32 words[WORDS] = {}, scale = 0;

    // AMD would need a branch to leave a load out, so there the caller keeps within the width.
    DEVICE void load(const u8* record, int first, int width) {
        if (PTX_ARCH && first >= width) return;
        Stored stored = *(const Stored*)(record + (Bits == 4 ? first / 8 * 4 : Bits / 8 * first));
#pragma unroll
        for (int i = 0; i < WORDS; i++) words[i] = stored.w[i];
        if constexpr (Bits == 4 && Count == 4) words[0] >>= nibble_shift(first);
        if constexpr (Bits == 4) scale = ((const u16*)(record + width / 2))[first / 32];
        if constexpr (Bits == 8) scale = ((const u16*)(record + width))[first / 64];
    }

    DEVICE u32 pair(int i) const {
        if constexpr (Bits == 4) return widen_nibbles(words[0] >> nibble_shift(2 * i), scale * 0x10001);
        else if constexpr (Bits == 8) return widen(words[i / 2], i % 2, scale * 0x10001);
        else return words[i];
    }

    DEVICE Quad quad(int i) const { return {pair(2 * i), pair(2 * i + 1)}; }
};

// Where a lane's quad `q` of a tile of keys begins. On NVIDIA a quad is less than one load, so there a lane takes its
// quads of four tiles from one run.
DEVICE int key_column(int tile, int q) {
    return PTX_ARCH ? tile / 4 * 64 + 16 * first_quad() + tile % 4 * 4 : 16 * tile + 4 * (first_quad() + q);
}

// Steps take turns with two sets of scores and records, so that each needs one barrier.
template <int ScoredWidth> struct Shared {
    RowTile queries[ScoredWidth / 16][QUERY_LANES];
    alignas(16) float scores[2][ATTEND_HEADS * SCORE_STRIDE];
    const u8* records[2][ATTEND_POSITIONS];
};

// `Full` heads, of HEAD_WIDTH and without a soft cap, have code of their own, with no branch between its matmuls.
template <int Bits, bool Full, int ScoredWidth>
DEVICE void attend_positions(const AttentionArgs& args, Shared<ScoredWidth>& shared) {
    constexpr bool WIDE = ScoredWidth > HEAD_WIDTH, IN_ROUNDS = ScoredWidth > KEY_ROUND;
    int row = args.first_row + block_z();
    int key_width = Full ? HEAD_WIDTH : WIDE ? scored_width(args) : args.key_width;
    int value_width = Full ? HEAD_WIDTH : args.value_width, slabs = WIDE ? divide_up(value_width, HEAD_WIDTH) : 1;
    int head_tile = block_y() / slabs, own_column = block_y() % slabs * HEAD_WIDTH + 64 * (warp_id() % WARPS);
    int group = args.heads / args.cache.kv_heads, tiles = divide_up(group, ATTEND_HEADS), kv_head = head_tile / tiles;
    int first_head = kv_head * group + head_tile % tiles * ATTEND_HEADS, end_head = (kv_head + 1) * group;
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

    auto own_queries = [&](int tile) -> RowTile& { return shared.queries[tile][lane_id() % QUERY_LANES]; };
    for (int tile = warp_id(); tile < 4 * divide_up(key_width, 64); tile += WARPS)
        own_queries(tile) = rows_of([&](int r, int q) {
            int head = first_head + tile_row(r);
            if (head >= end_head) return Quad{};
            return as_quad(four_queries(args, (i64)row * args.heads + head, key_column(tile, q)));
        });
    block_sync();

    TileSums<float> sums[4] = {};
    float largest[LANE_ROWS], weights[LANE_ROWS] = {};
    for (float& score : largest) score = minus_infinity();
    bool sums_values = own_column < value_width;
    int value_column = own_column + VALUE_RUN * supplied_vector(0);
    if (!PTX_ARCH) value_column = lesser(value_column, value_width - VALUE_RUN);
    for (int step = first_seen, turn = 0; step < end_seen; step += ATTEND_POSITIONS, turn ^= 1) {
        auto record = [&](int index) { return in_global_memory(shared.records[turn][index]); };
        float* scores = shared.scores[turn];
        Run<Bits, 8> keys[LANE_ROWS][KEY_RUNS];
        auto load_keys = [&](int first) {
#pragma unroll
            for (int i = 0; i < LANE_ROWS * KEY_RUNS; i++) {
                int line = i % LANE_ROWS, run = i / LANE_ROWS, tile = 2 * run / LANE_QUADS;
                int column = first + key_column(tile, 2 * run % LANE_QUADS);
                const u8* entry = record(16 * warp_id() + supplied_vector(line));
                keys[line][run] = {};
                if (!PTX_ARCH && first + 16 * tile >= key_width) continue;
                ScoredColumn own(args, column);
                if (WIDE) keys[line][run].load(entry + own.offset, own.column, own.width);
                else keys[line][run].load(entry, column, key_width);
            }
        };
        if (!IN_ROUNDS) load_keys(0);
        // For each 16 positions, those that this lane supplies.
        Run<Bits, VALUE_RUN> values[4][4 * LANE_QUADS];
        auto load_values = [&](int part) {
#pragma unroll
            for (int i = 0; i < 4 * LANE_QUADS; i++)
                values[part][i].load(record(16 * part + 4 * first_quad() + i) + args.cache.key_bytes,
                                     value_column, value_width);
        };
        auto load_first_values = [&] {
#pragma unroll
            for (int part = 0; part < PARTS_AHEAD; part++)
                if (PTX_ARCH || Full || sums_values) load_values(part);
        };
        // Only codes leave registers enough to load both at once.
        if (Bits < 16 && !IN_ROUNDS) load_first_values();
        if (thread_id() < ATTEND_POSITIONS && step + ATTEND_POSITIONS < end_seen)
            shared.records[turn ^ 1][thread_id()] = find_record(step + ATTEND_POSITIONS);

        TileSums<float> dots = {};
#pragma unroll 1
        for (int first = 0; first < (IN_ROUNDS ? key_width : 1); first += KEY_ROUND) {
            if (IN_ROUNDS) load_keys(first);
#pragma unroll
            for (int tile = 0; tile < KEY_ROUND / 16; tile++) {
                if (!Full && (first + tile / 4 * 64 >= key_width || step + 16 * warp_id() >= end_seen)) break;
                auto quad = [&](int line, int q) {
                    int own = tile * LANE_QUADS + q;
                    return keys[line][own / 2].quad(own % 2);
                };
                add_halves(dots, own_queries(first / 16 + tile), vectors_of(quad));
            }
        }
        if (Bits == 16 || IN_ROUNDS) load_first_values();
        each_tile_sum([&](int r, int v) {
            int index = 16 * warp_id() + tile_vector(v);
            float score = dots[r][v] * args.scale;
            if (!Full && args.soft_cap > 0) score = soft_capped(score, args.soft_cap);
            scores[tile_row(r) * SCORE_STRIDE + index] = step + index < end_seen ? score : minus_infinity();
        });
        block_sync();
        if (!sums_values) continue;

        TileSums<float> shares[4];
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const float* own = scores + tile_row(r) * SCORE_STRIDE + LANE_VECTORS * lane_in_row();
            float top = largest[r];
#pragma unroll
            for (int i = 0; i < 4 * LANE_VECTORS; i += 4) {
                int part = i / LANE_VECTORS, v = i % LANE_VECTORS;
                Floats4 some = load_four(own + 16 * part + v);
#pragma unroll
                for (int k = 0; k < 4; k++) top = greater(top, shares[part][r][v + k] = some.f[k]);
            }
            top = row_reduce(top, [](float a, float b) { return greater(a, b); });
            float fade = fast_exp(largest[r] - top);
            largest[r] = top;
            weights[r] *= fade;
#pragma unroll
            for (int i = 0; i < 4 * LANE_VECTORS; i += 2) {
                int n = i / LANE_VECTORS, v = i % LANE_VECTORS;
                float &a = shares[n][r][v], &b = shares[n][r][v + 1];
                a = fast_exp(a - top), b = fast_exp(b - top);
                weights[r] += a + b;
                sums[n][r][v] *= fade, sums[n][r][v + 1] *= fade;
            }
        }
#pragma unroll
        for (int part = 0; part < 4; part++) {
            if (!Full && step + 16 * part >= end_seen) continue;
            if (part + PARTS_AHEAD < 4) load_values(part + PARTS_AHEAD);
            RowTile heads = as_rows(shares[part]);
#pragma unroll
            for (int n = 0; n < 4; n++)
                add_halves(sums[n], heads, vectors_of([&](int line, int q) {
                    int column = n * LANE_ROWS + line;
                    auto two = [&](int i) {
                        const auto &low = values[part][4 * q + i], &high = values[part][4 * q + i + 1];
                        return byte_permute(low.pair(column / 2), high.pair(column / 2), column % 2 ? 0x7632 : 0x5410);
                    };
                    return Quad{two(0), two(2)};
                }));
        }
    }
    if (!sums_values) return;

#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++) {
        weights[r] = row_reduce(weights[r], [](float a, float b) { return a + b; });
        int head = first_head + tile_row(r), column = own_column + 4 * LANE_VECTORS * lane_in_row();
        if (head >= end_head) continue;
        i64 split = ((i64)block_z() * args.heads + head) * args.splits + block_x();
        float* partial = args.partials + split * (value_width + 4);
        // The runs that went in side by side come out so.
        auto sum = [&](int i) { return sums[i % VALUE_RUN / LANE_ROWS][r][i / VALUE_RUN + i % LANE_ROWS * 2]; };
#pragma unroll
        for (int i = 0; i < 4 * LANE_VECTORS; i += 4)
            if (column + i / 16 * 16 < value_width)
                *(Floats4*)(partial + column + i) = four([&](int k) { return sum(i + k); });
        if (column == 0) partial[value_width] = largest[r], partial[value_width + 1] = weights[r];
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
