// int8 activations times ternary weights, exactly, with the CPU's byte product.
//
// That wants one unsigned side, so it takes the codes. The sum of the activation row, subtracted at the end, undoes the offset.
#pragma once

namespace {

// A 16-bit lane gains at most 2 x 2 x 128 from four inputs, so 256 inputs reach -32768 and no further.
constexpr Size SHORT_RUN = 256;
constexpr Size TOKEN_BLOCK = 16 * TILE_ROWS;
constexpr Size PANEL_GROUP = 512 / PANEL;
constexpr Size SHARE = SHORT_RUN / 4 * PANEL / 16;  // words

// sums[6][PANEL] += rows[6][from..to) . panel, which is packed [depth / 4][PANEL][4].
NOINLINE void ternary_tile(const int8_t* const* rows, const uint8_t* panel, Size from, Size to, const Wish* wishes, Ints* sums) {
    Ints run[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) run[r][v] = splat_int(0);
    Size k = from;
    do {
        Ints codes[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) codes[v] = load_ints(panel + k * PANEL + v * LANES * 4);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            const Ints x = splat_word(rows[r] + k);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) add_byte_products(run[r][v], codes[v], x);
        }
        prefetch_line(*wishes++);
    } while ((k += 4) < to);
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++)
            sums[r * TILE_VECTORS + v] = add32(sums[r * TILE_VECTORS + v], run_total(run[r][v]));
}

// Returns the products done.
inline Size spin_ternary(const int32_t* zeros, const Wish* wishes, Ints* sums) {
    const int8_t* rows[TILE_ROWS];
    for (int r = 0; r < TILE_ROWS; r++) rows[r] = reinterpret_cast<const int8_t*>(zeros) + r * SHORT_RUN;
    ternary_tile(rows, reinterpret_cast<const uint8_t*>(zeros), 0, SHORT_RUN, wishes, sums);
    return TILE_ROWS * PANEL * SHORT_RUN;
}

}  // namespace

// In bytes. `span` inputs share a scale.
EXPORT Size KERNEL(ternary_size)(Size outputs, Size depth, Size /* span */) { return round_up(outputs, PANEL) * round_up(depth, 4); }

// Packs codes[outputs][depth], or with `transposed` codes[depth][outputs], as [outputs / PANEL][depth / 4][PANEL][4].
EXPORT void KERNEL(pack_ternary)(Size threads, const int8_t* codes, Size outputs, Size depth, Size /* span */, Size transposed, uint8_t* packed) {
    const Size padded = round_up(depth, 4);
    const Size output_step = transposed ? 1 : depth, depth_step = transposed ? outputs : 1;
    parallel_for(threads_for(outputs * depth, threads), outputs, PANEL, [=](Size n) {
        for (Size k = 0; k < depth; k += 4) {
            const int8_t* from = codes + n * output_step + k * depth_step;
            uint8_t* to = packed + n * padded + k * PANEL;
            if (n + PANEL > outputs || k + 4 > depth) {
                for (Size j = 0; j < PANEL; j++)
                    for (Size i = 0; i < 4; i++)
                        to[j * 4 + i] = n + j < outputs && k + i < depth ? from[j * output_step + i * depth_step] : 1;
            } else if (transposed) {
                for (Size j = 0; j < PANEL; j += LANES) {
                    const auto row = [&](Size i) { return widen_bytes(from + i * outputs + j); };
                    store_ints(to + j * 4, or_bits(or_bits(row(0), shift_left<8>(row(1))),
                                                   or_bits(shift_left<16>(row(2)), shift_left<24>(row(3)))));
                }
            } else if (depth % 4 == 0 && k / (4 * LANES) < depth / (4 * LANES)) {
                for (Size j = 0; j < PANEL && k % (4 * LANES) == 0; j += LANES) transpose_words(from + j * depth, depth / 4, to + j * 4, PANEL);
            } else {
                for (Size j = 0; j < PANEL; j++) memcpy(to + j * 4, from + j * depth, 4);
            }
        }
    });
}

// y[tokens][outputs] = onto + the sum over groups of `span` inputs of (q . weights) * scales[token] * output_scales[output][group].
// span is a multiple of 4 that divides depth; output_scales and onto may be null.
EXPORT void KERNEL(ternary_product)(Size threads, const int8_t* q, const float* scales, const uint8_t* packed, const float* output_scales,
                                    Size tokens, Size outputs, Size depth, Size span, const float* onto, float* y) {
    const Size panels = ceil_div(outputs, PANEL), strips = ceil_div(panels, PANEL_GROUP), groups = depth / span;
    const Size jobs = ceil_div(tokens, TOKEN_BLOCK) * strips;
    parallel_for(threads, jobs, 1, [=](Size job) {
        for (Size group = 0; group < groups; group++) {
            const Size start = job / strips * TOKEN_BLOCK, stop = least(tokens, start + TOKEN_BLOCK), strip = job % strips;
            const Size from = group * span, to = from + span;
            const float* const before = group ? y : onto;
            Wishes wishes;
            int32_t row_sums[TOKEN_BLOCK];
            for (Size t = start; t < stop; t++) row_sums[t - start] = sum_of_bytes(q + t * depth + from, span);
            for (Size n = strip * PANEL_GROUP * PANEL; n < least(outputs, (strip + 1) * PANEL_GROUP * PANEL); n += PANEL) {
                // All the block's tokens pass over one short run of the panel while it is in the first cache.
                Ints sums[TOKEN_BLOCK * TILE_VECTORS];
                const Size wide = least(PANEL, outputs - n);
                float column_scales[PANEL] = {};
                for (Size i = 0; i < wide; i++) column_scales[i] = output_scales ? output_scales[(n + i) * groups + group] : 1;
                for (Size k = from; k < to; k += SHORT_RUN)
                    for (Size t = start; t < stop; t += TILE_ROWS) {
                        const Size count = least(TILE_ROWS, stop - t), at = t * outputs + n;
                        const Corner corner{count, wide, before ? before + at : nullptr, y + at, outputs};
                        Ints* const tile = sums + (t - start) * TILE_VECTORS;
                        const int8_t* rows[TILE_ROWS];
                        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                            const Size row = least(t + r, stop - 1);
                            rows[r] = q + row * depth;
                            if (k == from) UNROLL for (int v = 0; v < TILE_VECTORS; v++) tile[r * TILE_VECTORS + v] = splat_int(-row_sums[row - start]);
                        }
                        const bool is_last = k + SHORT_RUN >= to;
                        // A sixteenth of the run that comes next, which after a panel's last is the next panel's first.
                        wishes.clear(), wishes.add(packed + n * depth + least(k + SHORT_RUN, depth) * PANEL + (t - start) / TILE_ROWS * SHARE * 4, SHARE);
                        if (is_last) corner.expect(wishes);
                        ternary_tile(rows, packed + n * depth, k, least(to, k + SHORT_RUN), wishes.lines, tile);
                        if (is_last) corner.put_scaled(tile, scales + t, column_scales);
                    }
            }
        }
    });
}
