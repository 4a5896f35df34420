// Faulty kernels, for tests of the self-check, and the trace that tells such a test which kernels there are.
//
// A faulty kernel runs as usual, and then a part of what it wrote is changed a little. What it wrote is found by
// comparing memory before and after, so nothing else should be writing meanwhile. src/kernel_faults.rs drives this.
#include <algorithm>
#include <cstring>
#include <fstream>
#include <string>

#include "runtime.h"

namespace sim {
namespace {
// One in this many of the words that the kernel changed is made wrong.
constexpr size_t STRIDE = 7;
// Words below this are taken for counts or indices.
constexpr uint32_t SMALL = 1 << 20;

// An index is off by one, a float by 6 to 12%, and a packed half or byte by as much or less.
uint32_t corrupt(uint32_t word) { return word >= SMALL ? word ^ SMALL : word ? word - 1 : 1; }

// A wrong address would only crash, which any check notices.
bool is_in_address(const uint32_t* word, const std::vector<Allocation>& allocations) {
    auto address = *(const char* const*)((uintptr_t)word & ~uintptr_t(7));
    return std::any_of(allocations.begin(), allocations.end(), [&](const Allocation& allocation) {
        return allocation.start <= address && address < allocation.start + allocation.bytes;
    });
}
}  // namespace

void trace_kernel(const char* list, const char* name) {
    if (knobs->trace_kernels) std::ofstream(beside_library(list), std::ios::app) << name << '\n';
}

bool is_faulty(const char* name) {
    std::string faulty;
    return knobs->faulty_kernel && std::ifstream(beside_library("faulty")) >> faulty && faulty == name;
}

void run_faultily(const std::function<void()>& kernel) {
    std::vector<Allocation> allocations = list_allocations();
    std::vector<std::vector<uint32_t>> before;
    for (const Allocation& allocation : allocations)
        before.emplace_back((uint32_t*)allocation.start, (uint32_t*)allocation.start + allocation.bytes / 4);
    kernel();

    // The host writes to its own memory at any time, so that is the output only of a kernel that changed no VRAM.
    size_t changed = 0;
    for (bool in_vram : {true, false}) {
        if (changed) return;
        for (size_t index = 0; index < allocations.size(); index++) {
            if (allocations[index].in_vram != in_vram) continue;
            const std::vector<uint32_t>& old = before[index];
            uint32_t* words = (uint32_t*)allocations[index].start;
            constexpr size_t PAGE_WORDS = 1024;
            for (size_t first = 0; first < old.size(); first += PAGE_WORDS) {
                size_t end = std::min(first + PAGE_WORDS, old.size());
                if (memcmp(words + first, &old[first], 4 * (end - first)) == 0) continue;
                for (size_t at = first; at < end; at++)
                    if (words[at] != old[at] && !is_in_address(words + at, allocations) && ++changed % STRIDE == 0)
                        words[at] = corrupt(words[at]);
            }
        }
    }
}
}  // namespace sim
