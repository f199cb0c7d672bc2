// An activation, alone or as the gate of a value: y = f(gate) * value. rows.h has SwiGLU, which can also round its result.
#pragma once

namespace {

enum ActivationKind : Size { GELU, GELU_TANH, SILU, SIGMOID };  // as in kernels/activations.py

struct Activated {
    Floats value, slope;
};

template <ActivationKind KIND> inline Activated activated(Floats x) {
    const Floats one = splat(1);
    if constexpr (KIND == GELU) {
        // The normal distribution's tail beyond |x|, to within 7.5e-8 (Abramowitz & Stegun 26.2.17).
        const Floats density = mul(exponential(mul(mul(x, x), splat(-0.5f))), splat(0.39894228f));
        const Floats t = divide(one, fused(from_bits(magnitude(x)), splat(0.2316419f), one));
        Floats series = splat(1.330274429f);
        const float terms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
        UNROLL for (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
        const Floats tail = mul(mul(series, t), density);
        const Floats below = add(tail, zero_below(fused(tail, splat(-2), one), x, splat(0)));
        return {mul(x, below), fused(x, density, below)};
    } else {
        // Each is made of a sigmoid, as (1 + tanh(u)) / 2 is that of 2 u.
        constexpr float LINEAR = 1.59576912f, CUBIC = 0.044715f * LINEAR;
        const Floats open = sigmoid(KIND == GELU_TANH ? mul(x, fused(mul(x, x), splat(CUBIC), splat(LINEAR))) : x);
        const Floats opening = mul(open, sub(one, open));
        if (KIND == SIGMOID) return {open, opening};
        const Floats factor = KIND == GELU_TANH ? mul(x, fused(mul(x, x), splat(3 * CUBIC), splat(LINEAR))) : x;
        return {mul(x, open), fused(factor, opening, open)};
    }
}

template <ActivationKind KIND> NOINLINE void activate_row(const float* gate, const float* value, Size width, float* y) {
    each_vector(width, [&](Size i, Size left) {
        const Floats open = activated<KIND>(load(gate + i, left)).value;
        store(y + i, value ? mul(open, load(value + i, left)) : open, left);
    });
}

template <ActivationKind KIND> NOINLINE void activate_row_backward(float* gate, float* value, const float* dy, Size width) {
    each_vector(width, [&](Size i, Size left) {
        const Activated open = activated<KIND>(load(gate + i, left));
        const Floats passed = load(dy + i, left), through = mul(passed, open.slope);
        store(gate + i, value ? mul(through, load(value + i, left)) : through, left);
        if (value) store(value + i, mul(passed, open.value), left);
    });
}

// A gate and its value in one word, each rounded to bfloat16.
inline Ints halves_of(Floats gate, Floats value) {
    const auto rounded = [](Floats x) { return add32(bits_of(x), splat_int(0x8000)); };
    return or_bits(shift_right<16>(rounded(gate)), and_bits(rounded(value), splat_int(~0xffff)));
}

// A row of x is the gate, then the value. `kept` has words, which are moved as floats.
template <ActivationKind KIND> NOINLINE void gate_row(const float* x, Size width, float* y, float* kept) {
    each_vector(width, [&](Size i, Size left) {
        const Floats gate = load(x + i, left), value = load(x + width + i, left);
        store(y + i, mul(activated<KIND>(gate).value, value), left);
        store(kept + i, from_bits(halves_of(gate, value)), left);
    });
}

template <ActivationKind KIND> NOINLINE void gate_row_backward(const float* kept, const float* dy, Size width, float* dx) {
    each_vector(width, [&](Size i, Size left) {
        const Ints words = bits_of(load(kept + i, left));
        const Activated open = activated<KIND>(from_bits(shift_left<16>(words)));
        const Floats value = from_bits(and_bits(words, splat_int(~0xffff))), passed = load(dy + i, left);
        store(dx + i, mul(mul(passed, open.slope), value), left);
        store(dx + width + i, mul(passed, open.value), left);
    });
}

}  // namespace

// The rows of `gate` and of `value`, which may be null, lie `stride` apart.
EXPORT void KERNEL(activation)(Size threads, Size kind, const float* gate, const float* value, Size stride, Size tokens, Size width, float* y) {
    static constexpr decltype(&activate_row<GELU>) ROWS[] = {activate_row<GELU>, activate_row<GELU_TANH>, activate_row<SILU>, activate_row<SIGMOID>};
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        FlushToZero flush;
        ROWS[kind](gate + t * stride, value ? value + t * stride : nullptr, width, y + t * width);
    });
}

// Replaces both by their gradients.
EXPORT void KERNEL(activation_backward)(Size threads, Size kind, float* gate, float* value, Size stride, const float* dy, Size tokens, Size width) {
    static constexpr decltype(&activate_row_backward<GELU>) ROWS[] = {activate_row_backward<GELU>, activate_row_backward<GELU_TANH>, activate_row_backward<SILU>,
                                                                      activate_row_backward<SIGMOID>};
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        FlushToZero flush;
        ROWS[kind](gate + t * stride, value ? value + t * stride : nullptr, dy + t * width, width);
    });
}

// y[tokens][width] = f(gate) * value, and kept[tokens][width] gets what the backward pass needs of both.
EXPORT void KERNEL(gate)(Size threads, Size kind, const float* x, Size tokens, Size width, float* y, int32_t* kept) {
    static constexpr decltype(&gate_row<GELU>) ROWS[] = {gate_row<GELU>, gate_row<GELU_TANH>, gate_row<SILU>, gate_row<SIGMOID>};
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        FlushToZero flush;
        ROWS[kind](x + 2 * t * width, width, y + t * width, reinterpret_cast<float*>(kept + t * width));
    });
}

EXPORT void KERNEL(gate_backward)(Size threads, Size kind, const int32_t* kept, const float* dy, Size tokens, Size width, float* dx) {
    static constexpr decltype(&gate_row_backward<GELU>) ROWS[] = {gate_row_backward<GELU>, gate_row_backward<GELU_TANH>, gate_row_backward<SILU>,
                                                                  gate_row_backward<SIGMOID>};
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        FlushToZero flush;
        ROWS[kind](reinterpret_cast<const float*>(kept + t * width), dy + t * width, width, dx + 2 * t * width);
    });
}
