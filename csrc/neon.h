// The vector operations of 64-bit ARM with the dot product. See x86_256.h and x86.h for their meaning.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace {

using Floats = float32x4_t;
using Ints = int32x4_t;
constexpr int LANES = 4;
constexpr int TILE_VECTORS = 4;  // 6 x 4 sums and their operands take 29 of the 32 registers

inline Floats load(const float* p, int64_t left = LANES) {
    if (left >= LANES) return vld1q_f32(p);
    float x[LANES] = {};
    for (int i = 0; i < left; i++) x[i] = p[i];
    return vld1q_f32(x);
}
inline void store(float* p, Floats v, int64_t left = LANES) {
    if (left >= LANES) return vst1q_f32(p, v);
    float x[LANES];
    vst1q_f32(x, v);
    for (int i = 0; i < left; i++) p[i] = x[i];
}
inline Floats keep(Floats v, int64_t left, Floats other) {
    static const int32_t lanes[] = {0, 1, 2, 3};
    return left >= LANES ? v : vbslq_f32(vcltq_s32(vld1q_s32(lanes), vdupq_n_s32(int32_t(left))), v, other);
}

inline Floats splat(float x) { return vdupq_n_f32(x); }
inline Floats add(Floats a, Floats b) { return vaddq_f32(a, b); }
inline Floats sub(Floats a, Floats b) { return vsubq_f32(a, b); }
inline Floats mul(Floats a, Floats b) { return vmulq_f32(a, b); }
inline Floats divide(Floats a, Floats b) { return vdivq_f32(a, b); }
inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats root(Floats a) { return vsqrtq_f32(a); }
inline Floats larger(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline Floats smaller(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
inline Floats zero_below(Floats v, Floats x, Floats bound) { return vbslq_f32(vcltq_f32(x, bound), splat(0), v); }

inline Ints load_ints(const void* p) { return vreinterpretq_s32_s8(vld1q_s8(static_cast<const int8_t*>(p))); }
inline void store_ints(void* p, Ints v) { vst1q_s8(static_cast<int8_t*>(p), vreinterpretq_s8_s32(v)); }
inline Ints splat_int(int32_t x) { return vdupq_n_s32(x); }
inline uint32x4_t wrapping(Ints a) { return vreinterpretq_u32_s32(a); }
inline Ints add16(Ints a, Ints b) { return vreinterpretq_s32_u16(vaddq_u16(vreinterpretq_u16_s32(a), vreinterpretq_u16_s32(b))); }
inline Ints add32(Ints a, Ints b) { return vreinterpretq_s32_u32(vaddq_u32(wrapping(a), wrapping(b))); }
inline Ints max32(Ints a, Ints b) { return vmaxq_s32(a, b); }
inline Ints and_bits(Ints a, Ints b) { return vandq_s32(a, b); }
inline Ints or_bits(Ints a, Ints b) { return vorrq_s32(a, b); }
inline Ints xor_bits(Ints a, Ints b) { return veorq_s32(a, b); }
inline Ints mul32(Ints a, Ints b) { return vreinterpretq_s32_u32(vmulq_u32(wrapping(a), wrapping(b))); }
template <int BITS> inline Ints shift_right(Ints a) { return vreinterpretq_s32_u32(vshrq_n_u32(wrapping(a), BITS)); }
template <int BITS> inline Ints shift_left(Ints a) { return vreinterpretq_s32_u32(vshlq_n_u32(wrapping(a), BITS)); }

inline Ints to_ints(Floats v) { return vcvtnq_s32_f32(v); }
inline Floats to_floats(Ints v) { return vcvtq_f32_s32(v); }
inline Ints bits_of(Floats v) { return vreinterpretq_s32_f32(v); }
inline Floats from_bits(Ints v) { return vreinterpretq_f32_s32(v); }

inline void interleave(Ints a, Ints b, Ints& low, Ints& high) { low = vzip1q_s32(a, b), high = vzip2q_s32(a, b); }

inline Ints widen_bytes(const int8_t* p) {
    int32_t word;
    memcpy(&word, p, 4);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(word)))));
}
inline void narrow_to_bytes(int8_t* p, Ints v) {
    const int16x4_t shorts = vqmovn_s32(v);
    const int32_t word = vget_lane_s32(vreinterpret_s32_s8(vqmovn_s16(vcombine_s16(shorts, shorts))), 0);
    memcpy(p, &word, 4);
}

inline Ints bytes_of(Ints a, Ints b, Ints c, Ints d) {
    const int16x8_t low = vqmovn_high_s32(vqmovn_s32(a), b), high = vqmovn_high_s32(vqmovn_s32(c), d);
    return vreinterpretq_s32_s8(vqmovn_high_s16(vqmovn_s16(low), high));
}

constexpr bool HAS_DOT_PRODUCT = true;
constexpr int32_t WEIGHT_OFFSETS = 0;  // both sides are signed
inline void add_byte_products(Ints& run, Ints codes, Ints x) { run = vdotq_s32(run, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(x)); }
inline Ints add_runs(Ints a, Ints b) { return add32(a, b); }
inline Ints negated_run(Ints run) { return add32(xor_bits(run, splat_int(-1)), splat_int(1)); }
inline Ints run_total(Ints run) { return run; }
inline int32_t joined_runs(Ints run) { return vaddvq_s32(run); }
inline void add_run_to_memory(Ints& sum, Ints run) { sum = add32(sum, run); }

// NEON has no 16-bit dot product. With the words' low halves gathered before their high ones, two widening products do.
inline Ints load_shorts(const void* p) {
    static const uint8_t order[] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(static_cast<const int8_t*>(p)), vld1q_u8(order)));
}
inline void add_short_products(Ints& sum, Ints a, Ints b) {
    const int16x8_t halves = vreinterpretq_s16_s32(a), word = vreinterpretq_s16_s32(b);
    sum = vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(halves), word, 0), halves, word, 1);
}

inline void prefetch_line(const void* p) { __builtin_prefetch(p, 0, 2); }

class FlushToZero {
    uint64_t saved;
    static void set(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }

  public:
    FlushToZero() {
        asm volatile("mrs %0, fpcr" : "=r"(saved));
        set(saved | 1 << 24);
    }
    ~FlushToZero() { set(saved); }
};

}  // namespace
