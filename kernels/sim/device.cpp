// The simulated GPU's description, its injected failures, and its memory.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <string>

#include "runtime.h"

namespace sim {
Knobs* knobs;
std::atomic<Status> device_fault;
std::atomic<int64_t> pretended_seconds;
thread_local int current_card;

bool is_due(std::atomic<int64_t>& countdown) { return countdown > 0 && --countdown == 0; }

Status begin_call(Status injected) {
    knobs->calls++;
    knobs->allocations += injected == OUT_OF_MEMORY;
    bool refused = injected == OUT_OF_MEMORY && is_due(knobs->refuse_in);
    return is_due(knobs->fail_in) || refused ? injected : device_fault.load();
}

Status refuse(Status status, const char* format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulator: %s\n", message);
    return status;
}

Status check_card(const Counted& object, const char* what) {
    if (object.card == current_card) return SUCCESS;
    return refuse(INVALID_HANDLE, "%s of card %d is used on card %d", what, object.card, current_card);
}

namespace {
int card_count() { return knobs->second_vram_bytes ? 2 : 1; }
int64_t vram_of(int card) { return card ? knobs->second_vram_bytes : knobs->vram_bytes; }

__attribute__((constructor)) void map_knobs() { knobs = (Knobs*)map_file(beside_library("knobs"), sizeof(Knobs)); }

constexpr std::align_val_t ALIGNMENT{256};

enum Place { VRAM, PINNED, REGISTERED };

struct Region {
    size_t bytes;
    Place place;
    Counted counted;
};

// Never destroyed, because a stream's thread may outlive `main`.
struct Memory {
    std::mutex mutex;
    std::map<const char*, Region> regions;
    size_t vram_used[2] = {};

    size_t vram_free() const { return std::max<int64_t>(vram_of(current_card) - vram_used[current_card], 0); }

    bool can_pin(size_t bytes) const {
        return !knobs->pinning_budget || knobs->pinned_bytes + int64_t(bytes) <= knobs->pinning_budget;
    }

    void count_pinned(size_t bytes) {
        knobs->most_pinned_bytes = std::max<int64_t>(knobs->most_pinned_bytes, knobs->pinned_bytes += bytes);
    }

    // The region that starts last at or before `address`, if it holds that address.
    const std::pair<const char* const, Region>* find(const void* address) const {
        auto after = regions.upper_bound((const char*)address);
        if (after == regions.begin()) return nullptr;
        auto& entry = *--after;
        return address < entry.first + entry.second.bytes ? &entry : nullptr;
    }
}& memory = *new Memory;

Status allocate(void** result, size_t bytes, Place place) {
    TRY(begin_call(OUT_OF_MEMORY));
    TRY(outside_capture("an allocation"));
    std::lock_guard lock(memory.mutex);
    bool fits = place == VRAM ? bytes <= memory.vram_free() : memory.can_pin(bytes);
    if (!fits || !(*result = operator new(bytes, ALIGNMENT, std::nothrow))) return OUT_OF_MEMORY;
    memset(*result, POISON, bytes);
    memory.vram_used[current_card] += place == VRAM ? bytes : 0;
    knobs->vram_used = memory.vram_used[0];
    if (place != VRAM) memory.count_pinned(bytes);
    memory.regions.emplace((char*)*result, Region{bytes, place, {}});
    return SUCCESS;
}

Status release(void* start, Place place) {
    TRY(outside_capture("freeing memory"));
    drain();
    std::lock_guard lock(memory.mutex);
    auto region = memory.regions.find((char*)start);
    if (region == memory.regions.end() || region->second.place != place) return refuse(INVALID_VALUE, "a bad free");
    memory.vram_used[region->second.counted.card] -= place == VRAM ? region->second.bytes : 0;
    knobs->vram_used = memory.vram_used[0];
    knobs->pinned_bytes -= place == VRAM ? 0 : region->second.bytes;
    knobs->freed_early += !is_mapped(start, region->second.bytes);
    memory.regions.erase(region);
    if (place != REGISTERED) operator delete(start, ALIGNMENT);
    return SUCCESS;
}

// A device's side of a copy lies in one region of VRAM. The host's side is in no VRAM, and if it starts in a pinned
// region it ends there too, as the real runtimes demand.
Status check_range(const void* start, size_t bytes, bool on_device) {
    std::lock_guard lock(memory.mutex);
    auto region = memory.find(start);
    bool in_vram = region && region->second.place == VRAM;
    if (in_vram) TRY(check_card(region->second.counted, "VRAM"));
    bool overruns = region && (const char*)start + bytes > region->first + region->second.bytes;
    if (bytes == 0 || (in_vram == on_device && !overruns)) return SUCCESS;
    return refuse(INVALID_VALUE, "%zu bytes at %p are not one %s region", bytes, start, on_device ? "device" : "host");
}
}  // namespace

Status check_pointers(const void* arguments, size_t bytes) {
    // Two counts, or a float and a count, can spell a lower address. Only Wine's heap lies there.
    constexpr uintptr_t LOWEST_CHECKED = uintptr_t(1) << 46;
    std::lock_guard lock(memory.mutex);
    for (size_t at = 0; at < bytes / sizeof(void*); at++) {
        uintptr_t word = ((const uintptr_t*)arguments)[at];
        auto region = word >= LOWEST_CHECKED ? memory.find((const void*)word) : nullptr;
        if (region && region->second.place == VRAM) TRY(check_card(region->second.counted, "VRAM"));
    }
    return SUCCESS;
}

std::vector<Allocation> list_allocations() {
    std::lock_guard lock(memory.mutex);
    std::vector<Allocation> all;
    for (auto& [start, region] : memory.regions) all.push_back({(char*)start, region.bytes, region.place == VRAM});
    return all;
}

EXPORT Status hipInit(unsigned) { return knobs && knobs->arch ? SUCCESS : NO_DEVICE; }
EXPORT Status hipRuntimeGetVersion(int* version) { return *version = 70000000, SUCCESS; }
EXPORT Status hipGetLastError() { return SUCCESS; }
EXPORT Status hipGetDeviceCount(int* count) { return *count = card_count(), SUCCESS; }
EXPORT Status hipGetDevice(int* device) { return *device = current_card, SUCCESS; }

EXPORT Status hipSetDevice(int device) {
    if (device < 0 || device >= card_count()) return INVALID_VALUE;
    return current_card = device, SUCCESS;
}

EXPORT const char* hipGetErrorString(Status status) {
    switch (status) {
    case OUT_OF_MEMORY: return "out of memory";
    case NO_DEVICE: return "no ROCm-capable device is detected";
    case LAUNCH_FAILURE: return "unspecified launch failure";
    case LAUNCH_TIMEOUT: return "the launch timed out and was terminated";
    default: return "refused by the simulator";
    }
}

// Fills hipDeviceProp_tR0600 by offset.
EXPORT Status hipGetDevicePropertiesR0600(char* properties, int card) {
    TRY(begin_call());
    memset(properties, 0, 1472);
    strcpy(properties, "Simulated GPU");
    *(uint64_t*)(properties + 272) = luid_of(card);
    *(size_t*)(properties + 288) = vram_of(card);
    *(size_t*)(properties + 296) = knobs->shared_bytes;
    *(int*)(properties + 308) = knobs->wave_size;
    *(int*)(properties + 388) = 4;  // multiprocessors
    *(int*)(properties + 392) = knobs->watchdog_milliseconds != 0;
    *(int*)(properties + 396) = knobs->integrated;
    snprintf(properties + 1160, 256, "gfx%x:xnack-", unsigned(knobs->arch));
    return SUCCESS;
}

EXPORT Status hipMemGetInfo(size_t* free, size_t* total) {
    TRY(begin_call());
    std::lock_guard lock(memory.mutex);
    *free = memory.vram_free(), *total = vram_of(current_card);
    return SUCCESS;
}

EXPORT Status hipMalloc(void** result, size_t bytes) { return allocate(result, bytes, VRAM); }
EXPORT Status hipFree(void* start) { return release(start, VRAM); }
EXPORT Status hipHostMalloc(void** result, size_t bytes, unsigned) { return allocate(result, bytes, PINNED); }
EXPORT Status hipHostFree(void* start) { return release(start, PINNED); }
EXPORT Status hipHostUnregister(void* start) { return release(start, REGISTERED); }

EXPORT Status hipHostRegister(char* start, size_t bytes, unsigned) {
    TRY(begin_call(OUT_OF_MEMORY));
    TRY(outside_capture("hipHostRegister"));
    if (knobs->refuse_pinning) return OUT_OF_MEMORY;
    if (bytes == 0) return INVALID_VALUE;
    std::lock_guard lock(memory.mutex);
    auto next = memory.regions.lower_bound(start);
    if (memory.find(start) || (next != memory.regions.end() && next->first < start + bytes)) return ALREADY_REGISTERED;
    if (!memory.can_pin(bytes)) return OUT_OF_MEMORY;
    if (knobs->integrated && may_use_huge_pages(start)) {
        device_fault = refuse(LAUNCH_FAILURE, "the APU is reset when Linux moves huge pages that are registered");
    }
    memory.count_pinned(bytes);
    memory.regions.emplace(start, Region{bytes, REGISTERED, {}});
    return SUCCESS;
}

EXPORT Status hipHostGetDevicePointer(void** mapped, void* host, unsigned) {
    TRY(begin_call());
    std::lock_guard lock(memory.mutex);
    *mapped = host;
    return memory.find(host) ? SUCCESS : NOT_REGISTERED;
}

// Bit 0 of `direction` says that the copy goes to the device, and bit 1 that it comes from there.
EXPORT Status hipMemcpyAsync(void* to, const void* from, size_t bytes, unsigned direction, Stream* stream) {
    TRY(begin_call());
    TRY(check_range(to, bytes, direction & 1));
    TRY(check_range(from, bytes, direction & 2));
    return enqueue(stream, [=](Multiprocessor&) { memcpy(to, from, bytes); });
}

EXPORT Status hipMemsetAsync(void* to, int value, size_t bytes, Stream* stream) {
    TRY(begin_call());
    TRY(check_range(to, bytes, true));
    return enqueue(stream, [=](Multiprocessor&) { memset(to, value, bytes); });
}
}  // namespace sim
