// One block finds the highest of many keys, by narrowing down the bits of the lowest one that makes it.
#pragma once
#include "arithmetic.h"

// Calls `emit(place, i)` for the `wanted` highest of `key(0) .. key(count - 1)`, with places in the order of i.
// The earlier one wins a tie. The block's size divides 2048.
template <int InFlight, class Key, class Emit>
DEVICE void select_highest(int count, int wanted, Key key, Emit emit) {
    enum { BINS = 2048 };
    SHARED int histogram[BINS];
    SHARED int found[2];
    // Each warp goes through its own run of the keys in order, 32 at a time.
    int each = 32 * divide_up(count, block_threads()), start = warp_id() * each, end = lesser(count, start + each);
    auto visit = [&](auto take) {
        for (int first = start; first < end; first += 32 * InFlight) {
            u32 bits[InFlight];
#pragma unroll
            for (int n = 0; n < InFlight; n++) bits[n] = key(lesser(first + 32 * n + lane_id(), end - 1));
#pragma unroll
            for (int n = 0; n < InFlight; n++)
                if (first + 32 * n < end) take(first + 32 * n + lane_id(), bits[n]);
        }
    };

    // How many keys that start with `threshold` are still needed.
    int needed = wanted, bins_each = BINS / block_threads();
    u32 threshold = 0, settled = 0;
    for (int round = 0; round < 3; round++) {
        int shift = round == 0 ? 21 : round == 1 ? 10 : 0;
        for (int bin = thread_id(); bin < BINS; bin += block_threads()) histogram[bin] = 0;
        block_sync();
        visit([&](int i, u32 bits) {
            if (i < end && (bits & settled) == threshold) atomic_add(&histogram[BINS - 1 - (bits >> shift) % BINS], 1);
        });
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

    int above = 0, equal = 0;
    visit([&](int i, u32 bits) { above += i < end && bits > threshold, equal += i < end && bits == threshold; });
    above = shuffle(block_scan(above), 0);
    equal = shuffle(block_scan(equal), 0);
    visit([&](int i, u32 bits) {
        bool is_above = i < end && bits > threshold, is_equal = i < end && bits == threshold;
        u32 aboves = ballot(is_above), equals = ballot(is_equal), earlier = (1u << lane_id()) - 1;
        int ties = equal + popcount(equals & earlier);
        if (is_above || (is_equal && ties < needed)) emit(above + popcount(aboves & earlier) + lesser(ties, needed), i);
        above += popcount(aboves), equal += popcount(equals);
    });
}
