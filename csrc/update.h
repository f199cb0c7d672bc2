// The gradient's norm and the AdamW update, each in one pass over memory.
#pragma once

EXPORT double KERNEL(square_sum)(Size threads, const float* x, Size n) {
    return reduce(threads, x, n, [](Floats v) { return mul(v, v); });
}

namespace {

// weight = weight * shrink - step * mean / (sqrt(square) * root_correction + eps), after both moments take in gradient * clip.
struct Adam {
    float clip, fresh1, fresh2, beta2, eps, shrink, step, root_correction;

    Adam(double clip, double beta1, double beta2, double eps, double shrink, double step, double root_correction)
        : clip(float(clip)), fresh1(float(1 - beta1)), fresh2(float(1 - beta2)), beta2(float(beta2)), eps(float(eps)),
          shrink(float(shrink)), step(float(step)), root_correction(float(root_correction)) {}

    void apply(float* weight, const float* gradient, float* mean, float* square, Size n) const {
        each_vector(n, [=, *this](Size i, Size left) {
            const Floats g = mul(load(gradient + i, left), splat(clip)), old = load(mean + i, left);
            const Floats m = fused(sub(g, old), splat(fresh1), old);
            const Floats v = fused(mul(g, g), splat(fresh2), mul(load(square + i, left), splat(beta2)));
            const Floats direction = divide(m, fused(root(v), splat(root_correction), splat(eps)));
            store(mean + i, m, left);
            store(square + i, v, left);
            store(weight + i, fused(direction, splat(-step), mul(load(weight + i, left), splat(shrink))), left);
        });
    }
};

}  // namespace

EXPORT void KERNEL(adamw)(Size threads, float* weight, const float* gradient, float* mean, float* square, Size n,
                          double clip, double beta1, double beta2, double eps, double shrink, double step, double root_correction) {
    const Adam adam(clip, beta1, beta2, eps, shrink, step, root_correction);
    parallel_for(threads_for(n, threads), n, 4096, [=](Size at) {
        FlushToZero flush;  // the moments of an unused embedding row decay without end
        adam.apply(weight + at, gradient + at, mean + at, square + at, least(4096, n - at));
    });
}
