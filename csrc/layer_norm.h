// LayerNorm, one token's row at a time.
#pragma once

namespace {

struct Moments {
    Floats mean, inverse_deviation;

    Moments(const float* x, Size width, double eps) {
        Floats total = splat(0), squares = splat(0);
        each_vector(width, [&](Size i, Size left) { total = add(total, load(x + i, left)); });
        mean = splat(sum_of(total) / float(width));
        each_vector(width, [&](Size i, Size left) {
            const Floats centred = keep(sub(load(x + i, left), mean), left, splat(0));
            squares = fused(centred, centred, squares);
        });
        inverse_deviation = splat(1.0f / sqrtf(sum_of(squares) / float(width) + float(eps)));
    }

    Floats standard(Floats x) const { return mul(sub(x, mean), inverse_deviation); }
};

}  // namespace

// `bias` may be null.
EXPORT void KERNEL(layer_norm)(Size threads, const float* x, const float* gain, const float* bias, Size tokens, Size width, double eps, float* y) {
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        const Size row = t * width;
        prefetch(x + row + width, width);
        const Moments moments(x + row, width, eps);
        each_vector(width, [&](Size i, Size left) {
            store(y + row + i, fused(moments.standard(load(x + row + i, left)), load(gain + i, left), bias ? load(bias + i, left) : splat(0)), left);
        });
    });
}

// y's gradient is dy plus `more_dy`, and dx also gains `dskip`; either may be null.
// parts[tokens / block][2][width] gets the gain's and the bias's gradient, as one partial sum per block of tokens.
EXPORT void KERNEL(layer_norm_backward)(Size threads, const float* x, const float* gain, const float* dy, const float* more_dy, const float* dskip, Size tokens,
                                        Size width, double eps, Size block, float* dx, float* parts) {
    parallel_for(threads_for(tokens * width, threads), tokens, block, [=](Size start) {
        float *const dgain = parts + start / block * 2 * width, *const dbias = dgain + width;
        memset(dgain, 0, 2 * width * sizeof(float));
        for (Size t = start; t < least(tokens, start + block); t++) {
            const Size row = t * width;
            prefetch(x + row + width, width);
            const Moments moments(x + row, width, eps);
            Floats total = splat(0), along = splat(0);
            each_vector(width, [&](Size i, Size left) {
                const Floats passed = add(load(dy + row + i, left), more_dy ? load(more_dy + row + i, left) : splat(0));
                const Floats standard = moments.standard(load(x + row + i, left)), scaled = mul(passed, load(gain + i, left));
                store(dgain + i, fused(passed, standard, load(dgain + i, left)), left);
                store(dbias + i, add(passed, load(dbias + i, left)), left);
                store(dx + row + i, scaled, left);
                total = add(total, scaled), along = fused(scaled, standard, along);
            });
            const Floats shift = splat(sum_of(total) / float(width)), pull = splat(-sum_of(along) / float(width));
            each_vector(width, [&](Size i, Size left) {
                const Floats across = fused(moments.standard(load(x + row + i, left)), pull, sub(load(dx + row + i, left), shift));
                store(dx + row + i, fused(across, moments.inverse_deviation, dskip ? load(dskip + row + i, left) : splat(0)), left);
            });
        }
    });
}
