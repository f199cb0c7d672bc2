// Latent weights in 8 bits, and their gradients in 4. src/shoestring/kernels/optimizer/fp8.py describes the formats.
#pragma once

namespace {

constexpr int32_t FLOAT8_OFFSET = 119 << 4;  // added to a code, it gives the top bits of a float32
constexpr float LEAST_NORMAL = 1.0f / 128, LARGEST_FLOAT8 = 31.0f / 32;
constexpr Size NIBBLE_BLOCK = 128, NIBBLE_BYTES = NIBBLE_BLOCK / 2;

}  // namespace

EXPORT void KERNEL(decode_float8)(Size threads, const int8_t* codes, Size n, float* x) {
    each_group(threads, n, [&](Size at, Size count) {
        each_vector(count, [&](Size i, Size left) {
            const Ints code = load_bytes(codes + at + i, left);
            const Floats normal = from_bits(shift_left<19>(add32(and_bits(code, splat_int(127)), splat_int(FLOAT8_OFFSET))));
            const Floats size = smaller(normal, sub(add(normal, normal), splat(LEAST_NORMAL)));  // the second, if it is subnormal
            store(x + at + i, from_bits(or_bits(bits_of(size), and_bits(code, splat_int(INT32_MIN)))), left);
        });
    });
}

// To a neighbouring value, the nearer one the more likely, by a hash of seed + index.
EXPORT void KERNEL(encode_float8)(Size threads, const float* x, Size n, Size seed, int8_t* codes) {
    each_group(threads, n, [&](Size at, Size count) {
        each_vector(count, [&](Size i, Size left) {
            const Floats value = load(x + at + i, left), size = smaller(from_bits(magnitude(value)), splat(LARGEST_FLOAT8));
            const Floats normal = larger(size, mul(add(size, splat(LEAST_NORMAL)), splat(0.5f)));
            const Ints top = shift_right<19>(add32(bits_of(normal), shift_right<13>(noise_at(seed + at + i))));
            const Ints sign = mul32(shift_right<31>(bits_of(value)), splat_int(-128));
            store_bytes(codes + at + i, add32(add32(top, splat_int(-FLOAT8_OFFSET)), sign), left);
        });
    });
}

EXPORT void KERNEL(encode_int4)(Size threads, const float* x, Size rows, Size columns, int8_t* data) {
    const Size blocks = ceil_div(columns, NIBBLE_BLOCK);
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size row) {
        int8_t* const bytes = data + row * blocks * (NIBBLE_BYTES + 4);
        for (Size block = 0; block < blocks; block++) {
            const float* values = x + row * columns + block * NIBBLE_BLOCK;
            float padded[NIBBLE_BLOCK];
            if (const Size count = columns - block * NIBBLE_BLOCK; count < NIBBLE_BLOCK) {
                memset(padded, 0, sizeof padded);
                memcpy(padded, values, 4 * count);
                values = padded;
            }
            Ints best = splat_int(0);
            for (Size i = 0; i < NIBBLE_BLOCK; i += LANES) best = max32(best, magnitude(load(values + i)));
            const float scale = fmaxf(max_magnitude(best), 1e-30f) / 7;
            memcpy(bytes + blocks * NIBBLE_BYTES + 4 * block, &scale, 4);
            const auto rounded = [&](Size i) { return to_ints(mul(load(values + i), splat(1 / scale))); };
            for (Size i = 0; i < NIBBLE_BYTES; i += LANES)
                narrow_to_bytes(bytes + block * NIBBLE_BYTES + i, add32(rounded(i), shift_left<4>(rounded(i + NIBBLE_BYTES))));
        }
    });
}

EXPORT void KERNEL(decode_int4)(Size threads, const int8_t* data, Size rows, Size columns, float* x) {
    const Size blocks = ceil_div(columns, NIBBLE_BLOCK);
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size row) {
        const int8_t* const bytes = data + row * blocks * (NIBBLE_BYTES + 4);
        for (Size block = 0; block < blocks; block++) {
            float scale, values[NIBBLE_BLOCK];
            memcpy(&scale, bytes + blocks * NIBBLE_BYTES + 4 * block, 4);
            for (Size i = 0; i < NIBBLE_BYTES; i += LANES) {
                const Floats both = to_floats(widen_bytes(bytes + block * NIBBLE_BYTES + i));
                const Floats high = to_floats(to_ints(mul(both, splat(1.0f / 16))));
                store(values + i, mul(fused(high, splat(-16), both), splat(scale)));
                store(values + NIBBLE_BYTES + i, mul(high, splat(scale)));
            }
            memcpy(x + row * columns + block * NIBBLE_BLOCK, values, 4 * least(NIBBLE_BLOCK, columns - block * NIBBLE_BLOCK));
        }
    });
}
