// Helpers on top of one instruction set's vector operations.
#pragma once

#include <math.h>
#include <string.h>

#include "export.h"
#include "threads.h"

#ifdef _MSC_VER
#define UNROLL
#define NOINLINE __declspec(noinline)
#define FLATTEN
#else
#define UNROLL _Pragma("GCC unroll 24")
#define NOINLINE __attribute__((noinline))
#define FLATTEN __attribute__((flatten))
#endif

namespace {

using Size = int64_t;

#ifdef SLOW_MULTIPLIER
constexpr bool IS_MULTIPLIER_SLOW = true;
#else
constexpr bool IS_MULTIPLIER_SLOW = false;
#endif

constexpr int TILE_ROWS = 6;
constexpr int PANEL = TILE_VECTORS * LANES;  // columns of a tile
constexpr Size WORTH_THREADS = 1 << 15;      // values; below this, waking the pool costs more than it saves

inline Size least(Size a, Size b) { return a < b ? a : b; }
inline Size ceil_div(Size a, Size b) { return (a + b - 1) / b; }
inline Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

inline Size threads_for(Size values, Size threads) { return values > WORTH_THREADS ? threads : 1; }

// Calls body(i, left) for each vector of a row of n values. The loop over whole vectors needs no masks.
template <class Body> inline void each_vector(Size n, Body body) {
    Size i = 0;
    for (; i + LANES <= n; i += LANES) body(i, Size(LANES));
    if (i < n) body(i, n - i);
}

inline void prefetch(const float* p, Size n) {
    for (Size i = 0; i < n; i += 16) prefetch_line(p + i);
}

inline float sum_of(Floats v) {
    float x[LANES];
    store(x, v);
    UNROLL for (int width = LANES / 2; width; width /= 2)
        for (int i = 0; i < width; i++) x[i] += x[i + width];
    return x[0];
}

inline int32_t sum_of(Ints v) {
    int32_t x[LANES], sum = 0;
    store_ints(x, v);
    for (int32_t lane : x) sum += lane;
    return sum;
}

inline float max_of(Floats v) {
    float x[LANES];
    store(x, v);
    UNROLL for (int width = LANES / 2; width; width /= 2)
        for (int i = 0; i < width; i++) x[i] = x[i] > x[i + width] ? x[i] : x[i + width];
    return x[0];
}

// Magnitudes compared as integers order like floats, with NaN above infinity: a NaN is never lost.
inline Ints magnitude(Floats v) { return and_bits(bits_of(v), splat_int(0x7fffffff)); }

inline float max_magnitude(Ints v) {
    int32_t x[LANES], best = 0;
    store_ints(x, v);
    for (int i = 0; i < LANES; i++) best = x[i] > best ? x[i] : best;
    float result;
    memcpy(&result, &best, 4);
    return result;
}

inline Ints splat_word(const void* p) {
    int32_t word;
    memcpy(&word, p, 4);
    return splat_int(word);
}

// Transposes a square of LANES x LANES words; strides count words. Interleaving its halves log2(LANES) times does it.
#ifndef OWN_TRANSPOSE
inline void transpose_words(const void* from, Size from_stride, void* to, Size to_stride) {
    Ints rows[LANES], next[LANES];
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = load_ints(static_cast<const char*>(from) + 4 * i * from_stride);
    UNROLL for (int round = LANES; round > 1; round /= 2) {
        UNROLL for (int i = 0; i < LANES / 2; i++) interleave(rows[i], rows[i + LANES / 2], next[2 * i], next[2 * i + 1]);
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) store_ints(static_cast<char*>(to) + 4 * i * to_stride, rows[i]);
}
#endif

// Chris Wellons's lowbias32 constants.
inline Ints scramble(Ints x) {
    x = mul32(xor_bits(x, shift_right<16>(x)), splat_int(0x7feb352d));
    x = mul32(xor_bits(x, shift_right<15>(x)), splat_int(int32_t(0x846ca68b)));
    return xor_bits(x, shift_right<16>(x));
}

// Two 16-bit values to a word, which the 16-bit product multiplies and adds at once.
inline Ints pair(Ints low, Ints high) { return or_bits(and_bits(low, splat_int(0xffff)), shift_left<16>(high)); }

inline void store_bytes(int8_t* p, Ints v, Size left) {
    if (left >= LANES) return narrow_to_bytes(p, v);
    int8_t bytes[LANES];
    narrow_to_bytes(bytes, v);
    memcpy(p, bytes, left);
}

inline Ints load_bytes(const int8_t* p, Size left) {
    if (left >= LANES) return widen_bytes(p);
    int8_t bytes[LANES] = {};
    memcpy(bytes, p, left);
    return widen_bytes(bytes);
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its Taylor series to within float rounding.
// Zero below e^-60: smaller values would breed subnormals, which are a hundred times slower.
inline Floats exponential(Floats x) {
    const Floats floor = splat(-60.0f);
    const Floats bounded = smaller(splat(88.0f), larger(floor, x));
    const Ints n = to_ints(mul(bounded, splat(1.44269504f)));
    Floats r = fused(to_floats(n), splat(-0.693359375f), bounded);  // ln 2 in two parts; this one is exact
    r = fused(to_floats(n), splat(2.12194440e-4f), r);
    Floats series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLL for (int i = 0; i < 7; i++) series = fused(series, r, splat(terms[i]));
    return zero_below(mul(series, from_bits(shift_left<23>(add32(n, splat_int(127))))), x, floor);
}

// Replaces x by e^(x - top) and returns the sum.
inline float exponentiate(float* x, Size n, float& top) {
    Floats best = splat(-INFINITY), total = splat(0);
    each_vector(n, [&](Size i, Size left) { best = larger(best, keep(load(x + i, left), left, best)); });
    top = max_of(best);
    const Floats shift = splat(top);
    each_vector(n, [&](Size i, Size left) {
        const Floats e = keep(exponential(sub(load(x + i, left), shift)), left, splat(0));
        store(x + i, e, left);
        total = add(total, e);
    });
    return sum_of(total);
}

inline void scale_row(float* x, Size n, float factor) {
    each_vector(n, [&](Size i, Size left) { store(x + i, mul(load(x + i, left), splat(factor)), left); });
}

inline float dot(const float* a, const float* b, Size n) {
    Floats total = splat(0);
    each_vector(n, [&](Size i, Size left) { total = fused(load(a + i, left), load(b + i, left), total); });
    return sum_of(total);
}

// The sum of term(v) over all of x, in parts that depend on n alone.
template <class Term> inline double reduce(Size threads, const float* x, Size n, Term term) {
    constexpr Size PARTS = 64, RUN = 1024;  // floats add up over one run; doubles from there
    double parts[PARTS] = {}, total = 0;
    double* const sums = parts;
    const Size share = round_up(ceil_div(n, PARTS), RUN);
    parallel_for(threads_for(n, threads), PARTS, 1, [=](Size part) {
        double sum = 0;
        for (Size at = part * share; at < least(n, (part + 1) * share); at += RUN) {
            Floats run = splat(0);
            each_vector(least(RUN, n - at), [&](Size i, Size left) { run = add(run, term(load(x + at + i, left))); });
            sum += sum_of(run);
        }
        sums[part] = sum;
    });
    for (double part : parts) total += part;
    return total;
}

}  // namespace
