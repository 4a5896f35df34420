// One block multiplies some tiles of a matrix by a few vectors.
//
// A thread unpacks one span of one row and takes it through every vector, so weights are read once. Sixteen threads,
// a slot, share a span. The spans' sums then meet in shared memory and are added in order, as on the CPU.
//
// Most of these launches are so short that the instructions before the first load and after the last count as much as
// the memory does. Hence two barriers in all and no integer division, and a thread's next span is on its way while it
// multiplies the last.
#pragma once
#include "formats.h"
#include "stage.h"

namespace matmul {
DEVICE int dot16(const u32* codes, Words4 x, int sum) {
#pragma unroll
    for (int k = 0; k < 4; k++) sum = dot4(codes[k], x.w[k], sum);
    return sum;
}

enum SubScales { NO_SUB_SCALES, WHOLE_SUB_SCALES, FLOAT_SUB_SCALES };

template <SubScales S> DEVICE float span_sum(const Span& span, int format, const Words4* x, const Floats4* scales) {
    const u32 ones[4] = {unpack::ONES, unpack::ONES, unpack::ONES, unpack::ONES};
    Floats4 pairs[2] = {scales[0], scales[1]};
    float sum = 0;
#pragma unroll
    for (int g = 0; g < 4; g++) {
        Words4 low = x[2 * g], high = x[2 * g + 1];
        float scale = pairs[g / 2].f[g % 2 * 2], codes = pairs[g / 2].f[g % 2 * 2 + 1], term;
        u32 extra = span.extras[g];
        int dot = dot16(span.words + 8 * g, low, 0);
        if constexpr (S == FLOAT_SUB_SCALES) {
            float second = dot16(span.words + 8 * g + 4, high, 0);
            term = span.scales[g] * fused(half_to_float(extra >> 16), second, half_to_float(extra) * (float)dot);
        } else if constexpr (S == WHOLE_SUB_SCALES) {
            term =
                span.scales[g] * (float)((i8)extra * dot + (i8)(extra >> 8) * dot16(span.words + 8 * g + 4, high, 0));
            if (format == Q2_K) {
                term = fused(-(span.offset * (float)(extra >> 16 & 255)), (float)dot16(ones, low, 0), term);
                term = fused(-(span.offset * (float)(extra >> 24)), (float)dot16(ones, high, 0), term);
            }
        } else {
            float whole = dot16(span.words + 8 * g + 4, high, dot);
            term = span.scales[g] * (has_offset(format) ? fused(-span.offset, codes, whole) : whole);
            if (has_minima(format)) term = fused(-as_float(extra), codes, term);
        }
        sum = fused(term, scale, sum);
    }
    return sum;
}

// Two vectors at a time, which halves the widening of weights and keeps two chains of additions going.
template <Format F> DEVICE void float_sums(float* sums, u32 (&words)[32], const float* x, const Stage& stage) {
#pragma unroll 1
    for (int t = 0; t < stage.vectors; t += 2) {
        bool both = t + 1 < stage.vectors;
        const Floats4 *first = (const Floats4*)(x + t * stage.padded), *second = first + (both ? stage.padded / 4 : 0);
        float sum[2] = {};
#pragma unroll
        for (int k = 0; k < (F == F32 ? 8 : 16); k++) {
            Floats4 a = first[k], b = second[k];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                u32& word = words[F == F32 ? 4 * k + i : 2 * k + i / 2];
                pin_in_register(word);
                float weight = F == F32   ? as_float(word)
                               : F == F16 ? half_to_float(word >> 16 * (i % 2))
                                          : as_float(i % 2 ? word & 0xffff0000 : word << 16);
                sum[0] = fused(weight, a.f[i], sum[0]);
                sum[1] = fused(weight, b.f[i], sum[1]);
            }
            if (k % 4 == 3) settle(sum[0]), settle(sum[1]);
        }
        sums[t * TILE] = sum[0];
        if (both) sums[(t + 1) * TILE] = sum[1];
    }
}

// Writes a span's sum for each vector.
DEVICE void span_sums(float* sums, u32 (&words)[32], int format, int index, const Stage& stage) {
    if (format == BF16) float_sums<BF16>(sums, words, stage.x.values + 64 * index, stage);
    else if (format == F16) float_sums<F16>(sums, words, stage.x.values + 64 * index, stage);
    else float_sums<F32>(sums, words, stage.x.values + 32 * index, stage);
}

// Calls `take(vector, sum)` with a span's sum for each vector.
template <class Take>
DEVICE void each_span_sum(const Span& span, int format, int index, const Stage& stage, Take take) {
    const Words4* x = (const Words4*)stage.x.codes + 8 * index;
    const Floats4* scales = (const Floats4*)stage.x.scales + 2 * index;
    auto each = [&](auto sum) {
        int t = 0;
#pragma unroll 1
        do take(t, sum()), x += stage.padded >> 4, scales += stage.padded >> 6;
        while (++t < stage.vectors);
    };
    if (has_sub_scales(format)) each([&] { return span_sum<WHOLE_SUB_SCALES>(span, format, x, scales); });
    else if (format == NVFP4) each([&] { return span_sum<FLOAT_SUB_SCALES>(span, format, x, scales); });
    else each([&] { return span_sum<NO_SUB_SCALES>(span, format, x, scales); });
}

// Starts copying the format's codebook to the start of `scratch`, and gives the stage that follows it.
DEVICE Stage stage_after_codebook(float* scratch, const Weights& weights, int format, int vectors) {
    int words = has_codebook(format) ? weights.codebook_words : 0, padded = (weights.columns + 127) & ~127;
    if (has_codebook(format))
        for (int i = 4 * thread_id(); i < words; i += 4 * block_threads())
            copy_async((Words4*)(scratch + i), (const Words4*)(weights.codebook + i));
    i8* codes = (i8*)(scratch + words);
    return {true, {nullptr, codes, (GroupScale*)(codes + vectors * padded)}, vectors, weights.columns, padded};
}
}  // namespace matmul

// A matmul's `sums[tile][span][vector][row]`, in shared memory.
struct Sums {
    float* first;
    int spans, vectors;

    // Of every `each`th span from `start` on. The row is counted over all of the tiles.
    DEVICE float total(int vector, u32 row, int start = 0, int each = 1) const {
        int step = vectors * TILE;
        const float* sums = first + (row / TILE * spans + start) * step + vector * TILE + row % TILE;
        float total = 0;
#pragma unroll 5
        for (int span = start; span < spans; span += each, sums += each * step) total += *sums;
        return total;
    }

    // As `combine` would add them up, if each slice of so many spans were an expert.
    DEVICE float total_of_slices(int vector, u32 row, int slice_spans) const {
        Sums slice = {first + row / TILE * spans * vectors * TILE, slice_spans, vectors};
        float total = 0;
#pragma unroll 1
        for (int span = 0; span < spans; span += slice_spans, slice.first = slice.after(1))
            total += slice.total(vector, row % TILE);
        return total;
    }

    DEVICE float* after(int tiles) const { return first + tiles * spans * vectors * TILE; }
};

// Beside floats, a kernel is built for one quantised format, which makes its rounds much shorter, or for any, or for
// none.
enum { ANY_FORMAT = -1, ONLY_FLOATS = -2 };

namespace matmul {
// One block's matmul. An item is one span of one tile, and a slot takes one item in each round.
template <class TileAt, class Fill> struct Rounds {
    float* scratch;
    const Weights& weights;
    int tiles, vectors;
    TileAt tile_at;
    Fill fill;
    int spans;
    // This thread's next item, and the steps to the one after it.
    int tile, index, tile_step, index_step;

    DEVICE void begin(int shift) {
        int slots = block_threads() >> 4, slot = thread_id() >> 4;
        spans = ((weights.columns - 1) >> shift) + 1;
        tile = quotient(slot, spans), index = slot - tile * spans;
        tile_step = quotient(slots, spans), index_step = slots - tile_step * spans;
    }

    DEVICE bool advance() {
        tile += tile_step, index += index_step;
        if (index >= spans) tile++, index -= spans;
        return tile < tiles;
    }

    // Whether the other slot of this warp has the last item. This one has none then, but a whole warp must transpose.
    DEVICE bool shares_last_warp() const { return lane_id() >= 16 && tile == tiles && index == 0; }

    template <int Format, int Threads> DEVICE float* of_codes() {
        u32 *codebook = (u32*)scratch, row = thread_id() & 15;
        PackedSpan packed;
        auto load = [&] {
            Span unused;
            pin_in_register(row);
            unpack_span(unused, Format, {packed, unpack::LOAD, tile_at(tile), row}, index, weights.columns, codebook);
        };
        begin(7);
        bool has_item = tile < tiles;
        if (has_item) load();

        Stage stage = stage_after_codebook(scratch, weights, Format, vectors);
        stage.take(fill);

        float *sums = stage.end(), *own = sums + (thread_id() >> 4) * vectors * TILE + row;
#pragma unroll 1
        for (; has_item || (WIDE_LOADS && shares_last_warp()); own += block_threads() * vectors) {
            transpose_span<Format, Threads>(packed, codebook);
            if (WIDE_LOADS && !has_item) break;
            Span span;
            int loaded = index;
            unpack_span(span, Format, {packed, unpack::DECODE, weights.data, row}, loaded, weights.columns, codebook);
            has_item = advance();
            if (has_item) load();
            each_span_sum(span, Format, loaded, stage, [&](int t, float sum) { own[t * TILE] = sum; });
        }
        return sums;
    }

    // This build has no registers for two spans.
    DEVICE float* of_any_codes() {
        int format = weights.format;
        u32 row = thread_id() & 15;
        begin(7);
        Stage stage = stage_after_codebook(scratch, weights, format, vectors);
        if (has_codebook(format)) await_copies(), block_sync();

        float *sums = stage.end(), *own = sums + (thread_id() >> 4) * vectors * TILE + row;
        bool is_first = true;
#pragma unroll 1
        do {
            // A slot with no item still takes part in the first round's barrier.
            Span span;
            pin_in_register(row);
            unpack_span(span, format, tile_at(lesser(tile, tiles - 1)), index, row, weights.columns, (u32*)scratch);
            if (is_first) stage.take(fill);
            if (tile < tiles) each_span_sum(span, format, index, stage, [&](int t, float sum) { own[t * TILE] = sum; });
            own += block_threads() * vectors, is_first = false;
        } while (advance());
        return sums;
    }

    DEVICE float* of_floats() {
        int format = weights.format, shift = format == F32 ? 5 : 6, row = thread_id() & 15;
        u32 words[32];
        auto load = [&] { unpack_floats(words, format, tile_at(tile), index, row, weights.columns); };
        begin(shift);
        bool has_item = tile < tiles;
        if (has_item) load();
        Stage stage = {false, {scratch}, vectors, weights.columns, spans << shift};
        stage.take(fill);
        float *sums = stage.end(), *own = sums + (thread_id() >> 4) * vectors * TILE + row;
#pragma unroll 1
        for (; has_item; own += block_threads() * vectors, load()) {
            span_sums(own, words, format, index, stage);
            if (!advance()) break;
        }
        return sums;
    }
};
}  // namespace matmul

// `tile_at(i)` gives a tile's address, and `fill(stage)` supplies the vectors once the kernel's inputs are ready.
// `scratch` is shared memory of the size that gpu/matmul.rs reckons; a later call with no more vectors may use it again
// at once. `Threads` is the kernel's largest block.
template <int Build, int Threads = MATMUL_THREADS, class TileAt, class Fill>
DEVICE Sums multiply(float* scratch, const Weights& weights, int tiles, int vectors, TileAt tile_at, Fill fill) {
    matmul::Rounds<TileAt, Fill> rounds = {scratch, weights, tiles, vectors, tile_at, fill};
    float* sums;
    if (Build == ONLY_FLOATS || !is_quantised(weights.format)) sums = rounds.of_floats();
    else if constexpr (Build >= 0) sums = rounds.template of_codes<Build, Threads>();
    else sums = rounds.of_any_codes();
    block_sync();
    return {sums, rounds.spans, vectors};
}

// A row's sum and any bias, for the matrix at `data`.
DEVICE float with_bias(float sum, const Weights& weights, const u8* data, int row) {
    return weights.bias_offset ? sum + in_global_memory((const float*)(data + weights.bias_offset))[row] : sum;
}

// The matrix that a block of a projection belongs to, and the block's number in it.
struct PartBlock {
    const ProjectPart& part;
    int block;

    static DEVICE PartBlock of(const ProjectArgs& args) {
        int index = 0, first_block = 0;
#pragma unroll
        for (int i = 0; i < PROJECT_PARTS - 1; i++)
            if (block_y() >= args.parts[i].end_block) index = i + 1, first_block = args.parts[i].end_block;
        return {args.parts[index], block_y() - first_block};
    }
};

// A block's tiles of a part's matrix.
struct TileRun {
    const ProjectPart& part;
    const u8* first;
    int first_row, rows, tiles;

    DEVICE TileRun(const ProjectPart& part, const u8* data, int block)
        : part(part), first(data + (u64)(u32)(block * part.tiles_per_block) * (u32)part.weights.tile_bytes),
          first_row(block * part.tiles_per_block * TILE),
          rows(lesser(part.tiles_per_block * TILE, part.weights.rows - first_row)), tiles((rows + TILE - 1) >> 4) {}

    DEVICE const u8* operator()(u32 tile) const { return first + tile * (u32)part.weights.tile_bytes; }

    template <int Build, int Threads = MATMUL_THREADS, class Fill> DEVICE Sums multiply(int vectors, Fill fill) const {
        return ::multiply<Build, Threads>(dynamic_shared<float>(), part.weights, tiles, vectors, *this, fill);
    }

    // Writes these rows of the outputs from `first_vector` on.
    DEVICE void store(const Sums& sums, int first_vector, float scale = 1, int slice_spans = 0) const {
        const u8* data = first - (u64)(u32)(first_row >> 4) * (u32)part.weights.tile_bytes;
#pragma unroll 1
        for (int i = thread_id(); i < sums.vectors * rows; i += block_threads()) {
            int t = quotient(i, rows), row = i - t * rows;
            float total = slice_spans ? sums.total_of_slices(t, row, slice_spans) : sums.total(t, row);
            part.out[(first_vector + t) * part.weights.rows + first_row + row] =
                scale * with_bias(total, part.weights, data, first_row + row);
        }
    }
};
