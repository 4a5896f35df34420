// Loads of 16 bytes from the packed layout, for AMD's decoding kernels.
//
// A lane needs one word from each of the layout's lines of 64 bytes. Four adjacent lines are 16 bytes for each lane of
// a slot, so the slot loads them at once, and then transposes them through shared memory to give each lane its row.
#pragma once
#include "hardware.h"

constexpr bool WIDE_LOADS = !PTX_ARCH;

struct Transposer {
    Words4* buffer;
    u32 thread;

    // For a block of up to `Threads` threads. gpu/matmul.rs allows for the buffer.
    template <int Threads> static DEVICE Transposer of_block() {
        SHARED Words4 buffer[Threads];
        u32 thread = thread_id();
        pin_in_register(thread);
        return {buffer, thread};
    }

    // Turns a lane's 16 bytes of four lines into its word of each line. A whole warp calls it.
    DEVICE Words4 operator()(Words4 lines) const {
        // A warp's second slot swaps neighbouring lines, so that the two slots read different banks.
        u32 swap = thread & 16;
        buffer[thread ^ swap / 4] = lines;
        warp_sync();
        const u32* first = (const u32*)(buffer + (thread & ~15)) + thread % 16;
        const u32 *even = first + swap, *odd = first + (16 - swap);
        Words4 words = {{even[0], odd[0], even[32], odd[32]}};
        warp_sync();
        return words;
    }
};
