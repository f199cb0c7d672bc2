// What lies between the products, one token's row at a time: RMSNorm, SwiGLU and the loss.
#pragma once

namespace {

inline float inverse_rms(const float* x, Size width, double eps) { return 1.0f / sqrtf(dot(x, x, width) / float(width) + float(eps)); }
inline Floats sigmoid(Floats x) { return divide(splat(1), add(splat(1), exponential(sub(splat(0), x)))); }

// Rounds a row, whose vectors are value(i, left), to int8, padded with zeros to a multiple of 4. Returns its absmax scale.
template <class Value> inline float round_to_bytes(Value value, Size n, double floor, int8_t* q) {
    Ints top = splat_int(0);
    each_vector(n, [&](Size i, Size left) { top = max32(top, magnitude(value(i, left))); });
    const float absmax = max_magnitude(top), factor = 127.0f / (absmax < float(floor) ? float(floor) : absmax);
    each_vector(n, [&](Size i, Size left) { store_bytes(q + i, to_ints(mul(value(i, left), splat(factor))), left); });
    memset(q + n, 0, round_up(n, 4) - n);
    return 1.0f / factor;
}

// Where a kernel's rows go: to y. Or, if q is given, to q and scales, and then y only has a row for each thread.
struct Rows {
    Size width;
    float* y;
    double floor;
    int8_t* q;
    float* scales;

    template <class Value> void put(Size t, Value value) const {
        float* const row = y + (q ? thread_index() : t) * width;
        each_vector(width, [&](Size i, Size left) { store(row + i, value(i, left), left); });
        if (q) scales[t] = round_to_bytes([&](Size i, Size left) { return load(row + i, left); }, width, floor, q + t * round_up(width, 4));
    }
};

}  // namespace

EXPORT void KERNEL(rms_norm)(Size threads, const float* x, const float* gain, Size tokens, Size width, double eps, float* y,
                             double floor, int8_t* q, float* scales) {
    const Rows out{width, y, floor, q, scales};
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        const Size row = t * width;
        const Floats inverse = splat(inverse_rms(x + row, width, eps));
        out.put(t, [&](Size i, Size left) { return mul(mul(load(x + row + i, left), inverse), load(gain + i, left)); });
    });
}

// dx also gains dskip, if given. dgain[tokens / block][width] gets one partial sum per block of tokens.
EXPORT void KERNEL(rms_norm_backward)(Size threads, const float* x, const float* gain, const float* dy, const float* dskip,
                                      Size tokens, Size width, double eps, Size block, float* dx, float* dgain) {
    parallel_for(threads_for(tokens * width, threads), tokens, block, [=](Size start) {
        float* partial = dgain + start / block * width;
        memset(partial, 0, width * sizeof(float));
        for (Size t = start; t < least(tokens, start + block); t++) {
            const Size row = t * width;
            const Floats inverse = splat(inverse_rms(x + row, width, eps));
            Floats along = splat(0);
            each_vector(width, [&](Size i, Size left) {
                const Floats term = mul(load(dy + row + i, left), mul(load(x + row + i, left), inverse));
                store(partial + i, add(load(partial + i, left), term), left);
                along = fused(term, load(gain + i, left), along);
            });
            const Floats pull = mul(splat(-sum_of(along) / float(width)), inverse);
            each_vector(width, [&](Size i, Size left) {
                const Floats across = fused(load(x + row + i, left), pull, mul(load(dy + row + i, left), load(gain + i, left)));
                store(dx + row + i, fused(across, inverse, dskip ? load(dskip + row + i, left) : splat(0)), left);
            });
        }
    });
}

// A row of x is the gate, then the value: y = silu(gate) * value.
EXPORT void KERNEL(swiglu)(Size threads, const float* x, Size tokens, Size width, float* y, double floor, int8_t* q, float* scales) {
    const Rows out{width, y, floor, q, scales};
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        out.put(t, [&](Size i, Size left) {
            const Floats gate = load(x + 2 * t * width + i, left), value = load(x + (2 * t + 1) * width + i, left);
            return mul(mul(gate, sigmoid(gate)), value);
        });
    });
}

// Replaces x by its gradient.
EXPORT void KERNEL(swiglu_backward)(Size threads, float* x, const float* dy, Size tokens, Size width) {
    parallel_for(threads_for(tokens * width, threads), tokens, 1, [=](Size t) {
        each_vector(width, [&](Size i, Size left) {
            float *gate_at = x + 2 * t * width + i, *value_at = gate_at + width;
            const Floats gate = load(gate_at, left), open = sigmoid(gate), passed = mul(load(dy + t * width + i, left), open);
            store(gate_at, mul(mul(passed, load(value_at, left)), fused(gate, sub(splat(1), open), splat(1))), left);
            store(value_at, mul(passed, gate), left);
        });
    });
}

// Writes each token's loss, and replaces the logits by their gradient times `scale`. A negative target has neither.
EXPORT void KERNEL(cross_entropy)(Size threads, float* logits, const int64_t* targets, Size tokens, Size vocab,
                                  double scale, float* losses) {
    parallel_for(threads_for(tokens * vocab, threads), tokens, 1, [=](Size t) {
        float* row = logits + t * vocab;
        if (targets[t] < 0) {
            memset(row, 0, vocab * sizeof(float));
            losses[t] = 0;
            return;
        }
        float top;
        const float chosen = row[targets[t]], total = exponentiate(row, vocab, top);
        losses[t] = logf(total) + (top - chosen);
        scale_row(row, vocab, float(scale) / total);
        row[targets[t]] -= float(scale);
    });
}
