// One block finds the highest of many keys, by narrowing down the bits of the lowest one that makes it.
#pragma once
#include "arithmetic.h"

// Calls `emit(place, i)` for the `wanted` highest of `key(0) .. key(count - 1)`, with places in the order of i.
// The earlier one wins a tie. The block's size divides 2048.
template <class Key, class Emit> DEVICE void select_highest(int count, int wanted, Key key, Emit emit) {
    enum { BINS = 2048 };
    SHARED int histogram[BINS];
    SHARED int found[2];
    // How many keys that start with `threshold` are still needed.
    int needed = wanted, bins_each = BINS / block_threads();
    u32 threshold = 0, settled = 0;
    for (int round = 0; round < 3; round++) {
        int shift = round == 0 ? 21 : round == 1 ? 10 : 0;
        for (int bin = thread_id(); bin < BINS; bin += block_threads()) histogram[bin] = 0;
        block_sync();
#pragma unroll 4
        for (int i = thread_id(); i < count; i += block_threads()) {
            u32 bits = key(i);
            if ((bits & settled) == threshold) atomic_add(&histogram[BINS - 1 - (bits >> shift) % BINS], 1);
        }
        block_sync();
        int first = thread_id() * bins_each, own = 0;
        for (int bin = first; bin < first + bins_each; bin++) own += histogram[bin];
        int higher = block_scan(own);
        for (int bin = first; bin < first + bins_each; higher += histogram[bin++])
            if (higher < needed && needed <= higher + histogram[bin]) found[0] = bin, found[1] = needed - higher;
        block_sync();
        threshold |= (u32)(BINS - 1 - found[0]) << shift;
        settled = ~0u << shift;
        needed = found[1];
    }

    int each = divide_up(count, block_threads()), first = thread_id() * each, end = lesser(count, first + each);
    int above = 0, equal = 0;
    for (int i = first; i < end; i++) above += key(i) > threshold, equal += key(i) == threshold;
    above = block_scan(above);
    equal = block_scan(equal);
    for (int i = first; i < end; i++) {
        u32 bits = key(i);
        if (bits > threshold || (bits == threshold && equal < needed)) emit(above + lesser(equal, needed), i);
        above += bits > threshold, equal += bits == threshold;
    }
}
