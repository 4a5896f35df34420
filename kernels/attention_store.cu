// Prepares a pass's rows for attention: norms and rotates their queries in place, and stores their keys and values in
// the KV cache, as halves or as codes. With an indexer it also makes the key of each block that the pass completes.
//
// A warp takes one head of one row, and holds it in shared memory meanwhile.
#include "common/kv_cache.h"

namespace {
enum { WARPS = 4 };

// Whole turns fall away in the integer product, so the angle is as good at position 262,144 as at 1.
DEVICE void sine_and_cosine(float& sine, float& cosine, u64 turns_per_position, int position) {
    u32 phase = turns_per_position * position >> 32, quadrant = (phase + (1u << 29)) >> 30;
    float x = (float)(int)(phase - (quadrant << 30)) * (6.28318531f / 4294967296.0f), xx = x * x;
    float s = x * (1 + xx * (-1.0f / 6 + xx * (1.0f / 120 + xx * (-1.0f / 5040 + xx * (1.0f / 362880)))));
    float c = 1 + xx * (-0.5f + xx * (1.0f / 24 + xx * (-1.0f / 720 + xx * (1.0f / 40320))));
    sine = (quadrant & 1 ? c : s) * (quadrant & 2 ? -1 : 1);
    cosine = (quadrant & 1 ? s : c) * ((quadrant + 1) & 2 ? -1 : 1);
}

// A lane's values of a head. All their loads are in flight before any is used.
template <int Widest = HEAD_WIDTH> struct LaneValues {
    float f[Widest / 32];

    DEVICE LaneValues(const float* head, int width, float otherwise = 0) {
#pragma unroll
        for (int i = 0; i < Widest / 32; i++)
            f[i] = head && lane_id() + 32 * i < width ? head[lane_id() + 32 * i] : otherwise;
    }

    DEVICE void store(float* head, int width) const {
#pragma unroll
        for (int i = 0; i < Widest / 32; i++)
            if (lane_id() + 32 * i < width) head[lane_id() + 32 * i] = f[i];
    }
};

// Norms a head into shared memory.
template <int Widest> DEVICE void normalise(float* head, LaneValues<Widest> x, int width, const NormWeights& norm) {
    LaneValues<Widest> weights(norm.weight, width, 1), biases(norm.bias, width);
    if (norm.kind != NO_NORM) {
        float mean = 0, squares = 0;
        if (norm.kind == LAYER_NORM) {
            for (float value : x.f) mean += value;
            mean = warp_sum(mean) / width;
        }
#pragma unroll
        for (int i = 0; i < Widest / 32; i++)
            if (lane_id() + 32 * i < width) squares = fused(x.f[i] - mean, x.f[i] - mean, squares);
        float scale = inverse_rms(warp_sum(squares), width, norm.epsilon);
#pragma unroll
        for (int i = 0; i < Widest / 32; i++) x.f[i] = (x.f[i] - mean) * scale * weights.f[i] + biases.f[i];
    }
    x.store(head, width);
    warp_sync();
}

DEVICE void turn(const RopeTable& rope, float* head, int position, const int (&lags)[3]) {
    for (int pair = lane_id(); pair < rope.pairs; pair += 32) {
        int first = rope.neighbours ? 2 * pair : pair,
            second = first + (rope.neighbours ? 1 : rope.pairs);
        float a = head[first] * rope.magnitude, b = head[second] * rope.magnitude, sine, cosine;
        int lag = lags[0];
#pragma unroll
        for (int axis = 1; axis < 3; axis++)
            if (pair % 3 == axis && pair / 3 < rope.sections[axis]) lag = lags[axis];
        sine_and_cosine(sine, cosine, rope.turns[pair], position - lag);
        head[first] = a * cosine - b * sine;
        head[second] = a * sine + b * cosine;
    }
    warp_sync();
}

// An orthogonal transform of each largest run of a power of two. It keeps the scores, and spreads a key's few large
// values over all its codes.
DEVICE void hadamard(float* head, int width) {
    for (int span = 1; span < (width & -width); span *= 2) {
        for (int pair = lane_id(); pair < width / 2; pair += 32) {
            int first = 2 * pair - (pair & (span - 1));
            float a = head[first], b = head[first + span];
            head[first] = (a + b) * 0.70710678f;
            head[first + span] = (a - b) * 0.70710678f;
        }
        warp_sync();
    }
}

// A lane makes a word of codes, and four lanes share a scale. The value that is furthest from zero gets the code -8.
DEVICE void store_nibbles(u8* record, const float* head, int width) {
    for (int first = 8 * lane_id(); first - 8 * lane_id() < width; first += 8 * 32) {
        float values[8];
        // Its bits with the sign last.
        u32 furthest = 0, word = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            values[i] = first < width ? head[first + i] : 0;
            furthest = greater(furthest, as_bits(values[i]) << 1 | as_bits(values[i]) >> 31);
        }
        furthest = greater(furthest, shuffle_xor(furthest, 1));
        furthest = greater(furthest, shuffle_xor(furthest, 2));
        u16 bits = float_to_half(as_float(furthest >> 1 | furthest << 31) * -0.125f);
        float scale = half_to_float(bits), inverse = scale != 0 ? 1 / scale : 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            word |= (u32)(8 + lesser(greater(round_even(values[i] * inverse), -8.0f), 7.0f)) << nibble_shift(i);
        if (first >= width) continue;
        ((u32*)record)[first / 8] = word;
        if (first % 32 == 0) ((u16*)(record + width / 2))[first / 32] = bits;
    }
}

template <int Widest> DEVICE void store_record(u8* record, const float* head, int width, int stored_bits) {
    if (stored_bits == 4) return store_nibbles(record, head, width);
    if (stored_bits == 16) {
        for (int i = lane_id(); i < width; i += 32) ((u16*)record)[i] = float_to_half(head[i]);
        return;
    }
#pragma unroll
    for (int first = 0; first < Widest; first += 64) {
        if (first >= width) break;
        int i = first + lane_id();
        float a = i < width ? head[i] : 0, b = i + 32 < width ? head[i + 32] : 0;
        u16 bits = float_to_half(as_float(warp_max(greater(as_bits(a) << 1, as_bits(b) << 1)) >> 1) / 127);
        float scale = half_to_float(bits), inverse = scale > 0 ? 1 / scale : 0;
        auto code = [&](float value) {
            return 128 + (int)lesser(greater(round_even(value * inverse), -127.0f), 127.0f);
        };
        if (i < width) record[i] = code(a);
        if (i + 32 < width) record[i + 32] = code(b);
        if (lane_id() == 0) ((u16*)(record + width))[first / 64] = bits;
    }
}

// The first row of a block in this pass makes the block's key, if the pass completes it. A conversation's first row is
// the only one that reads the ring. Up to TENTATIVE rows cannot reach what it reads, so each of them enters the ring
// itself. With more, the first does that for all.
DEVICE void store_block_key(const AttentionArgs& args, const RopeTable& rope, float* head, int row, PassRow place) {
    const Indexer& indexer = args.indexer;
    PassRun run = args.pass.header->runs[place.run];
    int width = indexer.head_width, size = indexer.block, ring = size + TENTATIVE, end = run.position + run.rows;
    int start = place.position / size * size;
    auto remembered = [&](int position) {
        return state_of(indexer.recent, place.slot) + position % ring * width;
    };
    auto fresh = [&](int position) { return indexer.key + (i64)(run.first_row + position - run.position) * width; };

    if ((row == run.first_row || place.position == start) && start + size <= end) {
        LaneValues<> mean(nullptr, width);
        for (int first = start; first < start + size; first += 4) {
            auto key = [&](int at) {
                return LaneValues<>(at >= start + size ? nullptr : at < run.position ? remembered(at) : fresh(at), width);
            };
            LaneValues<> keys[4] = {key(first), key(first + 1), key(first + 2), key(first + 3)};
#pragma unroll
            for (int i = 0; i < HEAD_WIDTH / 32; i++)
                mean.f[i] = mean.f[i] + keys[0].f[i] + keys[1].f[i] + keys[2].f[i] + keys[3].f[i];
        }
        for (float& value : mean.f) value /= size;
        normalise(head, mean, width, indexer.key_norm);
        turn(rope, head, start, place.block_lags);
        BlockKey key(args, place.slot, start / size);
        for (int quad = lane_id(); quad < width / 4; quad += 32) key[quad] = ((const Floats4*)head)[quad];
    }
    if (run.rows <= TENTATIVE)
        return LaneValues<>(fresh(place.position), width).store(remembered(place.position), width);
    if (row == run.first_row)
        for (int at = greater(run.position, end - ring); at < end; at++)
            LaneValues<>(fresh(at), width).store(remembered(at), width);
}

template <int Widest> DEVICE void store_row(const AttentionArgs& args, const RopeTable& rope) {
    typedef LaneValues<Widest> Head;
    SHARED Floats4 heads[WARPS][Widest / 4];
    await_inputs();
    float* head = (float*)heads[warp_id()];
    int job = block_x() * WARPS + warp_id(), row = args.first_row + block_y(), kv_heads = args.cache.kv_heads;
    PassRow place = args.pass.rows[row];
    auto turn_in_place = [&](float* query, int width, const NormWeights& norm, bool meets_nibbles) {
        normalise(head, Head(query, width), width, norm);
        turn(rope, head, place.position, place.lags);
        if (meets_nibbles) hadamard(head, width);
        Head(head, width).store(query, width);
    };

    if (job < args.heads)
        return turn_in_place(args.query + ((i64)row * args.heads + job) * query_stride(args), args.key_width,
                             args.query_norm, args.cache.bits == 4);
    job -= args.heads;
    if (job < 2 * kv_heads) {
        const KvLayer& cache = args.cache;
        int kv_head = job / 2, is_value = job % 2, width = is_value ? args.value_width : args.key_width;
        if (args.lines.tags && job == 0 && lane_id() == 0)
            if (Line line(args, place.slot, place.position); line.has_copy()) line.tag->position = 0;
        u8* key = kv_at(cache, place.slot, place.position) + kv_head * (cache.key_bytes + cache.value_bytes);
        Head values((is_value ? args.value : args.key) + ((i64)row * kv_heads + kv_head) * width, width);
        normalise(head, values, width, is_value ? args.value_norm : args.key_norm);
        if (!is_value) turn(rope, head, place.position, place.lags);
        if (!is_value && cache.bits == 4) hadamard(head, width);
        return store_record<Widest>(key + is_value * cache.key_bytes, head, width, cache.bits);
    }
    job -= 2 * kv_heads;
    const Indexer& indexer = args.indexer;
    if (job < indexer.heads)
        turn_in_place(indexer.query + ((i64)row * indexer.heads + job) * indexer.head_width, indexer.head_width,
                      indexer.query_norm, false);
    else if (indexer.query && job == indexer.heads)
        store_block_key(args, rope, head, row, place);
}
}  // namespace

// Grid: groups of WARPS jobs, rows. The jobs are queries, keys, values, the indexer's queries and its key.
KERNEL(store_kv, 32 * WARPS, 1, StoreKvArgs) { store_row<HEAD_WIDTH>(args.attention, args.rope); }
KERNEL(store_wide_kv, 32 * WARPS, 1, StoreKvArgs) { store_row<WIDE_HEAD>(args.attention, args.rope); }
