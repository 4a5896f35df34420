// The GPU's side of the mailbox, through which a running window and the host share its missed experts.
//
// A kernel that waits for too long abandons the window, which then runs to its end without the host and on wrong
// values.
#pragma once
#include "arithmetic.h"

DEVICE u32 sequence_of(const MoeArgs& args) { return args.pass.header->sequence + args.turn; }

// Waits until the host has written the entry for this layer, or the window is abandoned. Gives zeros in that case.
template <class Entry> DEVICE Entry await_entry(const MoeArgs& args, const Entry* entry, u32 sequence) {
    u32* abandoned = &args.mailbox.computed->abandoned;
    for (u64 start = clock_ns();; spin_pause()) {
        Entry seen = load_system(entry);
        bool gives_up = load_system(abandoned);
        if (seen.sequence == sequence) return seen;
        if (gives_up) return {};
        if (clock_ns() - start <= args.mailbox.timeout_ns) continue;
        args.pass.header->abandoned = 1;
        store_system(abandoned, 1u);
    }
}

// Tells the host that what the block has stored has come.
DEVICE void raise_flag(Flag* flag, u32 sequence) {
    system_fence();
    block_sync();
    if (thread_id() == 0) store_system(&flag->sequence, sequence);
}

// The block copies a row's input to the host.
DEVICE void send_input(const MoeArgs& args, int row, u32 sequence) {
    for (int i = row * args.width + 4 * thread_id(); i < (row + 1) * args.width; i += 4 * block_threads())
        store_system((Floats4*)(args.mailbox.inputs + i), *(const Floats4*)(args.x + i));
    raise_flag(args.mailbox.input_sent + row, sequence);
}

// The block takes the host's placements of the first `groups` groups, and lists what must be fetched.
DEVICE void receive_placements(const MoeArgs& args, int groups, u32 sequence) {
    SHARED u32 fetches, delay;
    const Routing& routing = args.routing;
    if (thread_id() == 0) fetches = delay = 0;
    block_sync();
    for (int group = thread_id(); group <= groups && groups > 0; group += block_threads()) {
        Placement placement = await_entry(args, args.mailbox.placements + group, sequence);
        u8* slot = args.mailbox.slots + (placement.slot - 1) * (u64)SLOT_UNIT;
        if (group == groups) delay = placement.slot;
        else routing.places[group] = placement.slot ? slot : placement.from;
        if (!placement.slot || !placement.from) continue;
        routing.groups[group].is_fetched = 1;
        routing.transfers[atomic_add(&fetches, 1u)] = {slot, placement.from};
    }
    block_sync();
    if (thread_id() == 0) *routing.fetches = {fetches, (u32)clock_ns() + delay, 0, 0};
}
