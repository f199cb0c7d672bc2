// Rows of a GGUF file's tensors to float32. src/shoestring/kernels/frozen/ggml.py describes each type's block.
//
// A block is first unpacked to one byte a weight, in plain loops that the compiler vectorises, and then scaled.
// Every product here is exact in float32, so a fused multiply-add gives the values that ggml does.
#pragma once

#include "vector.h"

namespace {
namespace ggml {

// The numbers that stand for the types in a file.
enum Type : Size {
    F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8,
    Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23, BF16 = 30, MXFP4 = 39,
};

using Byte = uint8_t;

template <class T> inline T read(const void* p) {
    T value;
    memcpy(&value, p, sizeof value);
    return value;
}

// Without branches, so that a loop over it is vectorised, and without subnormal floats, which are slow.
inline float half_at(const Byte* p) {
    const uint32_t half = read<uint16_t>(p);
    const int32_t size = half & 0x7fff;
    const uint32_t is_special = -uint32_t(size >= 0x7c00);  // infinity and NaN keep the highest exponent
    const uint32_t is_subnormal = -uint32_t(size < 0x400);
    const uint32_t normal = ((size << 13) + (112 << 23)) | (is_special & 0x7f800000);
    const float subnormal = float(size) * 0x1p-24f;
    const uint32_t bits = (half & 0x8000) << 16 | (normal & ~is_subnormal) | (read<uint32_t>(&subnormal) & is_subnormal);
    return read<float>(&bits);
}

// For a block's scale, which is nearly always a normal number.
inline float scale_at(const Byte* p) {
    const int32_t half = read<int16_t>(p);
    if (uint32_t((half & 0x7fff) - 0x400) >= 0x7800) return half_at(p);
    const uint32_t bits = (uint32_t(half) << 13 & 0x8fffffff) + (112 << 23);
    return read<float>(&bits);
}

inline float bfloat_at(const Byte* p) {
    const uint32_t bits = uint32_t(read<uint16_t>(p)) << 16;
    return read<float>(&bits);
}

inline Ints widened(const void* bytes) { return widen_bytes(static_cast<const int8_t*>(bytes)); }
inline Floats low_nibbles(Ints bytes) { return to_floats(and_bits(bytes, splat_int(15))); }
inline Floats high_nibbles(Ints bytes) { return low_nibbles(shift_right<4>(bytes)); }

// out = codes * step + offset, where 256 codes fall into groups that each have their own step and offset.
template <int GROUP> inline void scale_groups(const int8_t* codes, const float* steps, const float* offsets, float* out) {
    UNROLL for (int group = 0; group < 256 / GROUP; group++)
        UNROLL for (int i = group * GROUP; i < (group + 1) * GROUP; i += LANES)
            store(out + i, fused(to_floats(widen_bytes(codes + i)), splat(steps[group]), splat(offsets[group])));
}

template <int GROUP> inline void scale_groups(const int8_t* codes, const float* steps, float* out) {
    UNROLL for (int group = 0; group < 256 / GROUP; group++)
        UNROLL for (int i = group * GROUP; i < (group + 1) * GROUP; i += LANES)
            store(out + i, mul(to_floats(widen_bytes(codes + i)), splat(steps[group])));
}

// 32 weights from 16 bytes, whose low nibbles come first. `value(nibbles, i)` gives the weights from the i-th on.
template <class Value> inline void from_nibbles(const Byte* nibbles, float* out, Value value) {
    UNROLL for (int i = 0; i < 16; i += LANES) {
        const Ints bytes = widened(nibbles + i);
        store(out + i, value(low_nibbles(bytes), i));
        store(out + i + 16, value(high_nibbles(bytes), i + 16));
    }
}

inline void four_bits(const Byte* nibbles, float step, float offset, float* out) {
    from_nibbles(nibbles, out, [=](Floats codes, int) { return fused(codes, splat(step), splat(offset)); });
}

// A word of fifth bits, then the nibbles.
inline void five_bits(const Byte* bits, float step, float offset, float* out) {
    static const int32_t BIT[16] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    from_nibbles(bits + 4, out, [=](Floats codes, int i) {
        const Ints fifth = and_bits(splat_word(bits + i / 16 * 2), load_ints(BIT + i % 16));
        const Floats is_set = smaller(to_floats(fifth), splat(1));
        return fused(fused(is_set, splat(16), codes), splat(step), splat(offset));
    });
}

// IQ4's nibbles index a table of 16 levels. This quartic is within 0.44 of each, so rounding it gives the level
// without a lookup, which the instruction sets do not share.
inline void iq4_levels(const Byte* nibbles, float step, float* out) {
    from_nibbles(nibbles, out, [=](Floats codes, int) {
        Floats level = fused(codes, splat(0.001586098f), splat(0.03108436f));
        level = fused(codes, level, splat(-1.371901f));
        level = fused(codes, level, splat(24.17372f));
        level = fused(codes, level, splat(-126.567f));
        return mul(to_floats(to_ints(level)), splat(step));
    });
}

// The 8 steps, then the 8 offsets, from the first 16 bytes of a Q4_K or Q5_K block.
inline void steps_and_offsets(const Byte* block, float* result) {
    const uint32_t first_scales = read<uint32_t>(block + 4);
    const uint32_t first_mins = read<uint32_t>(block + 8);
    const uint32_t last_nibbles = read<uint32_t>(block + 12);
    const uint64_t last_scales = (last_nibbles & 0x0f0f0f0f) | (first_scales >> 2 & 0x30303030);
    const uint64_t last_mins = (last_nibbles >> 4 & 0x0f0f0f0f) | (first_mins >> 2 & 0x30303030);
    const uint64_t bytes[2] = {(first_scales & 0x3f3f3f3f) | last_scales << 32, (first_mins & 0x3f3f3f3f) | last_mins << 32};
    const Floats step = splat(scale_at(block));
    const Floats offset = splat(-scale_at(block + 2));
    UNROLL for (int i = 0; i < 16; i += LANES) {
        const Floats factors = i < 8 ? keep(step, 8 - i, offset) : offset;
        store(result + i, mul(to_floats(widened(reinterpret_cast<const Byte*>(bytes) + i)), factors));
    }
}

inline void q2_k(const Byte* block, float* out) {
    const Floats step = splat(scale_at(block + 80));
    const Floats offset = splat(-scale_at(block + 82));
    float steps[16], offsets[16];
    UNROLL for (int i = 0; i < 16; i += LANES) {
        store(steps + i, mul(low_nibbles(widened(block + i)), step));
        store(offsets + i, mul(high_nibbles(widened(block + i)), offset));
    }
    alignas(64) int8_t codes[256];
    UNROLL for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++) codes[32 * run + i] = block[16 + run / 4 * 32 + i] >> run % 4 * 2 & 3;
    scale_groups<16>(codes, steps, offsets, out);
}

inline void q3_k(const Byte* block, float* out) {
    const float step = scale_at(block + 108);
    float steps[16];
    UNROLL for (int i = 0; i < 16; i++) {
        const int low = block[96 + i % 8] >> i / 8 * 4 & 15;
        const int high = block[104 + i % 4] >> i / 4 * 2 & 3;
        steps[i] = step * float((low | high << 4) - 32);
    }
    alignas(64) int8_t codes[256];
    UNROLL for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++) {
            const int low = block[32 + run / 4 * 32 + i] >> run % 4 * 2 & 3;
            codes[32 * run + i] = int8_t(block[i] & 1 << run ? low : low - 4);
        }
    scale_groups<16>(codes, steps, out);
}

inline void q4_k(const Byte* block, float* out) {
    float factors[16];
    steps_and_offsets(block, factors);
    UNROLL for (int run = 0; run < 8; run += 2)
        UNROLL for (int i = 0; i < 32; i += LANES) {
            const Ints bytes = widened(block + 16 + 16 * run + i);
            store(out + 32 * run + i, fused(low_nibbles(bytes), splat(factors[run]), splat(factors[run + 8])));
            store(out + 32 * run + i + 32, fused(high_nibbles(bytes), splat(factors[run + 1]), splat(factors[run + 9])));
        }
}

inline void q5_k(const Byte* block, float* out) {
    float factors[16];
    steps_and_offsets(block, factors);
    alignas(64) int8_t codes[256];
    UNROLL for (int run = 0; run < 8; run++)
        for (int i = 0; i < 32; i++) {
            const int low = block[48 + run / 2 * 32 + i] >> run % 2 * 4 & 15;
            codes[32 * run + i] = int8_t(block[16 + i] & 1 << run ? low + 16 : low);
        }
    scale_groups<32>(codes, factors, factors + 8, out);
}

inline void q6_k(const Byte* block, float* out) {
    const Floats step = splat(scale_at(block + 208));
    float steps[16];
    UNROLL for (int i = 0; i < 16; i += LANES) store(steps + i, mul(to_floats(widened(block + 192 + i)), step));
    alignas(64) int8_t codes[256];
    UNROLL for (int half = 0; half < 2; half++)
        for (int i = 0; i < 32; i += 4) {  // a word at a time: x86 cannot shift bytes
            const uint32_t high = read<uint32_t>(block + 128 + 32 * half + i);
            UNROLL for (int run = 0; run < 4; run++) {
                const uint32_t low = read<uint32_t>(block + 64 * half + run % 2 * 32 + i) >> run / 2 * 4;
                const uint32_t word = (low & 0x0f0f0f0f) | (high >> 2 * run << 4 & 0x30303030);
                memcpy(codes + 128 * half + 32 * run + i, &word, 4);
            }
        }
    float offsets[16];
    UNROLL for (int i = 0; i < 16; i += LANES) store(offsets + i, mul(load(steps + i), splat(-32)));
    scale_groups<16>(codes, steps, offsets, out);
}

inline void iq4_xs(const Byte* block, float* out) {
    const float step = scale_at(block);
    const int highs = read<uint16_t>(block + 2);
    UNROLL for (int run = 0; run < 8; run++) {
        const int low = block[4 + run / 2] >> run % 2 * 4 & 15;
        const int high = highs >> 2 * run & 3;
        iq4_levels(block + 8 + 16 * run, step * float((low | high << 4) - 32), out + 32 * run);
    }
}

inline void f32(const Byte* block, float* out) { *out = read<float>(block); }
inline void f16(const Byte* block, float* out) { *out = half_at(block); }
inline void bf16(const Byte* block, float* out) { *out = bfloat_at(block); }
inline void q4_0(const Byte* block, float* out) { four_bits(block + 2, scale_at(block), -8 * scale_at(block), out); }
inline void q4_1(const Byte* block, float* out) { four_bits(block + 4, scale_at(block), scale_at(block + 2), out); }
inline void q5_0(const Byte* block, float* out) { five_bits(block + 2, scale_at(block), -16 * scale_at(block), out); }
inline void q5_1(const Byte* block, float* out) { five_bits(block + 4, scale_at(block), scale_at(block + 2), out); }
inline void iq4_nl(const Byte* block, float* out) { iq4_levels(block + 2, scale_at(block), out); }

// An exponent, then nibbles of a sign and one of the levels 0, 1, 2, 3, 4, 6, 8, 12. The step is 2^(exponent - 128).
inline void mxfp4(const Byte* block, float* out) {
    const uint32_t bits = block[0] < 2 ? 0x00200000u << block[0] : uint32_t(block[0] - 1) << 23;
    const float step = read<float>(&bits);
    from_nibbles(block + 1, out, [=](Floats codes, int) {
        const auto beyond = [](Floats x, float limit) { return larger(sub(x, splat(limit)), splat(0)); };
        const Floats is_negative = smaller(beyond(codes, 7), splat(1));
        const Floats size = fused(is_negative, splat(-8), codes);
        const Floats level = fused(beyond(size, 6), splat(2), add(size, beyond(size, 4)));
        return mul(mul(level, fused(is_negative, splat(-2), splat(1))), splat(step));
    });
}

inline void q8_0(const Byte* block, float* out) {
    const Floats step = splat(scale_at(block));
    UNROLL for (int i = 0; i < 32; i += LANES) store(out + i, mul(to_floats(widened(block + 2 + i)), step));
}

struct Format {
    Size block_weights;
    Size block_bytes;
    void (*dequantize)(const Byte* blocks, Size count, float* out);
    float (*dot)(const Byte* blocks, Size count, const float* x);
};

template <Size WEIGHTS, Size BYTES, void (*BLOCK)(const Byte*, float*)>
void dequantize_blocks(const Byte* __restrict blocks, Size count, float* __restrict out) {
    for (Size i = 0; i < count; i++) BLOCK(blocks + i * BYTES, out + i * WEIGHTS);
}

// `long_dot` of x and the dequantized row, to the same bits. The weights go from block to sum without a trip through memory.
template <Size WEIGHTS, Size BYTES, void (*BLOCK)(const Byte*, float*)> FLATTEN float dot_blocks(const Byte* blocks, Size count, const float* x) {
    constexpr Size CHUNK = WEIGHTS > 4 * LANES ? WEIGHTS : 4 * LANES, BLOCKS = CHUNK / WEIGHTS;
    Floats sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (; count >= BLOCKS; count -= BLOCKS, blocks += BLOCKS * BYTES, x += CHUNK) {
        float weights[CHUNK];
        UNROLL for (Size i = 0; i < BLOCKS * BYTES; i += 64) prefetch_line(blocks + i + 2048);
        dequantize_blocks<WEIGHTS, BYTES, BLOCK>(blocks, BLOCKS, weights);
        UNROLL for (Size i = 0; i < CHUNK; i += 4 * LANES)
            UNROLL for (int v = 0; v < 4; v++) sums[v] = fused(load(x + i + v * LANES), load(weights + i + v * LANES), sums[v]);
    }
    float rest[CHUNK];
    dequantize_blocks<WEIGHTS, BYTES, BLOCK>(blocks, count, rest);
    return sum_of(add(add(sums[0], sums[1]), add(sums[2], sums[3]))) + dot(x, rest, count * WEIGHTS);
}

template <Size WEIGHTS, Size BYTES, void (*BLOCK)(const Byte*, float*)>
constexpr Format FORMAT = {WEIGHTS, BYTES, dequantize_blocks<WEIGHTS, BYTES, BLOCK>, dot_blocks<WEIGHTS, BYTES, BLOCK>};

// Python lets no other type through.
inline Format format_of(Size type) {
    switch (type) {
        case F16: return FORMAT<1, 2, f16>;
        case BF16: return FORMAT<1, 2, bf16>;
        case Q4_0: return FORMAT<32, 18, q4_0>;
        case Q4_1: return FORMAT<32, 20, q4_1>;
        case Q5_0: return FORMAT<32, 22, q5_0>;
        case Q5_1: return FORMAT<32, 24, q5_1>;
        case Q8_0: return FORMAT<32, 34, q8_0>;
        case Q2_K: return FORMAT<256, 84, q2_k>;
        case Q3_K: return FORMAT<256, 110, q3_k>;
        case Q4_K: return FORMAT<256, 144, q4_k>;
        case Q5_K: return FORMAT<256, 176, q5_k>;
        case Q6_K: return FORMAT<256, 210, q6_k>;
        case IQ4_NL: return FORMAT<32, 18, iq4_nl>;
        case MXFP4: return FORMAT<32, 17, mxfp4>;
        case IQ4_XS: return FORMAT<256, 136, iq4_xs>;
        default: return FORMAT<1, 4, f32>;
    }
}

// Here and below, `columns` is a whole number of blocks.
inline Size row_bytes(Size type, Size columns) {
    const Format format = format_of(type);
    return columns / format.block_weights * format.block_bytes;
}

inline void dequantize_row(Size type, const void* row, Size columns, float* out) {
    const Format format = format_of(type);
    format.dequantize(static_cast<const Byte*>(row), columns / format.block_weights, out);
}

}  // namespace ggml
}  // namespace

// On one thread: it is called from the thread that reads ahead, where a second OpenMP team would slow the first.
EXPORT void KERNEL(ggml_dequantize)(Size, Size type, const int8_t* blocks, Size rows, Size columns, float* out) {
    const Size stride = ggml::row_bytes(type, columns);
    for (Size r = 0; r < rows; r++) ggml::dequantize_row(type, blocks + r * stride, columns, out + r * columns);
}
