// What the parts of the stand-in libamdhip64 share. Each copy of the library is one machine, with one or two GPUs.
#pragma once
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "lanes.h"
#include "os/os.h"

namespace sim {
// HIP's own numbers.
enum Status : unsigned {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_CONFIGURATION = 9,
    NO_DEVICE = 100,
    INVALID_IMAGE = 200,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    LAUNCH_TIMEOUT = 702,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    LAUNCH_FAILURE = 719,
    FORBIDDEN_IN_CAPTURE = 900,
    CAPTURE_INVALIDATED = 901,
};

// The file `knobs` beside the library, mapped so that a test in any process can turn and read them.
// `Knob` in src/lib.rs has the same order, and says what each means.
struct Knobs {
    std::atomic<int64_t> arch, wave_size, shared_bytes, vram_bytes, second_vram_bytes, integrated, refuse_pinning,
        refuse_products, fail_in, refuse_in, hang_in, hanging, delayed_stream, delay_microseconds, calls, allocations,
        kernels, blas_solution, tuned_products, trace_kernels, faulty_kernel, defers_launches, pinning_budget,
        pinned_bytes, most_pinned_bytes, watchdog_milliseconds, stop_host_in, freed_early, vram_budget, vram_used,
        objects;
};

extern Knobs* knobs;

// A kernel's fault, which every later call returns.
extern std::atomic<Status> device_fault;

// Time that events count although it never passed.
extern std::atomic<int64_t> pretended_seconds;

// Opens a call that can fail: gives the device's fault, or `injected` if it is this call's turn, or SUCCESS.
Status begin_call(Status injected = LAUNCH_FAILURE);

// Counts a knob down, and tells when it reaches 0.
bool is_due(std::atomic<int64_t>& countdown);

// Prints why a call is refused, since a status alone would leave the test's author guessing.
__attribute__((format(printf, 2, 3))) Status refuse(Status status, const char* format, ...);

// The card that `hipSetDevice` has chosen for this thread.
extern thread_local int current_card;

// A member that counts its owner among the live objects, and ties it to the card that it was made on.
struct Counted {
    int card = current_card;

    Counted() { knobs->objects++; }
    Counted(const Counted&) : Counted() {}
    ~Counted() { knobs->objects--; }
};

// The cards have no peer access: a call may use only objects of the current one.
Status check_card(const Counted& object, const char* what);

// The same for whatever VRAM a kernel's arguments point to.
Status check_pointers(const void* arguments, size_t bytes);

// Memory that kernels can reach.
struct Allocation {
    char* start;
    size_t bytes;
    bool in_vram;
};

std::vector<Allocation> list_allocations();

// Adds a kernel's name to the file `list` beside the library, if a test asks for a trace.
void trace_kernel(const char* list, const char* name);

// Whether a test wants this kernel to be faulty.
bool is_faulty(const char* name);

// Runs a kernel, and then makes a part of its output wrong.
void run_faultily(const std::function<void()>& kernel);

// The lanes' stacks of one stream, and the scheduler that runs a grid on them.
class Multiprocessor {
public:
    ~Multiprocessor();
    Status run(Block block, size_t shared_bytes);

    // How long the kernels of one launch or graph have waited. A real GPU would do all else in no time.
    std::chrono::steady_clock::duration waited{};

private:
    struct Scheduled {
        Warp warp;
        Lane* lanes[WARP];
        unsigned all, linked;
    };

    void prepare(Block& block);
    bool run_block(Block& block, bool backwards);
    void pause(int spins);
    bool has_tripped_watchdog() const;
    void advance(Block& block, Scheduled& warp);

    char* stacks = nullptr;
    unsigned guarded = 0;
    std::vector<Scheduled> warps;
};

struct Stream;
using Work = std::function<void(Multiprocessor&)>;

// Queues work on a stream, or records it if the stream is being captured.
Status enqueue(Stream* stream, Work work);

// Refuses, and spoils the capture, if this thread is capturing.
Status outside_capture(const char* call);

// Waits for every stream, as freeing memory does on a real GPU.
void drain();
}  // namespace sim

#define TRY(...) \
    if (sim::Status status = (__VA_ARGS__)) return status
