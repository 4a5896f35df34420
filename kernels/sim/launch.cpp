// Modules, which are shared objects here, and the scheduler that runs a kernel's blocks one after another.
//
// A warp runs as far as it can before the next one starts, and every other block takes its warps backwards,
// so a missing barrier gives a wrong answer every time instead of now and then.
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "runtime.h"

namespace sim {
namespace {
constexpr size_t ALL_STACKS = (MOST_THREADS + 1) * STACK_BYTES;
constexpr size_t PAGE = 4096;
constexpr int EAGER_SPINS = 200;

[[noreturn]] MODULE_ABI void lane_main() {
    for (const Block& block = *lane().block;; stop(DONE)) {
        lane().copies.count = lane().copies.group = 0;
        block.kernel->run(block.arguments);
    }
}

struct Module;

struct Function {
    const Kernel* kernel;
    const Module* module;
};

struct Module : Image {
    std::mutex mutex;
    std::list<Function> functions;
    Counted counted;

    void poison_shared() const {
        if (shared_bytes) memset(shared(), POISON, shared_bytes);
    }

    // The module's kernels keep their SHARED variables side by side, so only the writes show which are whose.
    __attribute__((no_sanitize("address"))) size_t shared_bytes_written() const {
        if (!shared_bytes) return 0;
        size_t written = 0;
        auto words = (const int64_t*)shared();
        for (size_t at = 0; at < shared_bytes / sizeof *words; at++) written += words[at] != -1;
        return written * sizeof *words;
    }
};

Status report(const Block& block) {
    std::string place = block.file ? " at " + std::string(block.file) + ":" + std::to_string(block.line) : "";
    return refuse(LAUNCH_FAILURE, "%s, block (%u, %u, %u): %s%s", block.kernel->name, block.index[0], block.index[1],
                  block.index[2], block.fault, place.c_str());
}
}  // namespace

Multiprocessor::~Multiprocessor() {
    if (stacks) unreserve(stacks, ALL_STACKS);
}

Status Multiprocessor::run(Block block, size_t shared_bytes) {
    std::unique_ptr<char[]> shared(new char[shared_bytes]);
    block.dynamic_shared = shared.get();
    prepare(block);
    bool backwards = false;
    auto& [x, y, z] = block.index;
    for (z = 0; z < block.grid[2]; z++)
        for (y = 0; y < block.grid[1]; y++)
            for (x = 0; x < block.grid[0]; x++, backwards = !backwards) {
                memset(block.dynamic_shared, POISON, shared_bytes);
                if (run_block(block, backwards)) continue;
                if (block.fault) return report(block);
                return refuse(LAUNCH_TIMEOUT, "%s waits for so long that the watchdog resets the GPU", block.kernel->name);
            }
    return SUCCESS;
}

// Gives each thread a stack, with a guard page at its bottom, on which it starts at `lane_main`.
void Multiprocessor::prepare(Block& block) {
    if (!stacks) stacks = reserve(ALL_STACKS);
    auto bottom = [&](unsigned thread) { return ((uintptr_t)stacks / STACK_BYTES + 1 + thread) * STACK_BYTES; };
    for (; guarded < block.threads; guarded++) commit((char*)bottom(guarded) + PAGE, STACK_BYTES - PAGE);
    warps.resize((block.threads + WARP - 1) / WARP);
    for (Scheduled& scheduled : warps) {
        scheduled.all = scheduled.linked = 0;
        scheduled.warp.offering = scheduled.warp.buffers[0], scheduled.warp.offered = scheduled.warp.buffers[1];
    }
    for (unsigned thread = 0; thread < block.threads; thread++) {
        Scheduled& scheduled = warps[thread / WARP];
        Lane* lane = scheduled.lanes[thread % WARP] = lane_of_stack(bottom(thread));
        lane->context = {(void*)lane_main, (void**)lane - 1 /* aligned as after a call */, nullptr, nullptr};
        lane->warp = &scheduled.warp, lane->block = &block, lane->thread = thread, lane->bit = 1u << thread % WARP;
        scheduled.all |= lane->bit;
    }
}

bool Multiprocessor::run_block(Block& block, bool backwards) {
    for (Scheduled& scheduled : warps) memset(scheduled.warp.stopped, 0, sizeof scheduled.warp.stopped);
    for (int spins = 0;;) {
        unsigned spinning = 0, at_barrier = 0;
        for (size_t turn = 0; turn < warps.size(); turn++) {
            Scheduled& scheduled = warps[backwards ? warps.size() - 1 - turn : turn];
            advance(block, scheduled);
            if (block.fault) return false;
            spinning |= scheduled.warp.stopped[SPIN], at_barrier |= scheduled.warp.stopped[BARRIER];
        }
        if (!spinning && !at_barrier) return true;
        if (spinning) pause(spins++);
        if (has_tripped_watchdog()) return false;
        for (Scheduled& scheduled : warps) scheduled.warp.stopped[spinning ? SPIN : BARRIER] = 0;
    }
}

void Multiprocessor::pause(int spins) {
    using Clock = std::chrono::steady_clock;
    auto start = Clock::now();
    spins < EAGER_SPINS ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(50));
    // The kernel is not to blame if this thread gets no core.
    waited += std::min<Clock::duration>(Clock::now() - start, std::chrono::milliseconds(50));
}

bool Multiprocessor::has_tripped_watchdog() const {
    return knobs->watchdog_milliseconds && waited > std::chrono::milliseconds(knobs->watchdog_milliseconds);
}

// Runs a warp until each lane is at a barrier, is done, spins, or waits for one that spins.
void Multiprocessor::advance(Block& block, Scheduled& scheduled) {
    Warp& warp = scheduled.warp;
    unsigned* stopped = warp.stopped;
    while (unsigned ready = scheduled.all & ~(stopped[EXCHANGE] | stopped[BARRIER] | stopped[DONE])) {
        if (ready != scheduled.linked) {
            Context* next = &block.scheduler;
            for (int at = WARP - 1; at >= 0; at--)
                if (ready >> at & 1) scheduled.lanes[at]->next = next, next = &scheduled.lanes[at]->context;
            scheduled.linked = ready;
        }
        jump(&block.scheduler, &scheduled.lanes[__builtin_ctz(ready)]->context);
        if (stopped[FAULT] || stopped[SPIN] || !stopped[EXCHANGE]) return;
        if (stopped[BARRIER]) {
            block.fault = "some lanes of a warp wait at block_sync while others wait for the warp";
            return;
        }
        warp.present = stopped[EXCHANGE], stopped[EXCHANGE] = 0;
        std::swap(warp.offering, warp.offered);
    }
}

EXPORT Status hipModuleLoadData(Module** result, const char* image) {
    TRY(begin_call());
    if (memcmp(image, "\177ELF", 4) != 0) return INVALID_IMAGE;
    auto module = std::make_unique<Module>();
    if (std::string why = module->load(image); !why.empty()) return refuse(INVALID_IMAGE, "%s", why.c_str());
    *result = module.release();
    return SUCCESS;
}

EXPORT Status hipModuleUnload(Module* module) { return drain(), delete module, SUCCESS; }

EXPORT Status hipModuleGetFunction(Function** result, Module* module, const char* name) {
    auto kernel = (const Kernel*)module->find("kernel_" + std::string(name));
    if (!kernel) return NOT_FOUND;
    trace_kernel("loaded", name);
    std::lock_guard lock(module->mutex);
    *result = &module->functions.emplace_back(Function{kernel, module});
    return SUCCESS;
}

EXPORT Status hipModuleLaunchKernel(const Function* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                    unsigned, unsigned, unsigned shared_bytes, Stream* stream, void**, void** extra) {
    TRY(begin_call());
    const Kernel& kernel = *function->kernel;
    auto arguments = (const char*)extra[1];
    size_t bytes = *(size_t*)extra[3];
    if (bytes != kernel.argument_bytes) {
        return refuse(INVALID_VALUE, "%s takes %u bytes, not %zu", kernel.name, kernel.argument_bytes, bytes);
    }
    TRY(check_card(function->module->counted, "a module"));
    TRY(check_pointers(arguments, bytes));
    // The grid's limits are NVIDIA's, which are the tighter.
    if (threads == 0 || threads > std::min<unsigned>(kernel.most_threads, MOST_THREADS) || y > 65535 || z > 65535 ||
        shared_bytes > knobs->shared_bytes) {
        return refuse(INVALID_CONFIGURATION, "%s cannot run as (%u, %u, %u) blocks of %u threads and %u shared bytes",
                      kernel.name, x, y, z, threads, shared_bytes);
    }
    trace_kernel("launched", kernel.name);
    return enqueue(stream, [=, copy = std::vector<char>(arguments, arguments + bytes)](Multiprocessor& processor) {
        knobs->kernels++;
        function->module->poison_shared();
        Block block{{}, {x, y, z}, threads, nullptr, {}, function->kernel, copy.data(), nullptr, nullptr, 0};
        auto run = [&] {
            in_kernel = true;
            if (Status status = processor.run(block, shared_bytes)) device_fault = status;
            in_kernel = false;
        };
        is_faulty(block.kernel->name) ? run_faultily(run) : run();
        if (size_t used = shared_bytes + function->module->shared_bytes_written(); used > size_t(knobs->shared_bytes)) {
            device_fault = refuse(LAUNCH_FAILURE, "%s uses %zu bytes of shared memory", block.kernel->name, used);
        }
    });
}
}  // namespace sim
