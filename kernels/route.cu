// Routes a window's rows, and combines their experts' outputs.
//
// Routing takes one block, so others meanwhile compute the shared expert's output. With experts outside VRAM, the host
// takes part through the mailbox: `route` tells it the groups, it answers with their places, and its pool computes
// those that have none while the GPU computes the rest.
#include "common/mailbox.h"
#include "common/matmul.h"
#include "common/router.h"

namespace {
// `route_resident` replaces experts from this rank on.
enum { FIRST_REPLACEABLE = 6 };
constexpr u32 DROPPED = ~0u;

// A choice before the groups are numbered. `place` counts the rows that chose the expert earlier.
struct alignas(8) Vote {
    u16 expert, place;
    float weight;
};

// A warp adds up the slices of a row's logits, whole tiles of them.
DEVICE void add_slices(const RouteArgs& args, int row, float* logits) {
    enum { IN_FLIGHT = 4 };
    const MoeArgs& moe = args.moe;
#pragma unroll 1
    for (int first = 4 * lane_id(); first < moe.experts; first += 128 * IN_FLIGHT) {
        Floats4 parts[IN_FLIGHT][ROUTER_SLICES] = {};
#pragma unroll
        for (int n = 0; n < IN_FLIGHT; n++) {
            int expert = first + 128 * n;
            const float* slices = moe.logits + row * moe.strides[0] + (expert & -TILE) * moe.slices[0] + expert % TILE;
#pragma unroll
            for (int slice = 0; slice < ROUTER_SLICES; slice++)
                if (expert < moe.experts && slice < moe.slices[0]) parts[n][slice] = load_four(slices + slice * TILE);
        }
#pragma unroll
        for (int n = 0; n < IN_FLIGHT; n++) {
            Floats4 sum = {};
#pragma unroll
            for (const Floats4& part : parts[n]) sum = four([&](int k) { return sum.f[k] + part.f[k]; });
            if (first + 128 * n < moe.experts) *(Floats4*)(logits + first + 128 * n) = sum;
        }
    }
    warp_sync();
    if (!args.bias) return;
    for (int expert = lane_id(); expert < moe.experts; expert += 32) logits[expert] += args.bias[expert];
    warp_sync();
}

// Swaps low-ranked experts outside VRAM for cached ones that the router likes nearly as much.
DEVICE int prefer_cached(const MoeArgs& args, const Router& router, int own) {
    for (int rank = FIRST_REPLACEABLE; rank < args.used; rank++) {
        int expert = shuffle(own, rank);
        if (args.cached[expert]) continue;
        int other = router.best([&](int expert) { return args.cached[expert] != 0; });
        if (other < 0 || router.logits[expert] - router.logits[other] > args.resident_margin) continue;
        router.take(other);
        if (lane_id() == rank) own = other;
    }
    return own;
}

// A warp picks a row's experts, one to a lane. `logits` and `keys` are its own shared memory.
DEVICE Choice choose(const RouteArgs& args, int row, float* logits, u32* keys) {
    const MoeArgs& moe = args.moe;
    add_slices(args, row, logits);
    Router router(moe.rule, logits, keys, moe.experts);
    int own = router.choose(moe.used);
    if (moe.cached && moe.resident_margin > 0) own = prefer_cached(moe, router, own);
    float weight = router.weight(own, moe.used);
    warp_sync();
    return {own, 0, 0, weight};
}

// Routes the rows and groups them by expert. Gives the number of groups, which it `posts` under a sequence number.
DEVICE int route_rows(const RouteArgs& args, bool posts, u32 sequence) {
    const MoeArgs& moe = args.moe;
    SHARED u32 next_number;
    int experts = moe.experts, padded = (experts + 3) & ~3, entries = moe.rows * moe.used;
    Vote* votes = dynamic_shared<Vote>();
    float* logits = (float*)(votes + ((entries + 1) & ~1));
    // For each expert: how many rows use it, and whether any wants it, which later becomes its group and first output.
    u32 *rows = (u32*)(logits + args.routers * padded), *numbers = rows + experts;
    for (int expert = thread_id(); expert < experts; expert += block_threads()) rows[expert] = numbers[expert] = 0;
    if (thread_id() == 0) next_number = 0;
    block_sync();
    await_earlier();
    if (!args.waits) start_later();

    auto vote = [&](int row, int rank, Choice choice) {
        int own = choice.expert;
        votes[row * moe.used + rank] = {(u16)own, (u16)atomic_add(&rows[own], 1u), choice.weight};
        if (!moe.cached || !moe.tail_rank || rank < moe.tail_rank || moe.cached[own]) atomic_add(&numbers[own], 1u);
    };
    for (int i = thread_id(); i < entries && args.routers == 0; i += block_threads()) {
        int row = quotient(i, moe.used);
        vote(row, i - row * moe.used, moe.routing.choices[i]);
    }
    u32* keys = numbers + experts + warp_id() * Router::shared_words(experts);
    for (int row = warp_id(); row < moe.rows && warp_id() < args.routers; row += args.routers) {
        Choice choice = choose(args, row, logits + warp_id() * padded, keys);
        if (lane_id() < moe.used) vote(row, lane_id(), choice);
    }
    block_sync();

    // An expert's first row draws its number: the group in the high half, and the first output in the low one.
    auto publish = [&](u32 group, ExpertGroup value) {
        moe.routing.groups[group] = value;
        moe.routing.places[group] = moe.resident ? moe.resident + value.expert * moe.expert_bytes : nullptr;
    };
    for (int i = thread_id(); i < entries; i += block_threads()) {
        if (votes[i].place > 0) continue;
        u32 expert = votes[i].expert, users = rows[expert];
        u32 number = numbers[expert] = numbers[expert] ? atomic_add(&next_number, 0x10000u + users) : DROPPED;
        if (number == DROPPED) continue;
        if (posts) store_system(moe.mailbox.groups + (number >> 16), {expert, users, number & 0xffff, sequence});
        publish(number >> 16, {expert, users, number & 0xffff, 0});
    }
    block_sync();

    int groups = next_number >> 16;
    if (posts && thread_id() == 0) store_system(moe.mailbox.groups + groups, {0, 0, 0, sequence});
    for (int group = groups + thread_id(); group < moe.max_groups; group += block_threads()) publish(group, {});
    for (int i = thread_id(); i < entries; i += block_threads()) {
        Vote vote = votes[i];
        u32 number = numbers[vote.expert], row = quotient(i, moe.used);
        int output = number == DROPPED ? -1 : (int)(number & 0xffff) + vote.place;
        moe.routing.choices[i] = {vote.expert, output, (int)(number >> 16), vote.weight};
        if (output < 0) continue;
        moe.routing.sources[output] = row;
        if (posts) store_system(moe.mailbox.sources + output, row);
    }
    if (posts) raise_flag(moe.mailbox.input_sent + moe.rows, sequence);
    return groups;
}

DEVICE int count_groups(const MoeArgs& moe) {
    await_inputs();
    int groups = 0;
    while (groups < moe.max_groups && moe.routing.groups[groups].rows) groups++;
    return groups;
}

DEVICE void finish_shared_expert(const RouteArgs& args, int block) {
    const ProjectPart& down = args.down;
    int batch = quotient(block, down.end_block), first_row = batch * down.batch;
    TileRun run(down, down.weights.data, block - batch * down.end_block);
    auto fill = [&](const Stage& stage) {
        stage.compute([&](int t, int column) {
            int index = (first_row + t) * stage.columns + column;
            Floats4 gate = load_four(args.gate + index), up = load_four(args.up + index);
            return four([&](int k) { return hidden_value(args.activation, gate.f[k], up.f[k]); });
        });
    };
    run.store(run.multiply<ANY_FORMAT>(lesser(down.batch, args.moe.rows - first_row), fill), first_row);
}
}  // namespace

// A wide window has more rows than one block has warps. Grid: rows, with a warp for each.
KERNEL(choose_experts, 32, 1, RouteArgs) {
    await_inputs();
    float* logits = dynamic_shared<float>();
    Choice choice = choose(args, block_x(), logits, (u32*)logits + ((args.moe.experts + 3) & ~3));
    if (lane_id() < args.moe.used) args.moe.routing.choices[block_x() * args.moe.used + lane_id()] = choice;
}

// Block 0 routes, and the shared expert's blocks follow. With a mailbox, a further one sends each row's input.
KERNEL(route, PROJECT_THREADS, 2, RouteArgs) {
    const MoeArgs& moe = args.moe;
    if (block_x() > 0 && block_x() <= args.shared_blocks) return finish_shared_expert(args, block_x() - 1);
    // A host that has been left behind may still be reading an earlier layer's post.
    bool posts = moe.mailbox.groups && !moe.pass.header->abandoned;
    u32 sequence = posts ? sequence_of(moe) : 0;
    if (block_x() > 0) {
        await_inputs();
        if (posts) send_input(moe, block_x() - args.shared_blocks - 1, sequence);
        return;
    }
    int groups = args.is_answered ? count_groups(moe) : route_rows(args, posts, sequence);
    if (args.waits) receive_placements(moe, posts ? groups : 0, sequence);
}

// Grid: pieces of a row, rows. Experts are added in the order of their rank, wherever they were computed.
KERNEL(combine, 128, 1, MoeArgs) {
    enum { IN_FLIGHT = 10 };
    SHARED const float* sources[MAX_USED];
    SHARED float weights[MAX_USED];
    SHARED u32 on_cpu;
    int row = block_y(), column = 4 * (block_x() * block_threads() + thread_id());
    if (warp_id() == 0) {
        bool missed = false;
        if (lane_id() < args.used) {
            Choice choice = args.routing.choices[row * args.used + lane_id()];
            missed = args.mailbox.outputs && choice.output >= 0 && !args.routing.places[choice.group];
            const float* outputs = missed ? args.mailbox.outputs : args.outputs;
            sources[lane_id()] = choice.output < 0 ? nullptr : outputs + (i64)choice.output * args.width;
            weights[lane_id()] = choice.weight;
        }
        u32 lanes = ballot(missed);
        if (lane_id() == 0) on_cpu = lanes;
    }
    block_sync();
    await_earlier();
    if (args.mailbox.report && row == 0 && column == 128) {
        Fetches fetches = *args.routing.fetches;
        store_system(args.mailbox.report, {fetches.count, fetches.began, fetches.ended, (u32)clock_ns()});
    }
    if (on_cpu) {
        if (thread_id() == 0) await_entry(args, args.mailbox.computed, sequence_of(args)), system_fence();
        block_sync();
    }
    start_later();
    if (column >= args.width) return;

    Floats4 sum = {};
    auto add = [&](float weight, Floats4 values) {
#pragma unroll
        for (int k = 0; k < 4; k++) sum.f[k] = fused(weight, values.f[k], sum.f[k]);
    };
    Floats4 shared =
        args.shared_output ? *(const Floats4*)(args.shared_output + (i64)row * args.width + column) : Floats4{};
    float logits[ROUTER_SLICES] = {};
#pragma unroll
    for (int slice = 0; slice < ROUTER_SLICES; slice++)
        if (args.shared_logit && slice < args.slices[1])
            logits[slice] = args.shared_logit[(i64)row * args.strides[1] + slice * TILE];
    for (int first = 0; first < args.used; first += IN_FLIGHT) {
        Floats4 values[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i < args.used && sources[first + i])
                values[i] = load_published((const Floats4*)(sources[first + i] + column));
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i < args.used) add(weights[first + i], values[i]);
    }
    float logit = 0;
#pragma unroll
    for (float part : logits) logit += part;
    add(args.shared_logit ? fast_sigmoid(logit) : 1, shared);
    *(Floats4*)(args.y + (i64)row * args.width + column) = sum;
}
