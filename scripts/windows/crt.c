// What Rust's standard library takes from MSVC's static start-up code. Everything else is in Wine's DLLs.

typedef void (*Initializer)(void);

// The linker sorts these sections by name, so that the programs' own entries lie between each pair.
#define IN(name) __attribute__((section(name), used))
IN(".CRT$XCA") static const Initializer first_initializer = 0;
IN(".CRT$XCZ") static const Initializer last_initializer = 0;
IN(".CRT$XLA") static const Initializer before_thread_callbacks = 0;
IN(".CRT$XLZ") static const Initializer after_thread_callbacks = 0;
IN(".tls") static char first_thread_local;
IN(".tls$ZZZ") static char last_thread_local;

unsigned _tls_index;
const struct {
    const void *start, *end, *index, *callbacks;
    unsigned zero_fill, characteristics;
} _tls_used = {&first_thread_local, &last_thread_local, &_tls_index, &before_thread_callbacks + 1, 0, 0};

int _fltused;
// A panic is a C++ exception, whose type names this table without ever calling through it.
const void* const type_info_table __asm__("??_7type_info@@6B@") = 0;

void _initterm(const Initializer* first, const Initializer* last);
_Noreturn void exit(int status);
// A DLL has none.
__attribute__((weak)) int main(int count, char** arguments);

int _DllMainCRTStartup(void* module, unsigned reason, void* reserved) {
    enum { DLL_PROCESS_ATTACH = 1 };
    if (reason == DLL_PROCESS_ATTACH) _initterm(&first_initializer, &last_initializer);
    return 1;
}

// Rust asks Windows for its arguments.
void mainCRTStartup(void) {
    _initterm(&first_initializer, &last_initializer);
    exit(main(0, 0));
}
