// The search for the scales of llama.cpp's k-quants. kernels/frozen/ggml_quantize.py describes it, and packs the result.
//
// Each lane works on a group of its own, so no sum crosses lanes and all instruction sets give the same bits.
#pragma once

namespace {
namespace kquant {

constexpr int AFFINE_GROUP = 32;
constexpr int SYMMETRIC_GROUP = 16;
constexpr float RANGE_STEP = 0.1f;  // between two candidate ranges, in codes

// a < b ? yes : no, which is `no` if either is NaN.
inline Floats if_less(Floats a, Floats b, Floats yes, Floats no) {
    const Ints is_no = bits_of(zero_below(from_bits(splat_int(-1)), a, b));
    return from_bits(xor_bits(bits_of(yes), and_bits(xor_bits(bits_of(yes), bits_of(no)), is_no)));
}

// A NaN becomes `low`.
inline Floats nearest_within(Floats x, float low, float high) {
    return to_floats(to_ints(smaller(larger(x, splat(low)), splat(high))));
}

// Value i of `count` groups goes to the lanes of values[i]. Lanes past the last group are zero.
template <int SIZE> inline void load_groups(const float* x, Size count, Floats* values) {
    float padded[LANES * SIZE];
    if (count < LANES) {
        memset(padded, 0, sizeof(padded));
        memcpy(padded, x, sizeof(float) * count * SIZE);
        x = padded;
    }
    for (int i = 0; i < SIZE; i += LANES) transpose_words(x + i, SIZE, values + i, LANES);
}

// Weighted sums over a group: of its codes, of their squares, and of their products with the values.
struct Sums {
    Floats q = splat(0);
    Floats qq = splat(0);
    Floats qx = splat(0);
};

template <int SIZE>
inline Sums code_sums(const Floats* x, const Floats* weights, Floats offset, Floats factor, float low, float high) {
    Sums sums;
    for (int i = 0; i < SIZE; i++) {
        const Floats code = nearest_within(mul(sub(x[i], offset), factor), low, high);
        const Floats weighted = mul(weights[i], code);
        sums.q = add(sums.q, weighted);
        sums.qq = fused(weighted, code, sums.qq);
        sums.qx = fused(weighted, x[i], sums.qx);
    }
    return sums;
}

inline void fit_affine(const Floats* x, float top, float first_range, Size candidates, Floats& scale, Floats& offset) {
    Floats highest = x[0];
    Floats squares = splat(0);
    offset = splat(0);
    for (int i = 0; i < AFFINE_GROUP; i++) {
        highest = larger(highest, x[i]);
        offset = smaller(offset, x[i]);
        squares = fused(x[i], x[i], squares);
    }
    const Floats rms = root(mul(squares, splat(1.0f / AFFINE_GROUP)));
    Floats weights[AFFINE_GROUP];
    Floats sum_w = splat(0);
    Floats sum_x = splat(0);
    for (int i = 0; i < AFFINE_GROUP; i++) {
        weights[i] = add(rms, from_bits(magnitude(x[i])));
        sum_w = add(sum_w, weights[i]);
        sum_x = fused(weights[i], x[i], sum_x);
    }
    const auto sums_for = [&](float range) {
        return code_sums<AFFINE_GROUP>(x, weights, offset, divide(splat(range), sub(highest, offset)), 0, top);
    };
    // The weighted squared error, less the part that is the same for every candidate.
    const auto error_of = [&](const Sums& sums, Floats s, Floats o) {
        const Floats with_scale = fused(s, sums.qq, mul(splat(2), sub(mul(o, sums.q), sums.qx)));
        return fused(s, with_scale, mul(o, sub(mul(o, sum_w), add(sum_x, sum_x))));
    };
    scale = divide(sub(highest, offset), splat(top));
    Floats least_error = error_of(sums_for(top), scale, offset);
    for (Size candidate = 0; candidate < candidates; candidate++) {
        const Sums sums = sums_for(first_range + RANGE_STEP * float(candidate));
        const Floats product = mul(sum_w, sums.qq);
        const Floats determinant = sub(product, mul(sums.q, sums.q));
        const Floats o = smaller(divide(sub(mul(sums.qq, sum_x), mul(sums.q, sums.qx)), determinant), splat(0));
        const Floats s = divide(sub(sums.qx, mul(o, sums.q)), sums.qq);
        // Where all codes are equal, the determinant is only rounding error.
        const Floats error = if_less(mul(product, splat(1e-5f)), determinant, error_of(sums, s, o), least_error);
        scale = if_less(error, least_error, s, scale);
        offset = if_less(error, least_error, o, offset);
        least_error = smaller(error, least_error);
    }
}

inline Floats fit_symmetric(const Floats* x, float half, float first_range, Size candidates) {
    Floats weights[SYMMETRIC_GROUP];
    Floats extreme = splat(0);
    for (int i = 0; i < SYMMETRIC_GROUP; i++) {
        weights[i] = mul(x[i], x[i]);
        extreme = if_less(mul(extreme, extreme), weights[i], x[i], extreme);
    }
    Floats scale = splat(0);
    Floats most_explained = splat(0);
    for (Size candidate = 0; candidate < candidates; candidate++) {
        const Floats factor = divide(splat(-(first_range + RANGE_STEP * float(candidate))), extreme);
        const Sums sums = code_sums<SYMMETRIC_GROUP>(x, weights, splat(0), factor, -half, half - 1);
        const Floats s = divide(sums.qx, sums.qq);
        const Floats explained = mul(s, sums.qx);
        scale = if_less(most_explained, explained, s, scale);
        most_explained = larger(explained, most_explained);
    }
    return scale;
}

}  // namespace kquant
}  // namespace

// For each group of 32 values, x = scale * code + offset, with codes from 0 to `top` and an offset of at most 0.
EXPORT void KERNEL(fit_affine_groups)(Size threads, const float* x, Size groups, Size top, double first_range,
                                      Size candidates, float* scales, float* offsets) {
    using namespace kquant;
    parallel_for(threads_for(groups * AFFINE_GROUP, threads), groups, LANES, [=](Size group) {
        Floats values[AFFINE_GROUP], scale, offset;
        load_groups<AFFINE_GROUP>(x + group * AFFINE_GROUP, groups - group, values);
        fit_affine(values, float(top), float(first_range), candidates, scale, offset);
        store(scales + group, scale, groups - group);
        store(offsets + group, offset, groups - group);
    });
}

// For each group of 16 values, x = scale * code, with codes from -half to half - 1.
EXPORT void KERNEL(fit_symmetric_groups)(Size threads, const float* x, Size groups, Size half, double first_range,
                                         Size candidates, float* scales) {
    using namespace kquant;
    parallel_for(threads_for(groups * SYMMETRIC_GROUP, threads), groups, LANES, [=](Size group) {
        Floats values[SYMMETRIC_GROUP];
        load_groups<SYMMETRIC_GROUP>(x + group * SYMMETRIC_GROUP, groups - group, values);
        store(scales + group, fit_symmetric(values, float(half), float(first_range), candidates), groups - group);
    });
}
