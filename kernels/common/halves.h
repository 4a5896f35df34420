// Turns weights of any format into halves.
#pragma once
#include "gemm.h"

DEVICE void store_quantised_row(Words4* to, const Weights& weights, const u8* tile, int first, int row,
                                const u32* codebook) {
    Span span;
    int format = weights.format;
    unpack_span(span, format, tile, first / STEP, row, weights.columns, codebook);
#pragma unroll
    for (int half = 0; half < 8; half++) {
        Sixteen sixteen(span, format, half);
        // A code plus 128, in the low byte of 2^23, is 2^23 + 128 more than the code.
        auto value = [&](int i) {
            u32 bits = byte_permute(span.words[4 * half + i / 4] ^ 0x80808080, 0x4b000000, 0x7440 + i % 4);
            return fused(as_float(bits) - 8388736.0f, sixteen.scale, -sixteen.minimum);
        };
#pragma unroll
        for (int i = 0; i < 16; i += 8)
            to[2 * half + i / 8] = {{pack_halves(value(i), value(i + 1)), pack_halves(value(i + 2), value(i + 3)),
                                     pack_halves(value(i + 4), value(i + 5)), pack_halves(value(i + 6), value(i + 7))}};
    }
}

// Columns past the row's end repeat earlier ones, and meet zeros.
DEVICE void store_float_row(Words4* to, const Weights& weights, const u8* tile, int first, int row) {
    int format = weights.format, span = span_values(format), last = (weights.columns - 1) / span;
#pragma unroll 1
    for (int pair = 0; pair < STEP / span; pair += 2) {
        u32 words[2][32];
#pragma unroll
        for (int s = 0; s < 2; s++)
            unpack_floats(words[s], format, tile, lesser(first / span + pair + s, last), row, weights.columns);
#pragma unroll
        for (int k = 0; k < 16; k++) {
            const u32* four = words[k / 8] + k % 8 * 4;
            if (format == F32) {
                u64 halves = pack_halves(as_float(four[0]), as_float(four[1])) |
                             (u64)pack_halves(as_float(four[2]), as_float(four[3])) << 32;
                ((u64*)to)[8 * pair + k] = halves;
                continue;
            }
            auto halves = [&](u32 word) {
                return format == F16 ? word : pack_halves(as_float(word << 16), as_float(word & 0xffff0000));
            };
            to[k] = {{halves(four[0]), halves(four[1]), halves(four[2]), halves(four[3])}};
        }
    }
}

// Writes the STEP columns from `first` on of one of a tile's rows.
DEVICE void store_halves(Words4* to, const Weights& weights, const u8* tile, int first, int row) {
    const u32* codebook = in_global_memory(weights.codebook);
    if (is_quantised(weights.format)) store_quantised_row(to, weights, tile, first, row, codebook);
    else store_float_row(to, weights, tile, first, row);
}
