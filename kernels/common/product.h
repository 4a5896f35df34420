// One block multiplies some tiles of a matrix by up to BATCH vectors.
//
// A thread unpacks one span of one row and takes it through every vector, so weights are read once. Sixteen threads,
// a slot, share a span. The spans' sums then meet in shared memory and are added in order, as on the CPU.
#pragma once
#include "arithmetic.h"
#include "formats.h"

// The vectors' columns for one round of spans, in shared memory: only the form that the weights need.
struct Stage {
    Activations x;
    int vectors;
    // The matrix's column that the stage starts at, how many follow, and the room for each vector.
    int first, columns, stride;
};

// Stages the vectors `first_vector + i` for each bit i of `mask`. The copies end with `await_copies`.
DEVICE void stage_copy(const Stage& stage, Activations x, int width, int first_vector, u32 mask) {
    for (int t = 0; t < stage.vectors; t++, mask &= mask - 1) {
        i64 from = (i64)(first_vector + popcount(~mask & (mask - 1))) * width + stage.first;
        int to = t * stage.stride;
        if (stage.x.values) {
            for (int i = 4 * thread_id(); i < stage.stride; i += 4 * block_threads()) {
                if (i < stage.columns) copy_async((Words4*)(stage.x.values + to + i), (const Words4*)(x.values + from + i));
                else *(Words4*)(stage.x.values + to + i) = {};
            }
            continue;
        }
        for (int i = 16 * thread_id(); i < stage.stride; i += 16 * block_threads()) {
            GroupScale* scale = stage.x.scales + (to + i) / 32;
            if (i < stage.columns) copy_async((Words4*)(stage.x.codes + to + i), (const Words4*)(x.codes + from + i));
            if (i % 32) continue;
            if (i < stage.columns) copy_async(scale, x.scales + ((from + i) >> 5));
            else *scale = {};
        }
    }
}

// Stages `value(vector, column)`, which is called once for each.
template <class Value> DEVICE void stage_computed(const Stage& stage, Value value) {
    for (int i = thread_id(); i < stage.stride; i += block_threads())
        for (int t = 0; t < stage.vectors; t++)
            store_activation(stage.x, t * stage.stride + i, i < stage.columns ? value(t, stage.first + i) : 0.0f);
}

namespace product {
DEVICE int dot16(const u32* codes, Words4 x, int sum) {
#pragma unroll
    for (int k = 0; k < 4; k++) sum = dot4(codes[k], x.w[k], sum);
    return sum;
}

template <bool SubScales> DEVICE float span_sum(const Span& span, bool minima, const Words4* x, const Floats4* scales) {
    const u32 ones[4] = {unpack::ONES, unpack::ONES, unpack::ONES, unpack::ONES};
    Floats4 pairs[2] = {scales[0], scales[1]};
    float sum = 0;
#pragma unroll
    for (int g = 0; g < 4; g++) {
        Words4 low = x[2 * g], high = x[2 * g + 1];
        float scale = pairs[g / 2].f[g % 2 * 2], codes = pairs[g / 2].f[g % 2 * 2 + 1], term;
        u32 extra = span.extras[g];
        int dot = dot16(span.words + 8 * g, low, 0);
        if constexpr (SubScales) {
            term = span.scales[g] * (float)((i8)extra * dot + (i8)(extra >> 8) * dot16(span.words + 8 * g + 4, high, 0));
            if (minima) {
                term = fused(-(span.offset * (float)(extra >> 16 & 255)), (float)dot16(ones, low, 0), term);
                term = fused(-(span.offset * (float)(extra >> 24)), (float)dot16(ones, high, 0), term);
            }
        } else {
            float whole = fused(-span.offset, codes, (float)dot16(span.words + 8 * g + 4, high, dot));
            term = fused(-as_float(extra), codes, span.scales[g] * whole);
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
        const Floats4 *first = (const Floats4*)(x + t * stage.stride), *second = first + (both ? stage.stride / 4 : 0);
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

// Unpacks a span, calls `await_stage`, and writes the span's sum for each vector. All threads call it.
template <class Await>
DEVICE void span_sums(float* sums, bool active, const Weights& weights, const u8* tile, int index, const Stage& stage,
                      const u32* codebook, Await await_stage) {
    int row = thread_id() % TILE, format = weights.format;
    pin_in_register(row);
    pin_in_register(index);
    int column = index * span_values(format) - stage.first;
    if (!is_quantised(format)) {
        u32 words[32] = {};
        if (active) unpack_floats(words, format, tile, index, row, weights.columns);
        await_stage();
        if (!active) return;
        if (format == BF16) float_sums<BF16>(sums, words, stage.x.values + column, stage);
        else if (format == F16) float_sums<F16>(sums, words, stage.x.values + column, stage);
        else float_sums<F32>(sums, words, stage.x.values + column, stage);
        return;
    }
    Span span = {};
    if (active) unpack_span(span, format, tile, index, row, weights.columns, codebook);
    await_stage();
    if (!active) return;
    const Words4* x = (const Words4*)(stage.x.codes + column);
    const Floats4* scales = (const Floats4*)(stage.x.scales + column / 32);
    if (has_sub_scales(format)) {
#pragma unroll 1
        for (int t = 0; t < stage.vectors; t++, x += stage.stride / 16, scales += stage.stride / 64)
            sums[t * TILE] = span_sum<true>(span, format == Q2_K, x, scales);
    } else {
#pragma unroll 1
        for (int t = 0; t < stage.vectors; t++, x += stage.stride / 16, scales += stage.stride / 64)
            sums[t * TILE] = span_sum<false>(span, false, x, scales);
    }
}
}  // namespace product

// Writes `totals[tile][vector][row]`, in shared memory, for the whole block to read. `tile_at(i)` gives a tile's
// address, and `fill(stage)` supplies the vectors. `scratch` is shared memory of the size that gpu/product.rs reckons.
template <class TileAt, class Fill>
DEVICE void multiply(float* totals, float* scratch, const Weights& weights, int tiles, int vectors, TileAt tile_at,
                     Fill fill) {
    int span = span_values(weights.format), spans = divide_up(weights.columns, span), slots = block_threads() / TILE;
    int spans_at_once = lesser(spans, slots), tiles_at_once = slots / spans_at_once, outputs = vectors * TILE;
    int slot = thread_id() / TILE, own_tile = slot / spans_at_once, own_span = slot - own_tile * spans_at_once;

    u32* codebook = (u32*)(scratch + slots * outputs);
    float* room = (float*)(codebook + weights.codebook_words);
    Stage stage = {{room, nullptr, nullptr}, vectors, 0, 0, spans_at_once * span};
    if (is_quantised(weights.format)) stage.x = {nullptr, (i8*)room, (GroupScale*)((i8*)room + vectors * stage.stride)};
    if (weights.codebook_words) {
        for (int i = 4 * thread_id(); i < weights.codebook_words; i += 4 * block_threads())
            *(Words4*)(codebook + i) = *(const Words4*)(weights.codebook + i);
        block_sync();
    }

#pragma unroll 1
    for (int first_span = 0; first_span < spans; first_span += spans_at_once) {
        int spans_now = lesser(spans_at_once, spans - first_span);
        stage.first = first_span * span;
        stage.columns = lesser(stage.stride, weights.columns - stage.first);
        fill(stage);
#pragma unroll 1
        for (int first_tile = 0; first_tile < tiles; first_tile += tiles_at_once) {
            int tiles_now = lesser(tiles_at_once, tiles - first_tile);
            // The barrier also keeps this round's sums from overwriting the last round's too early.
            product::span_sums(scratch + slot * outputs + thread_id() % TILE, own_tile < tiles_now && own_span < spans_now,
                               weights, tile_at(first_tile + own_tile), first_span + own_span, stage, codebook, [] {
                                   await_copies();
                                   block_sync();
                               });
            block_sync();
            for (int i = thread_id(); i < tiles_now * outputs; i += block_threads()) {
                int tile = tiles_now > 1 ? i / outputs : 0;
                const float* sums = scratch + tile * (spans_at_once - 1) * outputs + i;
                float total = first_span ? totals[first_tile * outputs + i] : 0;
#pragma unroll 4
                for (int s = 0; s < spans_now; s++) total += sums[s * outputs];
                totals[first_tile * outputs + i] = total;
            }
        }
    }
    block_sync();
}

// The total of a vector and a row, counted over all of the tiles.
DEVICE float total_of(const float* totals, int vectors, int vector, int row) {
    return totals[(row / TILE * vectors + vector) * TILE + row % TILE];
}

// Multiplies consecutive tiles by vectors in global memory, and writes their rows of the same vectors of `out`.
DEVICE void project_tiles(float* out, const Weights& weights, const u8* data, int first_tile,
                          int most_tiles, Activations x, int first_vector, int vectors, float scale) {
    int rows = lesser(most_tiles * TILE, weights.rows - first_tile * TILE), tiles = divide_up(rows, TILE);
    float* totals = dynamic_shared<float>();
    data += first_tile * weights.tile_bytes;
    prefetch(data, tiles * weights.tile_bytes);
    multiply(
        totals, totals + tiles * vectors * TILE, weights, tiles, vectors,
        [&](int tile) { return data + tile * weights.tile_bytes; },
        [&](const Stage& stage) { stage_copy(stage, x, weights.columns, first_vector, ~0u); });
    for (int t = warp_id(); t < vectors; t += block_warps())
        for (int row = lane_id(); row < rows; row += 32)
            out[(i64)(first_vector + t) * weights.rows + first_tile * TILE + row] = scale * total_of(totals, vectors, t, row);
}
