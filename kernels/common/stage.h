// The vectors of a window's matmul, as its block holds them in shared memory.
#pragma once
#include "arithmetic.h"

// They are 8-bit codes or floats, whichever the weights multiply. Each is `padded` with zeros to whole spans.
struct Stage {
    bool is_quantised;
    Activations x;
    int vectors, columns, padded;
    // Spare bytes after each vector's codes and after its scales, which only `copy` allows for.
    int gap = 0;

    // For the matrix units, at the start of dynamic shared memory. The rows are whole spans.
    static DEVICE Stage after_zeros(int vectors, int columns) {
        if (thread_id() < STAGE_ZEROS / 16) dynamic_shared<Words4>()[thread_id()] = {};
        i8* codes = dynamic_shared<i8>() + STAGE_ZEROS;
        auto scales = (GroupScale*)(codes + vectors * (columns + STAGE_GAP));
        return {true, {nullptr, codes, scales}, vectors, columns, columns, STAGE_GAP};
    }

    DEVICE const u8* codes_of(u32 vector) const { return (const u8*)x.codes + vector * (padded + gap); }

    // Two groups at a time.
    DEVICE const Floats4* scales_of(u32 vector) const {
        return (const Floats4*)((const u8*)x.scales + vector * ((padded >> 2) + gap));
    }

    DEVICE float* end() const {
        return is_quantised ? (float*)x.scales + vectors * ((padded >> 4) + (gap >> 2)) : x.values + vectors * padded;
    }

    // Has `fill` supply the vectors once the kernel's inputs are ready. The first weights are on their way by then.
    template <class Fill> DEVICE void take(Fill fill) const {
        await_inputs();
        fill(*this);
        await_copies();
        block_sync();
    }

    // A whole warp stores, four columns to a lane.
    DEVICE void store(int vector, int column, Floats4 values, bool active) const {
        store_activations(x, vector * padded + column, values, active);
    }

    // Takes each vector from the value `first(vector)` of `from` on. The copies end with `await_copies`.
    template <class First> DEVICE void copy(Activations from, First first) const {
        auto copy_line = [](auto* to, auto* from, int count, int padded) {
            int i = lane_id();
#pragma unroll 1
            for (; i < count; i += 32) copy_async(to + i, from + i);
#pragma unroll 1
            for (; i < padded; i += 32) to[i] = {};
        };
#pragma unroll 1
        for (int t = warp_id(); t < vectors; t += block_warps()) {
            int source = first(t), to = t * padded;
            if (!is_quantised) {
                copy_line((Words4*)(x.values + to), (const Words4*)(from.values + source), columns >> 2, padded >> 2);
                continue;
            }
            copy_line((Words4*)(x.codes + to + t * gap), (const Words4*)(from.codes + source),
                      columns >> 4, padded >> 4);
            copy_line(x.scales + (to >> 5) + t * (gap >> 3), from.scales + (source >> 5), columns >> 5, padded >> 5);
        }
    }

    // Takes `values(vector, column)`, four columns at a time.
    template <class Values> DEVICE void compute(Values values) const {
        int count = vectors * padded;
#pragma unroll 1
        for (int index = 4 * thread_id(); index - 4 * lane_id() < count; index += 4 * block_threads()) {
            int vector = quotient(lesser(index, count - 4), padded), column = index - vector * padded;
            Floats4 found = values(vector, lesser(column, columns - 4));
            store(vector, column, four([&](int k) { return column < columns ? found.f[k] : 0; }), index < count);
        }
    }
};
