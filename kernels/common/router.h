// Picks a row's experts, and weighs them.
#pragma once
#include "arithmetic.h"

// One warp's view of one row's router logits. Experts are ranked by their keys, and a taken expert's key is 0.
struct Router {
    const RouterRule& rule;
    const float* logits;
    u32* keys;
    int experts;
    // Of the experts whose number is this lane's, or more by a multiple of 32.
    u32 best_key = 0;

    static DEVICE int shared_words(int experts) { return experts + experts / 2 + ROUTER_WORDS; }

    DEVICE Router(const RouterRule& rule, const float* logits, u32* shared, int experts)
        : rule(rule), logits(logits), keys(shared), experts(experts) {
        if (rule.choice_bias || rule.groups) {
            rank_by_scores();
            return;
        }
        for (int first = lane_id(); first < experts; first += 16 * 32) {
            float own[16];
#pragma unroll
            for (int i = 0; i < 16; i++) own[i] = logits[lesser(first + 32 * i, experts - 1)];
#pragma unroll
            for (int i = 0; i < 16; i++)
                if (first + 32 * i < experts) best_key = greater(best_key, keys[first + 32 * i] = order_key(own[i]));
        }
    }

    // What turns a logit into its score: a sigmoid, or a softmax over all experts.
    DEVICE auto scoring() const {
        float top = minus_infinity(), total = 0;
        for (int expert = lane_id(); expert < experts; expert += 32) top = greater(top, logits[expert]);
        top = warp_max(top);
        for (int expert = lane_id(); expert < experts; expert += 32) total += exact_exp(logits[expert] - top);
        total = warp_sum(total);
        bool is_sigmoid = rule.sigmoid;
        return [=](float logit) { return is_sigmoid ? sigmoid(logit) : exact_exp(logit - top) / total; };
    }

    // With a bias or groups, the order of the logits is not enough. Experts of the other groups come last.
    DEVICE void rank_by_scores() {
        // The keys hold the scores for now.
        u32* scores = keys;
        auto score = scoring();
        for (int expert = lane_id(); expert < experts; expert += 32)
            scores[expert] = as_bits(score(logits[expert]) + (rule.choice_bias ? rule.choice_bias[expert] : 0));
        warp_sync();
        int size = rule.groups ? experts / rule.groups : experts;
        u32 chosen_groups = rule.groups ? best_groups(scores, size) : 1;
        warp_sync();
        for (int expert = lane_id(); expert < experts; expert += 32) {
            keys[expert] = chosen_groups >> expert / size & 1 ? order_key(as_float(scores[expert])) : 1;
            best_key = greater(best_key, keys[expert]);
        }
        warp_sync();
    }

    // A bit for each. A lane ranks one group, by the sum of its best two scores.
    DEVICE u32 best_groups(const u32* scores, int size) const {
        float best = minus_infinity(), second = minus_infinity();
        for (int i = 0; i < size && lane_id() < rule.groups; i++) {
            float score = as_float(scores[lane_id() * size + i]);
            second = greater(second, lesser(best, score));
            best = greater(best, score);
        }
        float own = rule.ranks_by_two && size > 1 ? best + second : best;
        int rank = 0;
        for (int group = 0; group < rule.groups; group++) {
            float other = shuffle(own, group);
            rank += other > own || (other == own && group < lane_id());
        }
        return ballot(rank < rule.used_groups);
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

    // The weight of this lane's expert.
    DEVICE float weight(int own, int used) const {
        float logit = logits[own], share;
        // A softmax that is renormalised needs only the chosen logits.
        if (!rule.sigmoid && rule.renormalises) share = exact_exp(logit - warp_max(logit));
        else share = scoring()(logit);
        if (lane_id() >= used) share = 0;
        float weight = rule.scale * (rule.renormalises ? share / warp_sum(share) : share);
        return rule.expert_scales ? weight * rule.expert_scales[own] : weight;
    }
};
