// The gradient's norm and the AdamW update, each in one pass over memory.
#pragma once

EXPORT double KERNEL(square_sum)(Size threads, const float* x, Size n) {
    return reduce(threads, x, n, [](Floats v) { return mul(v, v); });
}

// weight = weight * shrink - step * mean / (sqrt(square) * root_correction + eps), after both moments take in gradient * clip.
EXPORT void KERNEL(adamw)(Size threads, float* weight, const float* gradient, float* mean, float* square, Size n,
                          double clip, double beta1, double beta2, double eps, double shrink, double step, double root_correction) {
#pragma omp parallel num_threads(int(threads)) if (n > WORTH_THREADS)
    {
        FlushToZero flush;  // the moments of an unused embedding row decay without end
#pragma omp for
        for (Size at = 0; at < n; at += 4096)
            each_vector(least(4096, n - at), [&](Size i, Size left) {
                i += at;
                const Floats g = mul(load(gradient + i, left), splat(float(clip))), old = load(mean + i, left);
                const Floats m = fused(sub(g, old), splat(float(1 - beta1)), old);
                const Floats v = fused(mul(g, g), splat(float(1 - beta2)), mul(load(square + i, left), splat(float(beta2))));
                const Floats direction = divide(m, fused(root(v), splat(float(root_correction)), splat(float(eps))));
                store(mean + i, m, left);
                store(square + i, v, left);
                store(weight + i, fused(direction, splat(float(-step)), mul(load(weight + i, left), splat(float(shrink)))), left);
            });
    }
}
