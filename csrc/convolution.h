// The short causal convolution of hybrid models: each channel by itself, over the last few tokens of the same sample.
// Weights are [taps][channels], and the last tap is the token's own.
#pragma once

EXPORT void KERNEL(short_convolution)(Size threads, const float* x, const float* weight, const int64_t* positions, Size tokens, Size channels, Size taps, float* y) {
    parallel_for(threads_for(tokens * channels, threads), tokens, 1, [=](Size t) {
        const Size seen = least(taps, positions[t] + 1);
        each_vector(channels, [&](Size i, Size left) {
            Floats sum = splat(0);
            for (Size back = 0; back < seen; back++)
                sum = fused(load(x + (t - back) * channels + i, left), load(weight + (taps - 1 - back) * channels + i, left), sum);
            store(y + t * channels + i, sum, left);
        });
    });
}

// For tokens that continue sequences. history[slots][taps][channels] has position p of each in row p % taps.
EXPORT void KERNEL(cached_convolution)(Size threads, const float* x, const float* weight, const int64_t* positions, const int64_t* slots, Size tokens, Size channels,
                                       Size taps, float* history, float* y) {
    constexpr Size CHANNELS = 256;  // in one job
    parallel_for(threads_for(tokens * channels, threads), channels, CHANNELS, [=](Size first) {
        const Size count = least(CHANNELS, channels - first);
        for (Size t = 0; t < tokens; t++) {
            const auto row = [=](Size back) { return history + (slots[t] * taps + (positions[t] - back) % taps) * channels + first; };
            float* const out = y + t * channels + first;
            memcpy(row(0), x + t * channels + first, count * sizeof(float));
            memset(out, 0, count * sizeof(float));
            for (Size back = 0; back < least(taps, positions[t] + 1); back++) {
                const float *const earlier = row(back), *const tap = weight + (taps - 1 - back) * channels + first;
                each_vector(count, [&](Size i, Size left) { store(out + i, fused(load(earlier + i, left), load(tap + i, left), load(out + i, left)), left); });
            }
        }
    });
}

EXPORT void KERNEL(short_convolution_backward)(Size threads, const float* x, const float* weight, const int64_t* positions, const float* dy, Size tokens,
                                               Size channels, Size taps, float* dx, float* dweight) {
    constexpr Size CHANNELS = 256;  // in one job
    parallel_for(threads_for(tokens * channels, threads), channels, CHANNELS, [=](Size first) {
        const Size count = least(CHANNELS, channels - first);
        for (Size tap = 0; tap < taps; tap++) memset(dweight + tap * channels + first, 0, count * sizeof(float));
        for (Size t = 0; t < tokens; t++)
            each_vector(count, [&](Size i, Size left) {
                const Size at = t * channels + first + i;
                const Floats own = load(x + at, left);
                Floats sum = splat(0);
                for (Size ahead = 0; ahead < taps && t + ahead < tokens && positions[t + ahead] >= ahead; ahead++) {
                    const Size tap = (taps - 1 - ahead) * channels + first + i;
                    const Floats later = load(dy + at + ahead * channels, left);
                    sum = fused(later, load(weight + tap, left), sum);
                    store(dweight + tap, fused(later, own, load(dweight + tap, left)), left);
                }
                store(dx + at, sum, left);
            });
    });
}
