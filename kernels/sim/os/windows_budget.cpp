// The memory budgets of WDDM, which Wine does not have. These functions take the place of gdi32's in this process.
//
// As Microsoft documents it, a process gets a budget in each of two groups of segments, VRAM and the host's memory,
// which may change at any time. An allocation of VRAM past it succeeds all the same.
#include <cstring>

#include "../runtime.h"

// <windows.h> has macros with the names of our statuses.
extern "C" {
void* LoadLibraryA(const char* name);
void* GetProcAddress(void* library, const char* name);
int VirtualProtect(void* start, size_t bytes, unsigned protection, unsigned* earlier);
}

namespace sim {
namespace {
constexpr unsigned PAGE_EXECUTE_READWRITE = 0x40;
constexpr unsigned STATUS_INVALID_PARAMETER = 0xc000000d;
// A mapping starts at a multiple of 2 to this power.
constexpr int GRANULARITY_BITS = 16;

struct __attribute__((packed)) OpenAdapter {
    uint64_t luid;
    uint32_t adapter;
};

struct QueryMemory {
    void* process;
    uint32_t adapter, is_host_memory;
    uint64_t budget, usage;
};

// One copy of the library answers for all, so a LUID and a handle both tell where a machine's knobs are.
unsigned open_adapter(OpenAdapter* request) {
    request->adapter = request->luid >> GRANULARITY_BITS;
    return request->adapter ? 0 : STATUS_INVALID_PARAMETER;
}

unsigned query_memory(QueryMemory* request) {
    auto& machine = *(Knobs*)(uint64_t(request->adapter) << GRANULARITY_BITS);
    request->budget = request->is_host_memory ? machine.pinning_budget : machine.vram_budget;
    request->usage = request->is_host_memory ? machine.pinned_bytes : machine.vram_used;
    return 0;
}

unsigned close_adapter(void*) { return 0; }

void replace(const char* name, void* replacement) {
    constexpr unsigned char JUMP_TO_NEXT_WORD[] = {0xff, 0x25, 0, 0, 0, 0};
    auto code = (char*)GetProcAddress(LoadLibraryA("gdi32.dll"), name);
    unsigned earlier;
    if (memcmp(code, JUMP_TO_NEXT_WORD, sizeof JUMP_TO_NEXT_WORD) == 0) return;
    VirtualProtect(code, sizeof JUMP_TO_NEXT_WORD + sizeof replacement, PAGE_EXECUTE_READWRITE, &earlier);
    memcpy(code + sizeof JUMP_TO_NEXT_WORD, &replacement, sizeof replacement);
    memcpy(code, JUMP_TO_NEXT_WORD, sizeof JUMP_TO_NEXT_WORD);
}

// The loader runs one of these at a time.
__attribute__((constructor)) void replace_all() {
    replace("D3DKMTOpenAdapterFromLuid", (void*)open_adapter);
    replace("D3DKMTQueryVideoMemoryInfo", (void*)query_memory);
    replace("D3DKMTCloseAdapter", (void*)close_adapter);
}
}  // namespace

// Only the first card has budgets.
uint64_t luid_of(int card) { return card == 0 ? (uint64_t)knobs : 0; }
}  // namespace sim
