// What a module and the simulator's runtime share: every lane of a block is a fiber on one thread.
//
// A lane runs until it needs its neighbours, then jumps straight to the next lane of its warp. The last one jumps to
// the scheduler in launch.cpp. No standard header is included, because kernels see this file.
#pragma once

#define BUILTIN __attribute__((always_inline, no_sanitize("alignment"))) inline
// Modules are the same ELF files for both systems, as a real GPU's are.
#define MODULE_ABI __attribute__((sysv_abi))

namespace sim {
constexpr int WARP = 32;
constexpr int MOST_THREADS = 1024;
// The most that a lane offers to its warp in one exchange.
constexpr int OFFER_BYTES = 64;
constexpr int MOST_COPIES = 64;
// Fresh memory reads as NaN in every floating-point format, and as -1.
constexpr int POISON = 0xff;
using Address = __UINTPTR_TYPE__;
constexpr Address STACK_BYTES = 1 << 18;

// What a module exports for each kernel, as `kernel_<name>`.
struct Kernel {
    const char* name;
    unsigned most_threads;
    unsigned argument_bytes;
    void (MODULE_ABI* run)(const void* arguments);
};

// Why a lane stopped.
enum Stop { EXCHANGE, BARRIER, SPIN, DONE, FAULT, STOPS };

struct Context {
    void *resume, *rsp, *rbp, *rbx;
};

struct Block {
    unsigned index[3], grid[3], threads;
    void* dynamic_shared;
    Context scheduler;
    const Kernel* kernel;
    const void* arguments;
    // Set by a lane that stops with FAULT.
    const char *fault, *file;
    unsigned line;
};

struct Warp {
    // For each Stop, a bit per lane that waits there.
    unsigned stopped[STOPS];
    // The lanes that took part in the last exchange.
    unsigned present;
    // Two buffers take turns, because a lane makes its next offer before its neighbours have read the last one.
    unsigned char *offering, *offered;
    alignas(64) unsigned char buffers[2][WARP * OFFER_BYTES];
    // What the first lane worked out for all from their offers.
    alignas(64) unsigned char result[1024];
};

struct Copy {
    void* to;
    const void* from;
    int bytes, group;
};

// A lane's asynchronous copies that have not landed, and the group that the next one joins.
struct Copies {
    int count, group;
    Copy list[MOST_COPIES];
};

struct alignas(64) Lane {
    Context context;
    Context* next;
    Warp* warp;
    Block* block;
    int thread;
    unsigned bit;
    Copies copies;
};

// A lane's record tops its stack, so the stack pointer finds it faster than thread-local storage would.
// The tops are staggered to spread a warp over the cache's sets.
BUILTIN Lane* lane_of_stack(Address address) {
    return (Lane*)((address | (STACK_BYTES - 1)) + 1 - address / STACK_BYTES % WARP * 128) - 1;
}

BUILTIN Lane& lane() {
    Address rsp;
    asm("mov %%rsp, %0" : "=r"(rsp));
    return *lane_of_stack(rsp);
}

BUILTIN int lane_in_warp() { return (unsigned)lane().thread % WARP; }

// Inlined so that each jump has its own history in the branch predictor, and only live registers are saved.
BUILTIN void jump(Context* from, Context* to) {
    asm volatile("lea 1f(%%rip), %%rax; mov %%rax, (%0); mov %%rsp, 8(%0); mov %%rbp, 16(%0); mov %%rbx, 24(%0);"
                 "mov 8(%1), %%rsp; mov 16(%1), %%rbp; mov 24(%1), %%rbx; jmp *(%1); 1:"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
                   "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14",
                   "xmm15", "cc", "memory");
}

BUILTIN void stop(Stop why) {
    Lane& self = lane();
    self.warp->stopped[why] |= self.bit;
    jump(&self.context, self.next);
}

// Offers a value and waits for the warp. The result holds every lane's offer, until this lane's next exchange.
template <class T> BUILTIN const T* exchange(const T& value) {
    static_assert(sizeof(T) <= OFFER_BYTES);
    ((T*)lane().warp->offering)[lane_in_warp()] = value;
    stop(EXCHANGE);
    return (const T*)lane().warp->offered;
}

// Whether this lane resumes before the others of the last exchange.
BUILTIN bool is_first_present() { return !(lane().warp->present & (lane().bit - 1)); }

// Ends the launch as a GPU's exception would.
[[noreturn]] inline void fault(const char* what, const char* file, unsigned line) {
    Block& block = *lane().block;
    block.fault = what, block.file = file, block.line = line;
    lane().next = &block.scheduler;
    stop(FAULT);
    __builtin_unreachable();
}
}  // namespace sim
