// The linear recurrences of hybrid models. A head's state S is [size][values], and each token does
//
//     S = decay S;  u = beta (v - S^T k);  S += k u^T;  y = S^T q
//
// That is the gated delta rule (Yang et al. 2024). Without `beta`, u is v, and it is Mamba-2 (Dao & Gu 2024).
// The state's columns do not mix, so a strip of them at a time stays in the first cache.
// The backward pass keeps the state at every STRETCH-th token, and computes those between them again.
#pragma once

namespace {

constexpr Size STRETCH = 16;
constexpr int STATE_VECTORS = 16 / LANES;
constexpr Size STATE_STRIP = STATE_VECTORS * LANES;

// One row of a strip of the state, or of a token's values. Columns past `count` are zero.
struct Strip {
    Floats part[STATE_VECTORS];

    static Strip zero() { return each([](int) { return splat(0); }); }
    static Strip of(const float* p, Size count = STATE_STRIP) {
        return each([&](int i) { return count > i * LANES ? load(p + i * LANES, count - i * LANES) : splat(0); });
    }
    template <class Part> static Strip each(Part make) {
        Strip made;
        UNROLL for (int i = 0; i < STATE_VECTORS; i++) made.part[i] = make(i);
        return made;
    }

    void put(float* p, Size count = STATE_STRIP) const {
        UNROLL for (int i = 0; i < STATE_VECTORS; i++)
            if (count > i * LANES) store(p + i * LANES, part[i], count - i * LANES);
    }
    Strip times(float factor) const { return each([&](int i) { return mul(part[i], splat(factor)); }); }
    Strip plus(const Strip& other, float factor) const { return each([&](int i) { return fused(other.part[i], splat(factor), part[i]); }); }
    Floats dot_onto(const Strip& other, Floats sum) const {
        UNROLL for (int i = 0; i < STATE_VECTORS; i++) sum = fused(part[i], other.part[i], sum);
        return sum;
    }
};

// The rows of a strip of the state, each times its factor, summed. Four sums hide the latency of one.
inline Strip weighted_rows(const float* state, const float* factors, Size size) {
    Strip sums[4] = {Strip::zero(), Strip::zero(), Strip::zero(), Strip::zero()};
    Size r = 0;
    for (; r + 4 <= size; r += 4) UNROLL for (int i = 0; i < 4; i++) sums[i] = sums[i].plus(Strip::of(state + (r + i) * STATE_STRIP), factors[r + i]);
    for (; r < size; r++) sums[0] = sums[0].plus(Strip::of(state + r * STATE_STRIP), factors[r]);
    return sums[0].plus(sums[1], 1).plus(sums[2].plus(sums[3], 1), 1);
}

// Adds each row's lanes, and that sum to out[row]. `rows` is [size rounded up to LANES][LANES].
inline void add_lane_sums(const float* rows, Size size, float* out) {
    each_vector(size, [&](Size r, Size left) {
        alignas(64) float turned[LANES * LANES];
        transpose_words(rows + r * LANES, LANES, turned, LANES);
        Floats sum = load(out + r, left);
        UNROLL for (int i = 0; i < LANES; i++) sum = add(sum, load(turned + i * LANES));
        store(out + r, sum, left);
    });
}

// q and k are [tokens][groups][size], v is [tokens][heads][values], decay and beta are [tokens][heads].
struct Recurrence {
    const float *q, *k, *v, *decay, *beta;
    Size heads, groups, size, values;

    Size key_at(Size t, Size head) const { return (t * groups + head / (heads / groups)) * size; }
    Size value_at(Size t, Size head, Size column) const { return (t * heads + head) * values + column; }

    // v - S^T k, for the state before its decay.
    Strip error(const float* state, Size t, Size head, Size column) const {
        const Strip value = Strip::of(v + value_at(t, head, column), values - column);
        return beta ? value.plus(weighted_rows(state, k + key_at(t, head), size), -decay[t * heads + head]) : value;
    }

    // `after` may be `before`.
    void advance(const float* before, float* after, Size t, Size head, Size column) const {
        const Strip u = error(before, t, head, column).times(beta ? beta[t * heads + head] : 1);
        const float *const key = k + key_at(t, head), kept = decay[t * heads + head];
        for (Size r = 0; r < size; r++) Strip::of(before + r * STATE_STRIP).times(kept).plus(u, key[r]).put(after + r * STATE_STRIP);
    }
};

inline Size recurrence_floats(Size longest, Size size) {
    return (ceil_div(longest, STRETCH) + STRETCH + 2) * size * STATE_STRIP + 2 * round_up(size, LANES) * LANES;
}

}  // namespace

EXPORT Size KERNEL(recurrence_scratch)(Size longest, Size size) { return recurrence_floats(longest, size); }

// Sample i has the tokens from starts[i] to starts[i + 1]. `states`, if any, is [slots][heads][size][values], in and out.
EXPORT void KERNEL(recurrence)(Size threads, const float* q, const float* k, const float* v, const float* decay, const float* beta, const int64_t* starts,
                               Size samples, Size heads, Size groups, Size size, Size values, float* states, const int64_t* slots, float* y, float* scratch) {
    const Recurrence rule{q, k, v, decay, beta, heads, groups, size, values};
    parallel_for(threads, samples * heads, 1, [=](Size job) {
        FlushToZero flush;
        const Size sample = job / heads, head = job % heads;
        float* const state = scratch + thread_index() * recurrence_floats(0, size);
        for (Size column = 0; column < values; column += STATE_STRIP) {
            const Size count = values - column, kept_at = (slots[sample] * heads + head) * size * values + column;
            for (Size r = 0; r < size; r++) (states ? Strip::of(states + kept_at + r * values, count) : Strip::zero()).put(state + r * STATE_STRIP);
            for (Size t = starts[sample]; t < starts[sample + 1]; t++) {
                rule.advance(state, state, t, head, column);
                weighted_rows(state, q + rule.key_at(t, head), size).put(y + rule.value_at(t, head, column), count);
            }
            for (Size r = 0; states && r < size; r++) Strip::of(state + r * STATE_STRIP).put(states + kept_at + r * values, count);
        }
    });
}

// For states that begin at zero. It adds to dq, dk, ddecay and dbeta. A job is all the heads that share q and k.
EXPORT void KERNEL(recurrence_backward)(Size threads, const float* q, const float* k, const float* v, const float* decay, const float* beta, const int64_t* starts,
                                        const float* dy, Size samples, Size heads, Size groups, Size size, Size values, float* dq, float* dk, float* dv,
                                        float* ddecay, float* dbeta, float* scratch) {
    const Recurrence rule{q, k, v, decay, beta, heads, groups, size, values};
    Size longest = 0;
    for (Size i = 0; i < samples; i++) longest = starts[i + 1] - starts[i] > longest ? starts[i + 1] - starts[i] : longest;
    parallel_for(threads, samples * groups, 1, [=](Size job) {
        FlushToZero flush;
        const Size first = starts[job / groups], length = starts[job / groups + 1] - first, floats = size * STATE_STRIP, sharing = heads / groups;
        float *const dq_lanes = scratch + thread_index() * recurrence_floats(longest, size), *const dk_lanes = dq_lanes + round_up(size, LANES) * LANES;
        float *const dstate = dk_lanes + round_up(size, LANES) * LANES, *const states = dstate + floats, *const kept = states + (STRETCH + 1) * floats;
        memset(dq_lanes, 0, (dstate - dq_lanes) * sizeof(float));

        const auto go_back = [&](Size t, Size head, Size column, const float* before, const float* after) {
            const Size at = t * heads + head, key_at = rule.key_at(t, head), count = values - column;
            const float *const key = k + key_at, *const query = q + key_at, strength = beta ? beta[at] : 1, factor = decay[at];
            const Strip dout = Strip::of(dy + rule.value_at(t, head, column), count), error = rule.error(before, t, head, column), u = error.times(strength);
            for (Size r = 0; r < size; r++) Strip::of(dstate + r * STATE_STRIP).plus(dout, query[r]).put(dstate + r * STATE_STRIP);
            const Strip du = weighted_rows(dstate, key, size), dvalue = du.times(strength), dread = dvalue.times(beta ? -1 : 0), decayed_dread = dread.times(factor);
            dvalue.put(dv + rule.value_at(t, head, column), count);
            if (beta) dbeta[at] += sum_of(du.dot_onto(error, splat(0)));
            Floats dfactor = splat(0);
            for (Size r = 0; r < size; r++) {
                const Strip old = Strip::of(before + r * STATE_STRIP), dnew = Strip::of(dstate + r * STATE_STRIP), ddecayed = dnew.plus(dread, key[r]);
                store(dq_lanes + r * LANES, Strip::of(after + r * STATE_STRIP).dot_onto(dout, splat(0)));
                store(dk_lanes + r * LANES, dnew.dot_onto(u, old.dot_onto(decayed_dread, splat(0))));
                dfactor = add(dfactor, ddecayed.dot_onto(old, splat(0)));
                ddecayed.times(factor).put(dstate + r * STATE_STRIP);
            }
            ddecay[at] += sum_of(dfactor);
            add_lane_sums(dq_lanes, size, dq + key_at);
            add_lane_sums(dk_lanes, size, dk + key_at);
        };

        for (Size head = job % groups * sharing; head < (job % groups + 1) * sharing; head++)
            for (Size column = 0; column < values; column += STATE_STRIP) {
                const Size last_stretch = (length - 1) / STRETCH;
                memset(kept, 0, floats * sizeof(float));
                memset(dstate, 0, floats * sizeof(float));
                for (Size i = 0; i < last_stretch * STRETCH; i++) {
                    float* const next = kept + (i / STRETCH + 1) * floats;
                    rule.advance(i % STRETCH ? next : next - floats, next, first + i, head, column);
                }
                for (Size stretch = last_stretch; stretch >= 0; stretch--) {
                    const Size start = first + stretch * STRETCH, count = least(STRETCH, length - stretch * STRETCH);
                    memcpy(states, kept + stretch * floats, floats * sizeof(float));
                    for (Size i = 0; i < count; i++) rule.advance(states + i * floats, states + (i + 1) * floats, start + i, head, column);
                    for (Size i = count - 1; i >= 0; i--) go_back(start + i, head, column, states + i * floats, states + (i + 1) * floats);
                }
            }
    });
}
