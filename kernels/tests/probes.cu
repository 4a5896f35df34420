// Small kernels for the driver's tests, which between them use all of portable.h.
#include "../portable.h"

struct ProbeArgs {
    u32* out;
    const u32* in;
    u32 value, count;
};

DEVICE int global_id() {
    return ((block_z() * grid_y() + block_y()) * grid_x() + block_x()) * block_threads() + thread_id();
}

KERNEL(probe_add, 256, 1, ProbeArgs) {
    if (global_id() < (int)args.count) args.out[global_id()] = load_streaming(args.in + global_id()) + args.value;
}

// Twelve results for each thread's four words: two of bits and two floats.
KERNEL(probe_arithmetic, 256, 1, ProbeArgs) {
    Words4 in = load_streaming((const Words4*)args.in + global_id());
    float x = as_float(in.w[2]), y = as_float(in.w[3]);
    u32* out = args.out + global_id() * 12;
    out[0] = dot4(in.w[0], in.w[1], 7);
    out[1] = byte_permute(in.w[0], in.w[1], in.w[2] & 0x7777);
    out[2] = popcount(in.w[0]);
    out[3] = float_to_half(x);
    out[4] = as_bits(half_to_float(load_streaming((const u16*)args.in + global_id() * 8) & 0xbfff));
    out[5] = as_bits(fused(x, y, x));
    out[6] = as_bits(x * y + x);
    out[7] = as_bits(x / y);
    out[8] = as_bits(square_root(y));
    out[9] = as_bits(round_even(x));
    out[10] = as_bits(fast_exp(x));
    out[11] = as_bits(fast_log(y));
}

// Threads from `count` on leave at once. The others write what they learn of their neighbours, four words each.
KERNEL(probe_neighbours, 256, 1, ProbeArgs) {
    if (thread_id() >= (int)args.count) return;
    SHARED int total;
    u32* mirror = dynamic_shared<u32>();
    u32 own = args.in[global_id()];
    if (thread_id() == 0) total = 0;
    mirror[args.count - 1 - thread_id()] = own;
    block_sync();
    atomic_add(&total, (int)own);
    block_sync();
    u32* out = args.out + global_id() * 4;
    out[0] = shuffle_xor(own, 1) + shuffle(own, 0);
    out[1] = ballot(own & 1);
    out[2] = mirror[thread_id()];
    out[3] = total;
}

// The last thread rings out[0], the first waits until in[0] is `value`, and then all answer with in[4..8] plus one.
KERNEL(probe_handshake, 64, 1, ProbeArgs) {
    if (thread_id() == block_threads() - 1) store_system(args.out, args.value);
    u64 start = clock_ns();
    if (thread_id() == 0)
        while (load_system(args.in) != args.value && clock_ns() - start < args.count * 1000000ull) spin_pause();
    block_sync();
    system_fence();
    Words4 words = load_system((const Words4*)args.in + 1);
    for (u32& word : words.w) word++;
    store_system((Words4*)args.out + 1, words);
}

#if defined(SIMULATOR)
// Mistakes that the simulator must expose, chosen by `value`.
KERNEL(probe_mistake, 64, 1, ProbeArgs) {
    SHARED u32 fixed[64];
    if (args.value == 0) *(Words4*)args.out = *(const Words4*)(args.in + 1);
    if (args.value == 1) thread_id() % 2 ? block_sync() : warp_sync();
    if (args.value == 2) args.out[thread_id()] = fixed[thread_id()] & dynamic_shared<u32>()[thread_id()];
    if (args.value == 3) fixed[thread_id()] = 1, args.out[thread_id()] = fixed[63 - thread_id()];
    if (args.value == 4) args.out[1ll << 45] = 0;
}
#endif
