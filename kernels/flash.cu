// Flash attention for a chunk of one conversation, whose rows share each read of the keys and values.
//
// A line is one query head of one row. A block takes some lines of one KV head, and each warp keeps the running softmax
// and the sums of its own in registers. The keys and values of a segment of positions are first expanded to plain
// halves, so this knows nothing of how the cache stores them. Steps and segments start at fixed positions, and a
// position that a line does not see adds an exact zero. So a row's result does not depend on the rest of the chunk.
// It goes where `attend` would put it, and waits there for the next segment or for `finish_heads`.
//
// `flash_wide` has no registers for its queries, and sums HEAD_WIDTH of a head's values in a launch. The launch for the
// first of them comes last, and alone moves the running softmax on.
#include "common/kv_cache.h"
#include "common/vectors.h"
#include "tiles/tiles.h"

namespace {
// Values are expanded with so many positions of a column side by side. A mask has a word for as many.
enum { RUN = 32 };
// Below any score, but finite, so that a line that has seen nothing yet makes no NaN.
constexpr float NO_SCORE = -1e30f;

DEVICE u32 bits_below(int count) { return count >= 32 ? ~0u : (1u << greater(count, 0)) - 1; }

// A bit for each of the positions from `first` on that a row sees.
DEVICE u32 seen_bits(const FlashArgs& args, int row, int first) {
    const AttentionArgs& layer = args.attention;
    int position = args.position + row;
    u32 bits = bits_below(lesser(position + 1, args.end) - first);
    if (layer.cache.window) bits &= ~bits_below(position + 1 - layer.cache.window - first);
    return args.marks ? bits & args.marks[row * args.mark_words + first / RUN] : bits;
}

// A warp's `Tiles` times 16 lines, for heads that are padded to `Width` and steps of `Step` positions.
template <int Width, int Tiles, int Step> struct Lines {
    static constexpr int ROWS = Tiles * LANE_ROWS;
    typedef TileSums<float> Scores[Tiles][Step / 16];

    const FlashArgs& args;
    int first, group, first_column;
    TileSums<float> sums[Tiles][Width / 16] = {};
    float largest[ROWS], weights[ROWS] = {};

    DEVICE Lines(const FlashArgs& args, int first, int group, int first_column)
        : args(args), first(first), group(group), first_column(first_column) {
        for (float& score : largest) score = NO_SCORE;
        if (!args.resumes) return;
        each_partial([](float& sum, float* stored) { sum = *stored; },
                     [&](int i, float* tail) { largest[i] = tail[2], weights[i] = tile_vector(0) ? 0 : tail[1]; });
    }

    DEVICE int line(int i) const { return first + i / LANE_ROWS * 16 + tile_row(i % LANE_ROWS); }
    DEVICE int row(int i) const { return lesser(quotient(line(i), group), args.attention.rows - 1); }
    // Scores are kept without this factor.
    DEVICE float scale() const { return args.attention.soft_cap > 0 ? 1 : args.attention.scale; }

    template <class Sum, class Tail> DEVICE void each_partial(Sum visit_sum, Tail visit_tail) {
        const AttentionArgs& layer = args.attention;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            if (line(i) >= layer.rows * group) continue;
            i64 head = row(i) * (layer.heads - group) + block_y() * group + line(i);
            float* partial = layer.partials + head * (layer.value_width + 4);
#pragma unroll
            for (int j = 0; j < Width / 16 * LANE_VECTORS; j++)
                if (int n = j / LANE_VECTORS, v = j % LANE_VECTORS; first_column + 16 * n < layer.value_width)
                    visit_sum(sums[i / LANE_ROWS][n][i % LANE_ROWS][v],
                              partial + first_column + 16 * n + tile_vector(v));
            visit_tail(i, partial + layer.value_width);
        }
    }

    // Calls `visit(score, place in the step)` for the lane's scores of one line.
    template <class Visit> static DEVICE void each_score(Scores& scores, int i, Visit visit) {
#pragma unroll
        for (int j = 0; j < Step / 16 * LANE_VECTORS; j++) {
            int n = j / LANE_VECTORS, v = j % LANE_VECTORS;
            visit(scores[i / LANE_ROWS][n][i % LANE_ROWS][v], 16 * n + tile_vector(v) - tile_vector(0));
        }
    }

    DEVICE void cap(Scores& scores) const {
        float cap = args.attention.soft_cap, slope = 2 * args.attention.scale * fast_reciprocal(cap);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            each_score(scores, i, [&](float& score, int) { score = fused(fast_sigmoid(score * slope), 2 * cap, -cap); });
    }

    DEVICE void mask(Scores& scores, int step) const {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            u32 seen[Step / RUN];
#pragma unroll
            for (int run = 0; run < Step / RUN; run++)
                seen[run] = seen_bits(args, row(i), step + RUN * run) >> tile_vector(0);
            each_score(scores, i, [&](float& score, int at) {
                if (!(seen[at / RUN] >> at % RUN & 1)) score = minus_infinity();
            });
        }
    }

    // Turns scores into weights, and fades what has been summed under a smaller maximum.
    DEVICE void weigh(Scores& scores) {
        float factor = scale() * LOG2_E;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            float top = largest[i];
            each_score(scores, i, [&](float score, int) { top = maximum(top, score); });
            top = row_reduce(top, [](float a, float b) { return maximum(a, b); });
            if (ballot(top > largest[i])) {
                float fade = fast_exp2((largest[i] - top) * factor);
                weights[i] *= fade;
#pragma unroll
                for (int j = 0; j < Width / 16 * LANE_VECTORS; j++)
                    sums[i / LANE_ROWS][j / LANE_VECTORS][i % LANE_ROWS][j % LANE_VECTORS] *= fade;
            }
            largest[i] = top;
            each_score(scores, i,
                       [&](float& score, int) { weights[i] += score = fast_exp2(fused(score, factor, -top * factor)); });
        }
    }

    DEVICE void store() {
        // Or the partials' addresses would wait in registers all the while.
        if (!PTX_ARCH) pin_in_register(first);
        for (float& weight : weights) weight = row_reduce(weight, [](float a, float b) { return a + b; });
        each_partial([](float sum, float* stored) { *stored = sum; },
                     [&](int i, float* tail) {
                         if (tile_vector(0) || first_column) return;
                         *(Floats4*)tail = {{largest[i] * scale(), weights[i], largest[i], 0}};
                     });
    }
};

template <int Width, int Tiles, int Step, bool Wide = false> DEVICE void attend_segment(const FlashArgs& args) {
    constexpr int BLOCK_LINES = FLASH_THREADS / 2 * Tiles, VALUE_STRIDE = 2 * Step + LINE_PADDING;
    SHARED Words4 narrow_keys[Wide ? 1 : Step * (2 * Width + LINE_PADDING) / 16], values[Width][VALUE_STRIDE / 16];
    Words4* keys = Wide ? dynamic_shared<Words4>() : narrow_keys;
    const int key_width = Wide ? args.key_width : Width, key_stride = 2 * key_width + LINE_PADDING;
    const AttentionArgs& layer = args.attention;
    // The last rows see the most, so they start first.
    int group = quotient(layer.heads, layer.cache.kv_heads), first_line = (grid_x() - 1 - block_x()) * BLOCK_LINES;
    int earliest = args.position + quotient(first_line, group);
    int latest = args.position + lesser(quotient(first_line + BLOCK_LINES - 1, group), layer.rows - 1);
    int window = layer.cache.window ? layer.cache.window : latest + 1;
    int begin = greater(args.first, (earliest + 1 - window) & -Step), end = lesser(args.end, latest + 1);

    // A step's keys are one run of 16-byte pieces, and so are its values.
    auto copy = [&](const u16* from, int width, int step, auto place) {
        const Words4* pieces = (const Words4*)(from + ((i64)block_y() * args.capacity + step - args.first) * width);
        constexpr int UNROLLED = Wide ? 2 : Step * Width / 8 / FLASH_THREADS;
#pragma unroll UNROLLED
        for (u32 i = 0; i < Step * width / 8; i += FLASH_THREADS)
            copy_past_cache(place(i, (u32)thread_id()), pieces + i + thread_id());
    };
    // Whether `i` only adds a constant to a thread's own place.
    constexpr bool IS_EVEN = FLASH_THREADS % (Width / 8) == 0;
    // Each key before a piece's own adds its padding.
    auto key_place = [&](u32 i, u32 own) {
        if (!IS_EVEN) own += i, i = 0;
        return keys + i + own + (Wide ? quotient(i + own, key_width / 8) : i / (Width / 8) + own / (Width / 8));
    };
    auto value_place = [&](u32 i, u32 own) {
        if (!IS_EVEN) i += own, own %= 4;
        return &values[i / 4 % Width + own / 4][i / 4 / Width * 4 + own % 4];
    };
    if (begin < end) copy(args.keys, key_width, begin, key_place);

    Lines<Width, Tiles, Step> lines(args, first_line + 16 * Tiles * warp_id(), group, Wide ? args.first_column : 0);
    const u8* own_queries = (const u8*)(args.queries + ((i64)block_y() * args.lines + lines.first) * key_width);
    auto query = [&](int m, int k) { return GlobalRows::at(own_queries + m * 32 * key_width + k * 32, 2 * key_width); };
    // Whether the queries stay in registers.
    constexpr bool KEEPS = PTX_ARCH && !Wide;
    GlobalRows queries[Tiles][Width / 16];
#pragma unroll
    for (int i = 0; i < Tiles * Width / 16 && KEEPS; i++) queries[i % Tiles][i / Tiles] = query(i % Tiles, i / Tiles);

#pragma unroll 1
    for (int step = begin; step < end; step += Step) {
        await_copies();
        block_sync();
        copy(args.values, Width, step, value_place);
        TileSums<float> scores[Tiles][Step / 16] = {};
        // Wide keys are padded to whole rounds.
        constexpr int ROUND = (Wide ? FLASH_STEP : Width) / 16;
#pragma unroll 1
        for (int first = 0; first < key_width / 16; first += ROUND)
#pragma unroll
            for (int k = 0; k < ROUND; k++) {
                RowTile own[Tiles];
#pragma unroll
                for (int m = 0; m < Tiles; m++) own[m] = (KEEPS ? queries[m][k] : query(m, first + k)).get();
#pragma unroll
                for (int n = 0; n < Step / 16; n++) {
                    VectorTile some = load_vectors((const u8*)keys + 16 * n * key_stride + 32 * (first + k), key_stride);
#pragma unroll
                    for (int m = 0; m < Tiles; m++) add_halves(scores[m][n], own[m], some);
                }
            }
        if (layer.soft_cap > 0) lines.cap(scores);
        if (args.marks || step + Step > lesser(earliest, args.end) || step <= latest - window) lines.mask(scores, step);
        await_copies();
        block_sync();
        if (step + Step < end) copy(args.keys, key_width, step + Step, key_place);

        lines.weigh(scores);
#pragma unroll
        for (int k = 0; k < Step / 16; k++) {
            RowTile weights[Tiles];
#pragma unroll
            for (int m = 0; m < Tiles; m++) weights[m] = as_rows(scores[m][k]);
#pragma unroll
            for (int n = 0; n < Width / 16; n++) {
                VectorTile some = load_vectors((const u8*)&values[16 * n][2 * k], VALUE_STRIDE);
#pragma unroll
                for (int m = 0; m < Tiles; m++) add_halves(lines.sums[m][n], weights[m], some);
            }
        }
    }
    lines.store();
}

// One value of a record of the KV cache, as a half.
DEVICE u16 stored_half(const KvLayer& cache, const u8* record, int width, int column) {
    if (!record || column >= width) return 0;
    record = in_global_memory(record);
    if (cache.bits == 16) return ((const u16*)record)[column];
    if (cache.bits == 4) {
        int code = ((const u32*)record)[column / 8] >> nibble_shift(column) & 15;
        return float_to_half((code - 8) * half_to_float(((const u16*)(record + width / 2))[column / 32]));
    }
    return float_to_half((record[column] - 128) * half_to_float(((const u16*)(record + width))[column / 64]));
}
}  // namespace

// Grid: groups of lines, KV heads.
KERNEL(flash_64, FLASH_THREADS, 2, FlashArgs) { attend_segment<64, 2, 64>(args); }
KERNEL(flash_80, FLASH_THREADS, 2, FlashArgs) { attend_segment<80, 2, 64>(args); }
KERNEL(flash_128, FLASH_THREADS, 2, FlashArgs) { attend_segment<128, 1, 64>(args); }
KERNEL(flash_256, FLASH_THREADS, 2, FlashArgs) { attend_segment<256, 1, 32>(args); }
// Dynamic shared memory holds a step's keys.
KERNEL(flash_wide, FLASH_THREADS, 2, FlashArgs) { attend_segment<HEAD_WIDTH, 1, 32, true>(args); }

// Grid: pieces of a row's padded heads, rows.
KERNEL(expand_queries, 256, 1, FlashArgs) {
    const AttentionArgs& layer = args.attention;
    int index = 4 * (block_x() * block_threads() + thread_id()), head = quotient(index, args.key_width);
    if (head >= layer.heads) return;
    int group = quotient(layer.heads, layer.cache.kv_heads), kv_head = quotient(head, group);
    int column = index - head * args.key_width;
    Floats4 values = four_queries(layer, (i64)(layer.first_row + block_y()) * layer.heads + head, column);
    i64 line = (i64)kv_head * (args.lines - group) + block_y() * group + head;
    *(u64*)(args.queries + line * args.key_width + column) =
        pack_halves(values.f[0], values.f[1]) | (u64)pack_halves(values.f[2], values.f[3]) << 32;
}

// Positions that no row sees become zeros. Grid: runs of positions, KV heads. A thread for each column of values.
KERNEL(expand_kv, 256, 1, FlashArgs) {
    SHARED const u8* records[RUN];
    const AttentionArgs& layer = args.attention;
    const KvLayer& cache = layer.cache;
    if (int position = args.first + RUN * block_x() + thread_id(); thread_id() < RUN) {
        bool is_seen = position < args.position + layer.rows && (!cache.window || position > args.position - cache.window);
        int offset = block_y() * (cache.key_bytes + cache.value_bytes);
        records[thread_id()] = is_seen ? nearest_copy(layer, args.slot, position) + offset : nullptr;
    }
    block_sync();
    int column = thread_id();
    i64 start = (i64)block_y() * args.capacity + RUN * block_x();
    auto stored = [&](int i, int offset, int width, int column) {
        return stored_half(cache, records[i] ? records[i] + offset : nullptr, width, column);
    };
#pragma unroll 2
    for (int first = 0; first < RUN; first += 8) {
        Words4 values = {};
#pragma unroll
        for (int i = 0; i < 8; i++)
            values.w[i / 2] |= (u32)stored(first + i, cache.key_bytes, layer.value_width, args.first_column + column)
                               << i % 2 * 16;
#pragma unroll 1
        for (int scored = column; scored < args.key_width; scored += args.width) {
            ScoredColumn own(layer, scored);
            u16 keys[8];
#pragma unroll
            for (int i = 0; i < 8; i++) keys[i] = stored(first + i, own.offset, own.width, own.column);
#pragma unroll
            for (int i = 0; i < 8; i++) args.keys[(start + first + i) * args.key_width + scored] = keys[i];
        }
        *(Words4*)(args.values + start * args.width + column * RUN + first) = values;
    }
}

// Turns the blocks that the indexer has chosen into a bit for each position. Grid: rows.
KERNEL(mark_chosen, 256, 1, FlashArgs) {
    const AttentionArgs& layer = args.attention;
    int row = block_x(), position = args.position + row;
    bool sees_all = !is_sparse(layer.indexer, position);
    u32* marks = args.marks + row * args.mark_words;
    for (int word = thread_id(); word < args.mark_words; word += block_threads()) marks[word] = sees_all ? ~0u : 0;
    block_sync();
    for (int index = thread_id(); index < positions_seen(layer, position) && !sees_all; index += block_threads()) {
        u32 seen = position_seen(layer, row, position, index);
        atomic_add(marks + seen / RUN, 1u << seen % RUN);
    }
}
