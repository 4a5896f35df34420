// What a compiler must be able to build for a card before setup gives it the real kernels.
#include "portable.h"

struct ProbeArgs {
    int* sums;
};

KERNEL(probe, 32, 1, ProbeArgs) {
    if constexpr (sizeof(args) == 8) args.sums[thread_id()] = shuffle_xor(dot4(thread_id(), 0x01020304, 0), 1);
}
