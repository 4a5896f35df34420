// Unpacks one span of one row of a packed matrix into registers. docs/formats.md has the layout and the arithmetic.
//
// Words are counted within a block, after its odd field. In a block of 256, `half` says which span is meant.
#pragma once
#include "args.h"
#include "wide_loads.h"

enum Format {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13,
    Q6_K = 14, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23,
    IQ1_M = 29, BF16 = 30, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42,
};

enum { TILE = 16 };

DEVICE bool is_quantised(int format) { return format != F32 && format != F16 && format != BF16; }
DEVICE int span_shift(int format) { return is_quantised(format) ? 7 : format == F32 ? 5 : 6; }
DEVICE int span_values(int format) { return 1 << span_shift(format); }

// Whether each 16 values have an integer scale of their own.
DEVICE bool has_sub_scales(int format) {
    return format == Q2_K || format == Q3_K || format == Q6_K || format == IQ2_XS || format == IQ2_S || format == IQ1_M;
}

DEVICE bool has_minima(int format) { return format == Q4_1 || format == Q5_1 || format == Q4_K || format == Q5_K; }
DEVICE bool has_offset(int format) { return format == Q2_0 || format == Q4_0 || format == Q5_0; }

// Whether a block is two spans long.
constexpr DEVICE bool has_large_blocks(int format) { return format >= Q2_K && format <= IQ1_M && format != IQ4_NL; }

DEVICE bool has_codebook(int format) {
    return (format >= IQ2_XXS && format <= IQ2_S && format != IQ4_NL) || format == IQ1_M;
}

struct Span {
    // Floats as they are stored, or four groups of 32 signed bytes.
    u32 words[32];
    float scales[4];
    // The bits of each group's minimum. With sub-scales, bytes: the two scales, and then Q2_K's two minima.
    // In NVFP4, the two sub-scales as halves.
    u32 extras[4];
    // What to take off every code. For Q2_K, the unit of the minima.
    float offset;
};

// The fields of a span as they are stored, in the order in which its unpacking reads them.
struct PackedSpan {
    u32 fields[36];
    // What wide loads bring, by its place among the span's blocks, and the lane's own words of that.
    Words4 lines[10], words[10];
    Transposer transpose;
};

// What turns the codes of sixteen of a span's values into weights: `scale * code - minimum`.
struct Sixteen {
    float scale, minimum;

    DEVICE Sixteen(const Span& span, int format, int number) : scale(span.scales[number / 2]) {
        u32 extra = span.extras[number / 2];
        minimum = fused(scale, span.offset, as_float(extra));
        if (format == NVFP4) scale *= half_to_float(extra >> number % 2 * 16), minimum = 0;
        if (!has_sub_scales(format)) return;
        scale *= (i8)(extra >> number % 2 * 8);
        minimum = span.offset * (extra >> (16 + number % 2 * 8) & 255);
    }
};

namespace unpack {
constexpr u32 ONES = 0x01010101;

enum Step { LOAD, TRANSPOSE, DECODE, BOTH };

// Reads one row of a tile. To load a span long before it is decoded, a kernel unpacks it twice: first to LOAD, of which
// the compiler keeps only the loads, and then to DECODE, which gives the same fields again. With WIDE_LOADS, the whole
// warp unpacks it once more in between, to TRANSPOSE.
struct Reader {
    PackedSpan& packed;
    Step step;
    const u8* tile;
    u32 row;
    int next = 0;

    template <class Field> DEVICE u32 read(const Field* address) {
        if (step == BOTH) return load_streaming(address);
        if (step == LOAD) packed.fields[next] = load_streaming(address);
        return packed.fields[next++];
    }
};

// One row's view of one block, or of one `half` of it. `number` counts the blocks of a span.
template <int Bytes> struct Block {
    Reader& reader;
    const u8* start;
    u32 half;
    int number;

    DEVICE Block(Reader& reader, u32 index, u32 half = 0, int number = 0)
        : reader(reader), start(reader.tile + index * (TILE * Bytes)), half(half), number(number) {}

    // Word `n`, or in the second half word `n + step`. So written, each load is a register and a constant.
    DEVICE u32 word(int n, u32 step = 0) const {
        const u32* first = (const u32*)(start + 4 * (reader.row + half * step * TILE));
        return reader.read(first + TILE * (Bytes % 4) / 4 + TILE * n);
    }

    // The same for word `first + k`, of a run of whole fours of words that the span reads in order. Each four can be
    // one wide load.
    DEVICE u32 word_of_run(int first, int k, u32 step = 0) const {
        if (!WIDE_LOADS || reader.step == BOTH) return word(first + k, step);
        int place = number * (Bytes / 16) + first / 4 + k / 4;
        Words4 &lines = reader.packed.lines[place], &words = reader.packed.words[place];
        const Words4* own = (const Words4*)(start + 16 * reader.row + 4 * half * step * TILE);
        if (k % 4 == 0 && reader.step == LOAD) lines = load_streaming(own + Bytes % 4 + 4 * (first + k));
        if (k % 4 == 0 && reader.step == TRANSPOSE) words = reader.packed.transpose(lines);
        return (reader.step == LOAD ? lines : words).w[k % 4];
    }

    DEVICE float scale() const { return half_to_float(reader.read((const u16*)start + reader.row)); }
    DEVICE u32 byte() const { return reader.read((const u16*)start + reader.row / 2) >> reader.row % 2 * 8 & 255; }
};

DEVICE u32 byte_of(u32 word, int n) { return word >> 8 * n & 255; }
DEVICE u32 fields(u32 word, int shift, u32 mask) { return word >> shift & mask * ONES; }
// Takes `amount` off each byte, none of which reaches 128 + amount.
DEVICE u32 less(u32 bytes, u32 amount) { return (bytes + (128 - amount) * ONES) ^ 128 * ONES; }
// The low four bits, one to a byte.
DEVICE u32 spread(u32 bits) { return (bits & 15) * 0x00204081 & ONES; }
DEVICE u32 with_parity(u32 bits) { return (bits & 127) | (popcount(bits & 127) & 1) << 7; }
DEVICE u32 odd_pair(u32 low, u32 high) { return 2 * (low | high << 8) + 0x0101; }

// Negates the bytes, all positive, whose bit is set.
DEVICE u32 with_signs(u32 bytes, u32 bits) {
    u32 negative = spread(bits);
    return (bytes ^ negative * 255) + negative;
}

// Looks up eight nibbles: the low ones go to `low`, the high ones to `high`.
DEVICE void look_up(u32& low, u32& high, u32 nibbles, Words4 levels) {
    u32 index = nibbles & 0x77777777, side = 0x32103210 | (nibbles & 0x88888888) >> 1, found[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        found[i] = byte_permute(byte_permute(levels.w[0], levels.w[1], index >> 16 * i),
                                byte_permute(levels.w[2], levels.w[3], index >> 16 * i), side >> 16 * i);
    low = byte_permute(found[0], found[1], 0x6420);
    high = byte_permute(found[0], found[1], 0x7531);
}

DEVICE Words4 iq4_levels() { return {{0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}}; }
DEVICE Words4 fp4_levels() { return {{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}}; }

// Eight values of a codebook whose entries are two words long.
DEVICE void signed_entry(u32* out, const u32* codebook, u32 entry, u32 signs) {
    u64 bytes = ((const u64*)codebook)[entry];
    out[0] = with_signs(bytes, signs);
    out[1] = with_signs(bytes >> 32, signs >> 4);
}

// Eight times each -1, 0 or 1 of an entry, plus 1, or less 1 if `lower`.
DEVICE void ternary_entry(u32* out, const u32* codebook, u32 entry, u32 lower) {
    u64 bytes = ((const u64*)codebook)[entry];
#pragma unroll
    for (int i = 0; i < 2; i++) out[i] = less(fields(fields(bytes >> 32 * i, 0, 3) + ONES, 0, 3) * 8, 7 + 2 * lower);
}

// The formats with one group to a block. A span's groups past the row's end repeat the last one.
template <Format F, int Bytes> DEVICE void small_blocks(Span& span, Reader& reader, int index, int columns) {
    constexpr bool has_min = F == Q4_1 || F == Q5_1, has_fifth_bit = F == Q5_0 || F == Q5_1;
    span.offset = F == Q4_0 ? 8 : F == Q5_0 ? 16 : 0;
#pragma unroll
    for (int g = 0; g < 4; g++) {
        Block<Bytes> block(reader, lesser(4 * index + g, (columns >> 5) - 1), 0, g);
        u32* out = span.words + 8 * g;
        if constexpr (has_min) {
            u32 pair = block.word(0);
            span.scales[g] = half_to_float(pair);
            span.extras[g] = as_bits(-half_to_float(pair >> 16));
        } else if constexpr (F == MXFP4) {
            u32 exponent = block.byte();
            span.scales[g] = as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
        } else {
            span.scales[g] = block.scale();
        }
        u32 fifth = has_fifth_bit ? block.word(has_min) : 0;
#pragma unroll
        for (int k = 0; k < 4; k++) {
            u32 word = block.word_of_run(has_min + has_fifth_bit, k);
            if constexpr (F == Q8_0) {
                out[k] = word;
                out[k + 4] = block.word_of_run(4, k);
            } else if constexpr (F == IQ4_NL || F == MXFP4) {
                look_up(out[k], out[k + 4], word, F == MXFP4 ? fp4_levels() : iq4_levels());
            } else {
                out[k] = fields(word, 0, 15) | spread(fifth >> 4 * k) << 4;
                out[k + 4] = fields(word, 4, 15) | spread(fifth >> (16 + 4 * k)) << 4;
            }
        }
    }
}

DEVICE void nvfp4(Span& span, Reader& reader, int index, int columns) {
#pragma unroll
    for (int b = 0; b < 2; b++) {
        Block<37> block(reader, lesser(2 * index + b, (columns >> 6) - 1), 0, b);
        if (b == 0) span.scales[0] = as_float(reader.read((const u32*)block.start));
        u32 scales = block.word(0);
#pragma unroll
        for (int g = 0; g < 2; g++) {
            span.scales[2 * b + g] = span.scales[0];
            span.extras[2 * b + g] = (scales >> 8 * g & 0x00ff00ff) << 7;
        }
#pragma unroll
        for (int k = 0; k < 8; k++) {
            u32* out = span.words + 16 * b + k / 2 * 4 + k % 2;
            look_up(out[0], out[2], block.word_of_run(1, k), fp4_levels());
        }
    }
}

DEVICE void q1_0(Span& span, Block<18> block) {
    float scale = block.scale();
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 word = block.word_of_run(0, g);
        span.scales[g] = scale;
#pragma unroll
        for (int k = 0; k < 8; k++) span.words[8 * g + k] = ~(fields(word, k, 1) * 0xfe);
    }
}

DEVICE void q2_0(Span& span, Reader& reader, int index, int columns) {
    span.offset = 1;
#pragma unroll
    for (int b = 0; b < 2; b++) {
        Block<18> block(reader, lesser(2 * index + b, (columns >> 6) - 1), 0, b);
        span.scales[2 * b] = span.scales[2 * b + 1] = block.scale();
#pragma unroll
        for (int k = 0; k < 4; k++) {
            u32 word = block.word_of_run(0, k);
#pragma unroll
            for (int s = 0; s < 4; s++) span.words[16 * b + 4 * k + s] = fields(word, 2 * s, 3);
        }
    }
}

// The same with no offset. With its low bit flipped, a field at the top of a signed byte is -64 times its weight's code.
DEVICE void centred_q2_0(Span& span, const u8* tile, int index, int row, int columns) {
    PackedSpan unused;
    Reader reader = {unused, BOTH, tile, (u32)row};
#pragma unroll
    for (int b = 0; b < 2; b++) {
        Block<18> block(reader, lesser(2 * index + b, (columns >> 6) - 1));
        span.scales[2 * b] = span.scales[2 * b + 1] = block.scale() * (-1.0f / 64);
#pragma unroll
        for (int k = 0; k < 4; k++) {
            u32 word = block.word(k);
#pragma unroll
            for (int s = 0; s < 4; s++)
                span.words[16 * b + 4 * k + s] = flip_and_mask(word << (6 - 2 * s), 0x40 * ONES, 0xc0 * ONES);
        }
    }
}

DEVICE void q2_k(Span& span, Block<84> block) {
    u32 units = block.word(20), packed[2] = {block.word(0, 2), block.word(1, 2)};
    span.offset = half_to_float(units >> 16);
#pragma unroll
    for (int k = 0; k < 8; k++) {
        u32 word = block.word_of_run(4, k, 8);
#pragma unroll
        for (int g = 0; g < 4; g++) span.words[8 * g + k] = fields(word, 2 * g, 3);
    }
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 pair = packed[g / 2] >> 16 * (g % 2);
        span.scales[g] = half_to_float(units);
        span.extras[g] = (pair & 0x0f0f) | (pair & 0xf0f0) << 12;
    }
}

DEVICE void q3_k(Span& span, Block<110> block) {
    float scale = block.scale();
    u32 low[2] = {block.word(24), block.word(25)}, high = block.word(26) >> 4 * block.half;
#pragma unroll
    for (int k = 0; k < 8; k++) {
        u32 word = block.word_of_run(8, k, 8), third = block.word_of_run(0, k) >> 4 * block.half;
#pragma unroll
        for (int g = 0; g < 4; g++) span.words[8 * g + k] = less(fields(word, 2 * g, 3) | fields(third, g, 1) << 2, 4);
    }
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 four = less(fields(low[g / 2], 4 * block.half, 15) | fields(high, 2 * (g / 2), 3) << 4, 32);
        span.scales[g] = scale;
        span.extras[g] = four >> 16 * (g % 2);
    }
}

// The factors of one span's groups, from the first four words of a block of Q4_K or Q5_K.
struct SixBitScales {
    u32 units, scales, minima;

    static DEVICE SixBitScales of(u32 units, u32 a, u32 b, u32 c, u32 half) {
        if (half) return {units, fields(c, 0, 15) | fields(a, 2, 48), fields(c, 4, 15) | fields(b, 2, 48)};
        return {units, fields(a, 0, 63), fields(b, 0, 63)};
    }

    DEVICE float scale(int group) const { return times(units, scales, group); }
    DEVICE float minimum(int group) const { return times(units >> 16, minima, group); }

    // A byte in the low bits of 2^23 is 2^23 more than itself, which saves converting it.
    static DEVICE float times(u16 unit, u32 bytes, int n) {
        return fused(half_to_float(unit), as_float(byte_permute(bytes, 0x4b000000, 0x7440 + n)), half_to_float(unit) * -8388608.0f);
    }
};

// Q4_K and Q5_K.
template <int Bytes> DEVICE void with_minima(Span& span, Block<Bytes> block) {
    constexpr bool has_fifth_bit = Bytes == 176;
    u32 header[4] = {block.word_of_run(0, 0), block.word_of_run(0, 1),
                     block.word_of_run(0, 2), block.word_of_run(0, 3)};
    auto factors = SixBitScales::of(header[0], header[1], header[2], header[3], block.half);
#pragma unroll
    for (int k = 0; k < 8; k++) {
        u32 fifth = has_fifth_bit ? block.word_of_run(4, k) >> 4 * block.half : 0;
#pragma unroll
        for (int g = 0; g < 4; g += 2) {
            u32 word = block.word_of_run((has_fifth_bit ? 12 : 4) + 4 * g, k, 16);
            span.words[8 * g + k] = fields(word, 0, 15) | (fifth << (4 - g) & 16 * ONES);
            span.words[8 * g + 8 + k] = fields(word, 4, 15) | (fifth << (3 - g) & 16 * ONES);
        }
    }
#pragma unroll
    for (int g = 0; g < 4; g++) span.scales[g] = factors.scale(g), span.extras[g] = as_bits(factors.minimum(g));
}

DEVICE void q6_k(Span& span, Block<210> block) {
    float scale = block.scale();
    u32 scales[2] = {block.word(48, 2), block.word(49, 2)};
#pragma unroll
    for (int k = 0; k < 8; k++) {
        u32 low[2] = {block.word_of_run(0, k, 16), block.word_of_run(8, k, 16)};
        u32 high = block.word_of_run(32, k, 8);
#pragma unroll
        for (int g = 0; g < 4; g++)
            span.words[8 * g + k] = less(fields(low[g % 2], 4 * (g / 2), 15) | fields(high, 2 * g, 3) << 4, 32);
    }
#pragma unroll
    for (int g = 0; g < 4; g++) {
        span.scales[g] = scale;
        span.extras[g] = scales[g / 2] >> 16 * (g % 2);
    }
}

DEVICE void iq4_xs(Span& span, Block<136> block) {
    u32 first = block.word(0), low = block.word(1) >> 16 * block.half, high = first >> (16 + 8 * block.half);
#pragma unroll
    for (int g = 0; g < 4; g++) {
        span.scales[g] = half_to_float(first) * (float)((int)((low >> 4 * g & 15) | (high >> 2 * g & 3) << 4) - 32);
#pragma unroll
        for (int k = 0; k < 4; k++)
            look_up(span.words[8 * g + k], span.words[8 * g + k + 4], block.word_of_run(2 + 4 * g, k, 16),
                    iq4_levels());
    }
}

DEVICE void iq2_xxs(Span& span, Block<66> block, const u32* codebook) {
    float scale = block.scale();
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 entries = block.word_of_run(0, 2 * g, 8), signs = block.word_of_run(0, 2 * g + 1, 8);
        span.scales[g] = scale * (float)(2 * (signs >> 28) + 1) * 0.125f;
#pragma unroll
        for (int k = 0; k < 4; k++)
            signed_entry(span.words + 8 * g + 2 * k, codebook, byte_of(entries, k), with_parity(signs >> 7 * k));
    }
}

DEVICE void iq2_xs(Span& span, Block<74> block, const u32* codebook) {
    float scale = block.scale() * 0.125f;
    u32 scales = block.word(16, 1);
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 words[2] = {block.word_of_run(0, 2 * g, 8), block.word_of_run(0, 2 * g + 1, 8)};
        span.scales[g] = scale;
        span.extras[g] = odd_pair(scales >> 8 * g & 15, scales >> (8 * g + 4) & 15);
#pragma unroll
        for (int k = 0; k < 4; k++) {
            u32 bits = words[k / 2] >> 16 * (k % 2);
            signed_entry(span.words + 8 * g + 2 * k, codebook, bits & 511, with_parity(bits >> 9));
        }
    }
}

DEVICE void iq2_s(Span& span, Block<82> block, const u32* codebook) {
    float scale = block.scale() * 0.125f;
    u32 high = block.word(16, 1), scales = block.word(18, 1);
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 low = block.word_of_run(0, g, 4), signs = block.word_of_run(8, g, 4);
        span.scales[g] = scale;
        span.extras[g] = odd_pair(scales >> 8 * g & 15, scales >> (8 * g + 4) & 15);
#pragma unroll
        for (int k = 0; k < 4; k++) {
            u32 entry = byte_of(low, k) | (high >> (8 * g + 2 * k) & 3) << 8;
            signed_entry(span.words + 8 * g + 2 * k, codebook, entry, signs >> 8 * k);
        }
    }
}

DEVICE void iq3_xxs(Span& span, Block<98> block, const u32* codebook) {
    float scale = block.scale();
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 entries[2] = {block.word_of_run(0, 2 * g, 8), block.word_of_run(0, 2 * g + 1, 8)};
        u32 signs = block.word_of_run(16, g, 4);
        span.scales[g] = scale * (float)(2 * (signs >> 28) + 1) * 0.25f;
#pragma unroll
        for (int k = 0; k < 8; k++)
            span.words[8 * g + k] =
                with_signs(codebook[byte_of(entries[k / 4], k % 4)], with_parity(signs >> 7 * (k / 2)) >> 4 * (k % 2));
    }
}

DEVICE void iq3_s(Span& span, Block<110> block, const u32* codebook) {
    float scale = block.scale();
    u32 high = block.word(16, 1), scales = block.word(26) >> 16 * block.half;
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 low[2] = {block.word_of_run(0, 2 * g, 8), block.word_of_run(0, 2 * g + 1, 8)};
        u32 signs = block.word_of_run(18, g, 4);
        span.scales[g] = scale * (float)(2 * (scales >> 4 * g & 15) + 1);
#pragma unroll
        for (int k = 0; k < 8; k++) {
            u32 entry = byte_of(low[k / 4], k % 4) | (high >> (8 * g + k) & 1) << 8;
            span.words[8 * g + k] = with_signs(codebook[entry], signs >> 4 * k);
        }
    }
}

DEVICE void iq1_s(Span& span, Block<50> block, const u32* codebook) {
    float scale = block.scale();
    u32 pairs[2] = {block.word(8, 2), block.word(9, 2)};
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 low = block.word_of_run(0, g, 4), high = pairs[g / 2] >> 16 * (g % 2);
        span.scales[g] = scale * (float)(2 * (high >> 12 & 7) + 1) * 0.125f;
#pragma unroll
        for (int k = 0; k < 4; k++)
            ternary_entry(span.words + 8 * g + 2 * k, codebook, byte_of(low, k) | (high >> 3 * k & 7) << 8,
                          high >> 15 & 1);
    }
}

DEVICE void iq1_m(Span& span, Block<56> block, const u32* codebook) {
    u32 a = block.word(12), b = block.word(13), pairs[2] = {block.word(8, 2), block.word(9, 2)};
    float scale = half_to_float((a >> 12 & 15) | (a >> 24 & 0xf0) | (b >> 4 & 0xf00) | (b >> 16 & 0xf000)) * 0.125f;
#pragma unroll
    for (int g = 0; g < 4; g++) {
        u32 low = block.word_of_run(0, g, 4), scales = (block.half ? b : a) >> (16 * (g / 2) + 6 * (g % 2));
        span.scales[g] = scale;
        span.extras[g] = odd_pair(scales & 7, scales >> 3 & 7);
#pragma unroll
        for (int k = 0; k < 4; k++) {
            u32 high = pairs[g / 2] >> (16 * (g % 2) + 4 * k);
            ternary_entry(span.words + 8 * g + 2 * k, codebook, byte_of(low, k) | (high & 7) << 8, high >> 3 & 1);
        }
    }
}
}  // namespace unpack

// If the row ends in the middle of the span, the second half repeats the first.
DEVICE void unpack_floats(u32 (&words)[32], int format, const u8* tile, int index, int row, int columns) {
    const u32* first = (const u32*)tile + index * (32 * TILE) + row;
    const u32* second = format == F32 || 64 * index + 32 < columns ? first + 16 * TILE : first;
#pragma unroll
    for (int k = 0; k < 16; k++) {
        words[k] = load_streaming(first + k * TILE);
        words[k + 16] = load_streaming(second + k * TILE);
    }
}

// Span number `index` of a tile's row, in any quantised format.
DEVICE void unpack_span(Span& span, int format, unpack::Reader reader, int index, int columns, const u32* codebook) {
    using namespace unpack;
    u32 block = index >> 1, half = index & 1;
    span.offset = 0;
    span.extras[0] = span.extras[1] = span.extras[2] = span.extras[3] = 0;
    switch (format) {
    case Q1_0: return q1_0(span, {reader, (u32)index});
    case Q2_0: return q2_0(span, reader, index, columns);
    case Q4_0: return small_blocks<Q4_0, 18>(span, reader, index, columns);
    case Q4_1: return small_blocks<Q4_1, 20>(span, reader, index, columns);
    case Q5_0: return small_blocks<Q5_0, 22>(span, reader, index, columns);
    case Q5_1: return small_blocks<Q5_1, 24>(span, reader, index, columns);
    case IQ4_NL: return small_blocks<IQ4_NL, 18>(span, reader, index, columns);
    case MXFP4: return small_blocks<MXFP4, 17>(span, reader, index, columns);
    case NVFP4: return nvfp4(span, reader, index, columns);
    case Q2_K: return q2_k(span, {reader, block, half});
    case Q3_K: return q3_k(span, {reader, block, half});
    case Q4_K: return with_minima<144>(span, {reader, block, half});
    case Q5_K: return with_minima<176>(span, {reader, block, half});
    case Q6_K: return q6_k(span, {reader, block, half});
    case IQ4_XS: return iq4_xs(span, {reader, block, half});
    case IQ2_XXS: return iq2_xxs(span, {reader, block, half}, codebook);
    case IQ2_XS: return iq2_xs(span, {reader, block, half}, codebook);
    case IQ2_S: return iq2_s(span, {reader, block, half}, codebook);
    case IQ3_XXS: return iq3_xxs(span, {reader, block, half}, codebook);
    case IQ3_S: return iq3_s(span, {reader, block, half}, codebook);
    case IQ1_S: return iq1_s(span, {reader, block, half}, codebook);
    case IQ1_M: return iq1_m(span, {reader, block, half}, codebook);
    default: return small_blocks<Q8_0, 34>(span, reader, index, columns);
    }
}

// The step between loading a span and decoding it, in a block of up to `Threads` threads.
template <int Format, int Threads> DEVICE void transpose_span(PackedSpan& packed, const u32* codebook) {
    if constexpr (WIDE_LOADS) {
        Span unused;
        packed.transpose = Transposer::of_block<Threads>();
        // Nothing is read from the tile, so any address will do.
        unpack_span(unused, Format, {packed, unpack::TRANSPOSE, (const u8*)codebook, 0}, 0, LARGEST_BLOCK, codebook);
    }
}

// Unpacks a span in one go.
DEVICE void unpack_span(Span& span, int format, const u8* tile, int index, int row, int columns, const u32* codebook) {
    PackedSpan unused;
    unpack_span(span, format, {unused, unpack::BOTH, tile, (u32)row}, index, columns, codebook);
}
