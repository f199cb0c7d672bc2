// What the 256-bit and the 512-bit vectors of x86 share. With VNNI, a product and its sum are one instruction.
#pragma once

namespace {

// GCC reorders a tile's products and copies its sums about, unless they are pinned to their registers.
#ifdef __GNUC__
inline void add_to16(Ints& sum, Ints x) { asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(x)); }
inline void add_to32(Ints& sum, Ints x) { asm("vpaddd %1, %0, %0" : "+v"(sum) : "v"(x)); }
template <class T> inline T pinned(T x) { asm volatile("" : "+r"(x)); return x; }
#else
template <class T> inline T pinned(T x) { return x; }
inline void add_to16(Ints& sum, Ints x) { sum = add16(sum, x); }
inline void add_to32(Ints& sum, Ints x) { sum = add32(sum, x); }
#endif

// A run gathers the products of codes (0 to 127) and signed bytes, four to a word. `run_total` gives each word's sum.
constexpr int32_t WEIGHT_OFFSETS = int32_t(0x80808080u);  // one side is unsigned, so a packed weight is held plus 128
#ifndef VNNI
constexpr bool HAS_DOT_PRODUCT = false;  // of bytes, with sums of 32 bits
inline void add_byte_products(Ints& run, Ints codes, Ints x) { add_to16(run, dot_bytes(codes, x)); }
inline Ints add_runs(Ints a, Ints b) { return add16(a, b); }
inline Ints negated_run(Ints run) { return add16(xor_bits(run, splat_int(-1)), splat_int(0x00010001)); }
inline Ints run_total(Ints run) { return dot_shorts(run, splat_int(0x00010001)); }
inline void add_short_products(Ints& sum, Ints a, Ints b) { add_to32(sum, dot_shorts(a, b)); }
#else
constexpr bool HAS_DOT_PRODUCT = true;
inline Ints add_runs(Ints a, Ints b) { return add32(a, b); }
inline Ints negated_run(Ints run) { return add32(xor_bits(run, splat_int(-1)), splat_int(1)); }
inline Ints run_total(Ints run) { return run; }
#if defined(__GNUC__) && !defined(VNNI_EMULATED)
inline void add_byte_products(Ints& run, Ints codes, Ints x) { asm(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(run) : "v"(codes), "v"(x)); }
inline void add_short_products(Ints& sum, Ints a, Ints b) { asm(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
#else
inline void add_byte_products(Ints& run, Ints codes, Ints x) { run = VNNI(dpbusd)(run, codes, x); }
inline void add_short_products(Ints& sum, Ints a, Ints b) { sum = VNNI(dpwssd)(sum, a, b); }
#endif
#endif

// All lanes' runs added into one word.
inline int32_t joined_runs(Ints run) {
    __m128i quarters[LANES / 4];
    store_ints(quarters, run);
    const auto join = [](__m128i a, __m128i b) { return HAS_DOT_PRODUCT ? _mm_add_epi32(a, b) : _mm_add_epi16(a, b); };
    for (int i = 1; i < LANES / 4; i++) quarters[0] = join(quarters[0], quarters[i]);
    const __m128i halves = join(quarters[0], _mm_shuffle_epi32(quarters[0], 0x4e));
    return _mm_cvtsi128_si32(join(halves, _mm_shuffle_epi32(halves, 0xb1)));
}

// For a sum that has no register of its own. Left to itself, GCC gives it one, and spills a tile's runs instead.
inline void add_run_to_memory(Ints& sum, Ints run) {
#if defined(__GNUC__) && !defined(VNNI)
    alignas(64) static const int32_t ONES[16] = {0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001,
                                                 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001, 0x10001};
    asm volatile("vpmaddwd %2, %1, %1\n vpaddd %0, %1, %1\n vmovups %1, %0" : "+m"(sum), "+v"(run) : "m"(*reinterpret_cast<const Ints*>(ONES)));
#else
    sum = add32(sum, run_total(run));
#endif
}

// How `add_short_products` wants a vector (`a`) and a word for all lanes (`b`).
inline Ints load_shorts(const void* p) { return load_ints(p); }

inline void prefetch_line(const void* p) { _mm_prefetch(static_cast<const char*>(p), _MM_HINT_T1); }

// While one lives, this thread rounds subnormal results to zero.
class FlushToZero {
    unsigned saved = _mm_getcsr();

  public:
    FlushToZero() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
    ~FlushToZero() { _mm_setcsr(saved); }
};

}  // namespace
