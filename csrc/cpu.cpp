// Which instruction sets this CPU and its operating system can run.
#include <cstdint>

#include "export.h"
#include "threads.h"

EXPORT const char* shoestring_source_hash() { return SOURCE_HASH; }  // CMakeLists.txt defines it

// Takes either GOMP_parallel, or the three functions of LLVM's runtime.
EXPORT void shoestring_use_openmp(decltype(OPENMP.gnu_parallel) gnu_parallel, decltype(OPENMP.fork_call) fork_call,
                                  decltype(OPENMP.thread_number) thread_number, decltype(OPENMP.push_threads) push_threads) {
    OPENMP = {gnu_parallel, fork_call, thread_number, push_threads};
}

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

EXPORT int shoestring_has_neon() { return 1; }  // every Apple silicon Mac has the dot product
EXPORT int shoestring_has_neoni8mm() {
    int found = 0;
    size_t size = sizeof found;
    return sysctlbyname("hw.optional.arm.FEAT_I8MM", &found, &size, nullptr, 0) == 0 && found;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

EXPORT int shoestring_has_neon() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
EXPORT int shoestring_has_neoni8mm() { return shoestring_has_neon() && (getauxval(AT_HWCAP2) & 1 << 13); }  // HWCAP2_I8MM
#else
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

enum Register { EAX, EBX, ECX, EDX };

bool has(int leaf, int subleaf, Register where, uint32_t bits) {
    int found[4];
#ifdef _MSC_VER
    __cpuidex(found, leaf, subleaf);
#else
    __cpuid_count(leaf, subleaf, found[EAX], found[EBX], found[ECX], found[EDX]);
#endif
    return (uint32_t(found[where]) & bits) == bits;
}

// Whether there is FMA and AVX, and the system saves these registers (XCR0).
bool saves(uint32_t registers) {
    if (!has(1, 0, ECX, 1 << 12 | 1 << 27 | 1 << 28)) return false;
#ifdef _MSC_VER
    const uint32_t saved = uint32_t(_xgetbv(0));
#else
    uint32_t saved, high;
    asm volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
#endif
    return (saved & registers) == registers;
}

}  // namespace

EXPORT int shoestring_has_avx2() { return saves(0x06) && has(7, 0, EBX, 1 << 5); }
EXPORT int shoestring_has_avxvnni() { return shoestring_has_avx2() && has(7, 1, EAX, 1 << 4); }
EXPORT int shoestring_has_avx512() { return saves(0xe6) && has(7, 0, EBX, 1u << 16 | 1u << 30 | 1u << 31); }
EXPORT int shoestring_has_avx512vnni() { return shoestring_has_avx512() && has(7, 0, ECX, 1 << 11); }
EXPORT int shoestring_has_avx512amx() { return shoestring_has_avx512vnni() && saves(3 << 17) && has(7, 0, EDX, 3 << 24); }

// Linux lets a process use the AMX registers only once it has asked: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA.
EXPORT int shoestring_enable_avx512amx() {
#ifdef __linux__
    return syscall(SYS_arch_prctl, 0x1023, 18) == 0;
#else
    return 1;
#endif
}
#endif
