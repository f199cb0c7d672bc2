// The gradient of a weight from int8 inputs and 16-bit output gradients.
//
// Each output's gradient gets one absmax scale per block of 256 tokens. Both sides are packed with two
// neighbouring tokens to a 32-bit word, which the 16-bit product multiplies and adds in one instruction.
#pragma once

namespace {

constexpr Size GRADIENT_BLOCK = 256;  // tokens; 256 x 128 x 32767 stays below 2^31

// Quantizes dy[tokens][width] * token_scales into strip[tokens / 2][STRIP], with one scale per output.
// WHOLE: the strip is full and the tokens pair up, so nothing needs a mask.
template <bool WHOLE>
void quantize_strip(const float* dy, Size stride, const float* token_scales, Size tokens, Size width, int32_t* strip, float* scales) {
    constexpr int VECTORS = STRIP / LANES;
    const auto value = [&](Size t, int v) {
        if (!WHOLE && (t >= tokens || v * LANES >= width)) return splat(0);
        return mul(load(dy + t * stride + v * LANES, WHOLE ? LANES : width - v * LANES), splat(token_scales[t]));
    };
    Ints top[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) top[v] = bits_of(splat(1e-30f));
    for (Size t = 0; t < tokens; t++) {
        prefetch(dy + least(t + 12, tokens - 1) * stride, width);
        UNROLL for (int v = 0; v < VECTORS; v++) top[v] = max32(top[v], magnitude(value(t, v)));
    }
    Floats factors[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
        factors[v] = divide(splat(32767), from_bits(top[v]));
        store(scales + v * LANES, divide(splat(1), factors[v]));
    }
    for (Size t = 0; t < tokens; t += 2)
        UNROLL for (int v = 0; v < VECTORS; v++)
            store_ints(strip + t / 2 * STRIP + v * LANES,
                       pair(to_ints(mul(value(t, v), factors[v])), to_ints(mul(value(t + 1, v), factors[v]))));
}

}  // namespace

EXPORT Size KERNEL(weight_gradient_scratch)(Size inputs) { return GRADIENT_BLOCK / 2 * round_up(inputs, PANEL); }

// dw[outputs][inputs] = (or +=) dy[tokens][outputs]^T . (q * token_scales). Rows of dy lie `stride` apart.
EXPORT void KERNEL(weight_gradient)(Size threads, const float* dy, Size stride, const int8_t* q, const float* token_scales,
                                    Size tokens, Size outputs, Size inputs, Size accumulate, float* dw, int32_t* scratch) {
    const Size padded = round_up(inputs, 4);
    for (Size start = 0; start < tokens; start += GRADIENT_BLOCK) {
        const Size count = least(GRADIENT_BLOCK, tokens - start), pairs = ceil_div(count, 2);
        parallel_for(threads, inputs, PANEL, [=](Size k) {
            for (Size t = 0; t < count; t += 2)
                for (Size i = 0; i < PANEL; i += LANES) {
                    const auto row = [&](Size at) {
                        const Size left = inputs - k - i;
                        return at < count && left > 0 ? load_bytes(q + (start + at) * padded + k + i, left) : splat_int(0);
                    };
                    store_ints(scratch + k * pairs + t / 2 * PANEL + i, pair(row(t), row(t + 1)));
                }
        });
        parallel_for(threads, outputs, STRIP, [=](Size n) {
            const Size width = least(STRIP, outputs - n);
            alignas(64) int32_t strip[GRADIENT_BLOCK / 2 * STRIP];
            float scales[STRIP];
            Wishes wishes;
            const auto quantize = width == STRIP && count % 2 == 0 ? quantize_strip<true> : quantize_strip<false>;
            quantize(dy + start * stride + n, stride, token_scales + start, count, width, strip, scales);
            for (Size k = 0; k < inputs; k += PANEL)
                for (Size j = 0; j < width; j += TILE_ROWS) {
                    float* const at = dw + (n + j) * inputs + k;
                    const Corner corner{least(TILE_ROWS, width - j), least(PANEL, inputs - k), accumulate || start ? at : nullptr, at, inputs};
                    wishes.clear(), corner.expect(wishes);
                    Ints sums[TILE];
                    short_tile<1, STRIP>(strip + j, scratch + k * pairs, pairs, wishes.lines, sums);
                    corner.put([&](Size r, int v) { return mul(to_floats(sums[r * TILE_VECTORS + v]), splat(scales[j + r])); });
                }
        });
    }
}
