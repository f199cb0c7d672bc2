// Rounding for ternary layers. A weight of -1, 0 or 1 becomes the code 0, 1 or 2, and an activation an int8.
#pragma once

namespace {

inline int32_t sum_of_bytes(const int8_t* x, Size n) {
    Ints total = splat_int(0);
    Size i = 0;
    for (; i + 4 * LANES <= n; i += 4 * LANES) {
        Ints run = splat_int(0);
        add_byte_products(run, splat_int(0x01010101), load_ints(x + i));
        total = add32(total, run_total(run));
    }
    int32_t sum = sum_of(total);
    for (; i < n; i++) sum += x[i];
    return sum;
}

}  // namespace

EXPORT double KERNEL(absolute_sum)(Size threads, const float* x, Size n) {
    return reduce(threads, x, n, [](Floats v) { return from_bits(magnitude(v)); });
}

// codes = clamp(round(w * inverse_scale), -1, 1) + 1
EXPORT void KERNEL(ternarize)(Size threads, const float* w, Size n, double inverse_scale, int8_t* codes) {
    const Floats factor = splat(float(inverse_scale));
    parallel_for(threads_for(n, threads), n, 4096, [=](Size at) {
        each_vector(least(4096, n - at), [&](Size i, Size left) {
            const Floats bounded = smaller(larger(mul(load(w + at + i, left), factor), splat(-1)), splat(1));
            store_bytes(codes + at + i, add32(to_ints(bounded), splat_int(1)), left);
        });
    });
}

// The same for each group of `size` weights, with their mean magnitude as its scale. Either output may be null; `rounded` may be w.
EXPORT void KERNEL(ternarize_groups)(Size threads, const float* w, Size groups, Size size, double floor, int8_t* codes, float* rounded,
                                     float* scales) {
    parallel_for(threads_for(groups * size, threads), groups, 1, [=](Size g) {
        const Size at = g * size;
        Floats total = splat(0);
        each_vector(size, [&](Size i, Size left) { total = add(total, from_bits(magnitude(load(w + at + i, left)))); });
        const float mean = sum_of(total) / float(size), scale = scales[g] = mean < float(floor) ? float(floor) : mean;
        each_vector(size, [&](Size i, Size left) {
            const Ints value = to_ints(smaller(larger(mul(load(w + at + i, left), splat(1.0f / scale)), splat(-1)), splat(1)));
            if (codes) store_bytes(codes + at + i, add32(value, splat_int(1)), left);
            if (rounded) store(rounded + at + i, mul(to_floats(value), splat(scale)), left);
        });
    });
}

// Each row of x (times column_scales, if given) as int8 with an absmax scale. Rows of q are padded with zeros to a multiple of 4.
EXPORT void KERNEL(quantize_rows)(Size threads, const float* x, const float* column_scales, Size rows, Size columns,
                                  double floor, int8_t* q, float* scales) {
    parallel_for(threads_for(rows * columns, threads), rows, 1, [=](Size r) {
        const auto value = [&](Size i, Size left) {
            const Floats v = load(x + r * columns + i, left);
            return column_scales ? mul(v, load(column_scales + i, left)) : v;
        };
        scales[r] = round_to_bytes(value, columns, floor, q + r * round_up(columns, 4));
    });
}
