// Picks a row's experts.
#pragma once
#include "arithmetic.h"

// One warp's view of one row's router logits. A taken expert's key is 0.
struct Router {
    const float* logits;
    u32* keys;
    int experts;

    DEVICE Router(const float* logits, u32* shared_keys, int experts) : logits(logits), keys(shared_keys), experts(experts) {
#pragma unroll 16
        for (int expert = lane_id(); expert < experts; expert += 32) keys[expert] = order_key(logits[expert]);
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
    DEVICE int choose(int used) const {
        int own = 0;
        for (int rank = 0; rank < used; rank++) {
            int expert = best([](int) { return true; });
            take(expert);
            if (rank == 0 || rank == lane_id()) own = expert;
        }
        return own;
    }

    // The softmax over the lanes' experts.
    DEVICE float weight(int own, int used) const {
        float logit = logits[own], top = shuffle(logit, 0), share = lane_id() < used ? exact_exp(logit - top) : 0;
        return share / warp_sum(share);
    }
};
