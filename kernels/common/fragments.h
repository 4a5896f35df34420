// A window's matmul on NVIDIA's integer matrix units, for the formats that dense weights usually have. It gives the
// bits of matmul.h, in half the instructions for four vectors and a third for eight.
//
// A warp takes 256 columns of a tile at a time, which are two spans. Lane (g, t) loads rows 2g and 2g + 1 straight into
// its fragments: words t and t + 4 of each group. The eight columns of an instruction are four vectors for the first
// span and the same four for the second, with zeros for the other span's weights. So a lane ends up with the sums of
// one span, and needs only that span's scales.
#pragma once
#include "matmul.h"

#if PTX_ARCH >= 800
constexpr DEVICE bool has_fragments(int format) {
    return format == Q8_0 || format == Q4_K || format == Q5_K || format == Q6_K;
}

namespace fragments {
using namespace unpack;

// The same word of a lane's two rows.
struct Pair {
    u32 rows[2];

    DEVICE void load(const u8* lane_start, int word) {
        u64 both = load_streaming((const u64*)lane_start + word * (TILE / 2));
        rows[0] = both, rows[1] = both >> 32;
    }
};

// The fragments of a warp's eight groups.
typedef Words4 Codes[8];

// Each format loads with `load(block, g, t)`. Later `decode(codes, span)` gives the factors of the lane's own span,
// which turn a group's integer sums into its `term`.
template <Format F> struct Packed;

template <> struct Packed<Q8_0> {
    static constexpr int BYTES = 8 * 34 * TILE;
    Pair words[16];
    u32 scales[4];

    DEVICE void load(const u8* block, u32 g, u32 t) {
#pragma unroll
        for (int i = 0; i < 16; i++) words[i].load(block + (64 * t + 8 * g) + (i / 2 * 34 + 2) * TILE, i % 2 * 4);
#pragma unroll
        for (int j = 0; j < 4; j++)
            scales[j] = load_streaming((const u32*)(block + (t / 2 * BYTES / 2 + 4 * g) + j * 34 * TILE));
    }

    struct Factors {
        u32 words[4];

        DEVICE float term(int group, int row, int sum, int, float) const {
            return scale_biased(sum, half_to_float(words[group] >> 16 * row));
        }
    };

    DEVICE Factors decode(Codes& codes, u32) const {
#pragma unroll
        for (int i = 0; i < 32; i++) codes[i / 4].w[i % 4] = words[i / 2].rows[i % 2];
        return {{scales[0], scales[1], scales[2], scales[3]}};
    }
};

// Only wide_projection.h takes this one. A word has sixteen columns, so the four lanes of a row load the same words.
template <> struct Packed<Q2_0> {
    static constexpr int BYTES = 4 * 18 * TILE;
    Pair words[16];
    u32 scales[2];

    DEVICE void load(const u8* block, u32 g, u32 t) {
#pragma unroll
        for (int i = 0; i < 16; i++) words[i].load(block + 8 * g + (i / 4 * 18 + 2) * TILE, i % 4);
#pragma unroll
        for (int j = 0; j < 2; j++)
            scales[j] = load_streaming((const u32*)(block + (t / 2 * BYTES / 2 + 4 * g) + j * 18 * TILE));
    }

    // The codes are those of `centred_q2_0`.
    struct Factors {
        u32 words[2];

        DEVICE float term(int group, int row, int sum, int, float) const {
            return scale_biased(sum, half_to_float(words[group / 2] >> 16 * row) * (-1.0f / 64));
        }
    };

    DEVICE Factors decode(Codes& codes, u32) const {
        u32 shift = 6 - lane_id() % 4 * 2;
#pragma unroll
        for (int i = 0; i < 32; i++)
            codes[i / 4].w[i % 4] = flip_and_mask(words[i / 2].rows[i % 2] << shift, 0x40 * ONES, 0xc0 * ONES);
        return {{scales[0], scales[1]}};
    }
};

template <bool HasFifthBit> struct WithMinima {
    static constexpr int BYTES = (HasFifthBit ? 176 : 144) * TILE;
    Pair header[4], fifth[2], nibbles[8];

    DEVICE void load(const u8* block, u32 g, u32 t) {
#pragma unroll
        for (int i = 0; i < 4; i++) header[i].load(block + 8 * g, i);
#pragma unroll
        for (int i = 0; i < 2 * HasFifthBit; i++) fifth[i].load(block + (64 * t + 8 * g), 4 + 4 * i);
#pragma unroll
        for (int i = 0; i < 8; i++) nibbles[i].load(block + (64 * t + 8 * g), (HasFifthBit ? 12 : 4) + 4 * i);
    }

    struct Factors {
        u32 words[6];

        DEVICE float term(int group, int row, int sum, int, float sum_of_codes) const {
            SixBitScales own = {words[3 * row], words[3 * row + 1], words[3 * row + 2]};
            return fused(-own.minimum(group), sum_of_codes, scale_biased(sum, own.scale(group)));
        }
    };

    DEVICE Factors decode(Codes& codes, u32 half) const {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            int group = i / 4, word = i / 2 % 2, row = i % 2;
            u32 code = fields(nibbles[group / 2 * 2 + word].rows[row], group % 2 * 4, 15);
            if constexpr (HasFifthBit) {
                u32 bits = fifth[word].rows[row];
                code |= (group < 4 ? bits << (4 - group) : bits >> (group - 4)) & 16 * ONES;
            }
            codes[group].w[i % 4] = code;
        }
        auto of_row = [&](int i) {
            return SixBitScales::of(header[0].rows[i], header[1].rows[i], header[2].rows[i], header[3].rows[i], half);
        };
        SixBitScales a = of_row(0), b = of_row(1);
        return {{a.units, a.scales, a.minima, b.units, b.scales, b.minima}};
    }
};

template <> struct Packed<Q4_K> : WithMinima<false> {};
template <> struct Packed<Q5_K> : WithMinima<true> {};

template <> struct Packed<Q6_K> {
    static constexpr int BYTES = 210 * TILE;
    Pair words[12], sub_scales[2];
    u32 scales;

    DEVICE void load(const u8* block, u32 g, u32 t) {
        scales = load_streaming((const u32*)(block + 4 * g));
#pragma unroll
        for (int i = 0; i < 12; i++) words[i].load(block + (64 * t + 8 * g) + 2 * TILE, 4 * i);
#pragma unroll
        for (int i = 0; i < 2; i++) sub_scales[i].load(block + (t / 2 * 128 + 8 * g) + 2 * TILE, 48 + i);
    }

    struct Factors {
        u32 words[5];

        DEVICE float term(int group, int row, int low, int high, float) const {
            u32 pair = words[group / 2 * 2 + row] >> group % 2 * 16;
            return half_to_float(words[4] >> 16 * row) * (float)((i8)pair * low + (i8)(pair >> 8) * high);
        }
    };

    DEVICE Factors decode(Codes& codes, u32) const {
#pragma unroll
        for (int i = 0; i < 32; i++) {
            int half = i / 16, j = i / 4 % 4, word = i / 2 % 2, row = i % 2;
            u32 low = words[4 * half + j % 2 * 2 + word].rows[row], high = words[8 + 2 * half + word].rows[row];
            codes[i / 4].w[i % 4] = less(fields(low, j / 2 * 4, 15) | fields(high, 2 * j, 3) << 4, 32);
        }
        return {{sub_scales[0].rows[0], sub_scales[0].rows[1], sub_scales[1].rows[0], sub_scales[1].rows[1], scales}};
    }
};

// A lane's integer sums over one group, for two rows and two vectors.
template <Format F> struct Dots {
    static constexpr int START = F == Q6_K ? 0 : BIAS_BITS;
    int low[4] = {START, START, START, START}, high[4] = {};

    // `x` has two groups' codes.
    DEVICE void add(Words4 a, Words4 x, int group) {
        u32 b0 = x.w[group % 2 * 2], b1 = x.w[group % 2 * 2 + 1];
        if constexpr (F != Q6_K) ptx::mma_m16n8k32_s8(low, a, b0, b1);
        else ptx::mma_m16n8k16_s8(low, a.w[0], a.w[1], b0), ptx::mma_m16n8k16_s8(high, a.w[2], a.w[3], b1);
    }

    // `pairs` are each vector's scales for the same two groups.
    DEVICE void scale_into(float (&sums)[4], const typename Packed<F>::Factors& factors, const Floats4 (&pairs)[2],
                           int group) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            GroupScale of_vector = {pairs[i % 2].f[group % 2 * 2], pairs[i % 2].f[group % 2 * 2 + 1]};
            sums[i] = fused(factors.term(group, i / 2, low[i], high[i], of_vector.sum), of_vector.scale, sums[i]);
        }
    }
};

// Gives a lane's span sums, for its two rows and two vectors. `lines[s]` is its line for ldmatrix in span s, and
// `scales[v]` are a vector's for the four groups.
template <Format F>
DEVICE void span_sums(float (&sums)[4], const Codes& codes, const typename Packed<F>::Factors& factors,
                      const u8* const (&lines)[2], const Floats4* const (&scales)[2]) {
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
        Words4 x[2] = {ptx::ldmatrix_x4(lines[0] + 32 * j), ptx::ldmatrix_x4(lines[1] + 32 * j)};
        Floats4 pairs[2] = {scales[0][j / 2], scales[1][j / 2]};
#pragma unroll
        for (int group = j; group < j + 2; group++) {
            Dots<F> dots;
#pragma unroll
            for (int s = 0; s < 2; s++) dots.add(codes[4 * s + group], x[s], group);
            dots.scale_into(sums, factors, pairs, group);
        }
    }
}
}  // namespace fragments

// `multiply` for tiles that follow one another, with rows of whole 256 columns.
template <Format F, class Fill>
DEVICE Sums multiply_fragments(const u8* first, int columns, int tiles, int vectors, Fill fill) {
    using Packed = fragments::Packed<F>;
    u32 g = lane_id() / 4, t = lane_id() % 4;
    int blocks = columns >> 8, unit = warp_id(), units = tiles * blocks;
    Packed packed;
    if (unit < units) packed.load(first + unit * Packed::BYTES, g, t);

    Stage stage = Stage::after_zeros(vectors, columns);
    stage.take(fill);
    float* sums = stage.end();
    const u8* none = dynamic_shared<u8>();
    u32 lane_codes = g % 2 * 128 + lane_id() / 8 * 16;

#pragma unroll 1
    while (unit < units) {
        fragments::Codes weights;
        auto factors = packed.decode(weights, t / 2);
        int block = unit - quotient(unit, blocks) * blocks;
        float* own = sums + (2 * unit + t / 2) * vectors * TILE + 2 * g;
        if ((unit += block_warps()) < units) packed.load(first + unit * Packed::BYTES, g, t);
#pragma unroll 1
        for (int first_vector = 0; first_vector < vectors; first_vector += 4) {
            // Vectors past the last repeat it.
            auto vector = [&](u32 n) { return lesser<u32>(first_vector + n, vectors - 1); };
            const u8* line = stage.codes_of(vector(t)) + (lane_codes + 256 * block);
            auto scales_of = [&](u32 n) { return stage.scales_of(vector(n)) + (t / 2 * 2 + 4 * block); };
            const Floats4* pair[2] = {scales_of(t % 2 * 2), scales_of(t % 2 * 2 + 1)};
            float found[4] = {};
            fragments::span_sums<F>(found, weights, factors, {g % 2 ? none : line, g % 2 ? line : none}, pair);
#pragma unroll
            for (int n = 0; n < 2; n++)
                if (int v = first_vector + t % 2 * 2 + n; v < vectors)
                    *(u64*)(own + v * TILE) = as_bits(found[n]) | (u64)as_bits(found[2 + n]) << 32;
        }
    }
    block_sync();
    return {sums, 2 * blocks, vectors};
}
#endif
