// Picks a row's experts.
#pragma once
#include "arithmetic.h"

// One warp's view of one row's router logits. A taken expert's key is 0.
struct Router {
    const float* logits;
    u32* keys;
    int experts;
    // Of the experts whose number is this lane's, or more by a multiple of 32.
    u32 best_key = 0;

    // Each warp has this much shared memory, as `router_bytes` in gpu/record/experts.rs has it.
    static DEVICE int words(int experts) { return experts + (experts + 1) / 2 + 1 + 32; }

    DEVICE Router(const float* logits, u32* shared, int experts)
        : logits(logits), keys(shared + warp_id() * words(experts)), experts(experts) {
        for (int first = lane_id(); first < experts; first += 16 * 32) {
            float own[16];
#pragma unroll
            for (int i = 0; i < 16; i++) own[i] = logits[lesser(first + 32 * i, experts - 1)];
#pragma unroll
            for (int i = 0; i < 16; i++)
                if (first + 32 * i < experts) best_key = greater(best_key, keys[first + 32 * i] = order_key(own[i]));
        }
    }

    // The best expert that is not taken and is `allowed`, the lowest on a tie; or -1.
    template <class Allowed> DEVICE int best(Allowed allowed) const {
        u32 key = 0, own = 0;
#pragma unroll 16
        for (int expert = lane_id(); expert < experts; expert += 32)
            if (keys[expert] > key && allowed(expert)) key = keys[expert], own = expert;
        u32 top = warp_max(key), found = ~warp_max(key == top ? ~own : 0);
        return top ? (int)found : -1;
    }

    DEVICE void take(int expert) const {
        if (expert % 32 == lane_id()) keys[expert] = 0;
    }

    // Lane i gets the expert of rank i; lanes from `used` on get the best one.
    // Only keys that reach the `used` best lanes' best can be chosen. They are few, and are ranked by counting.
    DEVICE int choose(int used) const {
        u32 *ranked = keys + experts, *count = ranked + 32;
        u16* candidates = (u16*)(count + 1);
        int better_lanes = 0;
#pragma unroll
        for (int lane = 0; lane < 32; lane++) better_lanes += shuffle(best_key, lane) > best_key;
        u32 bound = ~warp_max(better_lanes < used ? ~best_key : 0);
        if (lane_id() == 0) *count = 0;
        warp_sync();
        u32 mine = 0;
#pragma unroll 16
        for (int expert = lane_id(), bit = 1; expert < experts; expert += 32, bit = (u32)bit << 1)
            mine |= keys[expert] >= bound ? bit : 0;
        for (u32 place = mine ? atomic_add(count, (u32)popcount(mine)) : 0; mine; mine &= mine - 1)
            candidates[place++] = lane_id() + 32 * popcount(~mine & (mine - 1));
        warp_sync();

        int total = *count;
        for (int own = lane_id(); own < total; own += 32) {
            int expert = candidates[own], rank = 0;
            u32 key = keys[expert];
#pragma unroll 8
            for (int i = 0; i < total; i++)
                rank += keys[candidates[i]] > key || (keys[candidates[i]] == key && candidates[i] < expert);
            if (rank < used) ranked[rank] = expert;
        }
        warp_sync();
        int own = ranked[lane_id() < used ? lane_id() : 0];
        keys[own] = 0;
        warp_sync();
        return own;
    }

    // The softmax over the lanes' experts.
    DEVICE float weight(int own, int used) const {
        float logit = logits[own], top = shuffle(logit, 0), share = lane_id() < used ? exact_exp(logit - top) : 0;
        return share / warp_sum(share);
    }
};
