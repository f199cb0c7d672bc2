// Optimizer state in 8 bits, and weights in 16. src/shoestring/kernels/optimizer/state_8bit.py describes the format.
#pragma once

namespace {

constexpr Size CODE_BLOCK = 256, CODE_GROUP = 4096;

// SIGNED: a value is scale * (q / 127)^2 with q's sign. Otherwise it is scale * ((q + 128) / 255)^4.
template <bool SIGNED> struct Coded {
    int8_t* codes;
    uint8_t* shifts;  // a block's scale is its group's top times 2^(-shift / 8)
    float* tops;

    Coded(int8_t* data, Size n) : codes(data) {
        const Size padded = round_up(n, CODE_GROUP);
        shifts = reinterpret_cast<uint8_t*>(data + padded);
        tops = reinterpret_cast<float*>(data + padded + padded / CODE_BLOCK);
    }

    float scale(Size at) const { return tops[at / CODE_GROUP] * exp2f(shifts[at / CODE_BLOCK] * -0.125f); }

    // The group that starts at `at`, which has `count` values.
    void decode(Size at, Size count, float* x) const {
        for (Size block = 0; block < count; block += CODE_BLOCK) {
            const Floats size = splat(scale(at + block));
            each_vector(least(CODE_BLOCK, count - block), [&](Size i, Size left) {
                const Floats q = to_floats(widen_bytes(codes + at + block + i));
                const Floats u = SIGNED ? mul(q, splat(1.0f / 127)) : mul(add(q, splat(128)), splat(1.0f / 255));
                const Floats shape = SIGNED ? mul(u, from_bits(magnitude(u))) : mul(mul(u, u), mul(u, u));
                store(x + block + i, mul(shape, size), left);
            });
        }
    }

    void encode(Size at, Size count, const float* x) {
        float largest[CODE_GROUP / CODE_BLOCK], top = 0;
        for (Size block = 0; block < count; block += CODE_BLOCK) {
            Ints best = splat_int(0);
            each_vector(least(CODE_BLOCK, count - block), [&](Size i, Size left) { best = max32(best, magnitude(load(x + block + i, left))); });
            const float found = largest[block / CODE_BLOCK] = max_magnitude(best);
            top = found > top ? found : top;
        }
        tops[at / CODE_GROUP] = top;
        for (Size block = 0; block < count; block += CODE_BLOCK) {
            const float shift = 8 * log2f(top / largest[block / CODE_BLOCK]);
            shifts[(at + block) / CODE_BLOCK] = shift < 255 ? uint8_t(shift) : 255;  // NaN too, of a group of zeros
            const Floats size = splat(fmaxf(scale(at + block), 1e-37f));
            each_vector(least(CODE_BLOCK, count - block), [&](Size i, Size left) {
                const Floats v = load(x + block + i, left), u = root(smaller(divide(from_bits(magnitude(v)), size), splat(1)));
                // A second moment that is not zero never becomes zero, which would make the next update explode.
                const Floats q = SIGNED ? from_bits(or_bits(bits_of(mul(u, splat(127))), and_bits(bits_of(v), splat_int(INT32_MIN))))
                                        : sub(larger(mul(root(u), splat(255)), zero_below(splat(1), v, splat(1e-37f))), splat(128));
                store_bytes(codes + at + block + i, to_ints(q), left);
            });
        }
    }
};

template <class Body> inline void each_group(Size threads, Size n, Body body) {
    parallel_for(threads_for(n, threads), n, CODE_GROUP, [=](Size at) {
        FlushToZero flush;
        body(at, least(CODE_GROUP, n - at));
    });
}

// Random bits for each of the next indices.
inline Ints noise_at(Size index) {
    static const int32_t steps[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return scramble(add32(load_ints(steps), splat_int(int32_t(uint32_t(index)))));
}

}  // namespace

EXPORT void KERNEL(decode_state)(Size threads, int8_t* data, Size n, Size is_signed, float* x) {
    each_group(threads, n, [&](Size at, Size count) {
        is_signed ? Coded<true>(data, n).decode(at, count, x + at) : Coded<false>(data, n).decode(at, count, x + at);
    });
}

EXPORT void KERNEL(encode_state)(Size threads, const float* x, Size n, Size is_signed, int8_t* data) {
    each_group(threads, n, [&](Size at, Size count) {
        is_signed ? Coded<true>(data, n).encode(at, count, x + at) : Coded<false>(data, n).encode(at, count, x + at);
    });
}

// As `adamw`. The moments are floats only for one group at a time, in the first cache.
EXPORT void KERNEL(adamw_coded)(Size threads, float* weight, const float* gradient, int8_t* mean, int8_t* square, Size n,
                                double clip, double beta1, double beta2, double eps, double shrink, double step, double root_correction) {
    const Adam adam(clip, beta1, beta2, eps, shrink, step, root_correction);
    each_group(threads, n, [&](Size at, Size count) {
        alignas(64) float m[CODE_GROUP], v[CODE_GROUP];
        Coded<true>(mean, n).decode(at, count, m), Coded<false>(square, n).decode(at, count, v);
        adam.apply(weight + at, gradient + at, m, v, count);
        Coded<true>(mean, n).encode(at, count, m), Coded<false>(square, n).encode(at, count, v);
    });
}

// The momentum takes in gradient * clip, and the gradient is replaced by Nesterov's look-ahead.
EXPORT void KERNEL(nesterov_coded)(Size threads, float* gradient, int8_t* momentum, Size n, double clip, double beta) {
    each_group(threads, n, [&](Size at, Size count) {
        alignas(64) float m[CODE_GROUP];
        Coded<true>(momentum, n).decode(at, count, m);
        each_vector(count, [&](Size i, Size left) {
            const Floats g = mul(load(gradient + at + i, left), splat(float(clip)));
            const Floats next = fused(sub(load(m + i, left), g), splat(float(beta)), g);
            store(m + i, next, left);
            store(gradient + at + i, fused(sub(next, g), splat(float(beta)), g), left);
        });
        Coded<true>(momentum, n).encode(at, count, m);
    });
}

// Rounds x in place to a neighbouring bfloat16, the nearer one the more likely, by a hash of seed + index.
EXPORT void KERNEL(round_stochastically)(Size threads, float* x, Size n, Size seed) {
    each_group(threads, n, [&](Size at, Size count) {
        each_vector(count, [&](Size i, Size left) {
            const Ints noise = shift_right<16>(noise_at(seed + at + i));
            store(x + at + i, from_bits(and_bits(add32(bits_of(load(x + at + i, left)), noise), splat_int(~0xffff))), left);
        });
    });
}
