// A convolution over time and frequency. A row is [bands, channels]. A thread makes one quad of channels for SPAN
// neighbouring bands, which share each load of the weights.

#include parts/rows
#include parts/functions
#include parts/multiply

// A source of one channel is read value by value, and any other in quads. A band has IN_LOADS of those.
@bind var<storage, read> source: array<$INPUT>;
@bind var<storage, read> kernel_and_bias: array<vec4f>;
@bind var<storage, read_write> out: array<vec4f>;

// Padding is loaded too, from the first place, since a branch would make each load wait for the last.
fn load_input(row: i32, band: i32, load: u32) -> $INPUT {
    let is_inside = 0 <= band && band < i32(IN_BANDS);
    let at = u32(row * i32(IN_BANDS) + band) * IN_LOADS + load;
    return select($INPUT(), source[select(0u, at, is_inside)], is_inside);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = table.first + group.y;
    let quad = (group.x * THREADS + thread) % QUADS;
    let first_band = (group.x * THREADS + thread) / QUADS * SPAN;
    if is_spare(row) || first_band >= BANDS {
        return;
    }
#for b in SPAN
    var sum$b = kernel_and_bias[FIRST_BIAS + quad];
#endfor
    for (var time_tap = 0u; time_tap < TAPS; time_tap++) {
        let in_row = table.rows[row].$MIDDLE + (i32(time_tap) - i32(TAPS / 2u)) * i32(DILATION);
        if in_row < table.rows[row].$START || in_row >= table.rows[row].$END {
            continue;
        }
        for (var band_tap = 0u; band_tap < BAND_TAPS; band_tap++) {
            let tap = time_tap * BAND_TAPS + band_tap;
#for b in SPAN
            let band$b = i32((first_band + ${b}u) * BAND_STRIDE + band_tap) - i32(BAND_TAPS / 2u);
#endfor
#if MIXES_CHANNELS
            for (var load = 0u; load < IN_LOADS; load++) {
                let at = 4u * (tap * IN_LOADS + load) * QUADS + quad;
                let weights = mat4x4f(
#for i in 4
                    kernel_and_bias[at + ${i}u * QUADS],
#endfor
                );
#for b in SPAN
                sum$b = add_products(sum$b, load_input(in_row, band$b, load), weights);
#endfor
            }
#else
            let weights = kernel_and_bias[tap * QUADS + quad];
#for b in SPAN
            sum$b = fma(vec4f(load_input(in_row, band$b, quad % IN_LOADS)), weights, sum$b);
#endfor
#endif
        }
    }
#for b in SPAN
#if ACTIVATION
    sum$b = apply_$ACTIVATION(sum$b);
#endif
    out[(row * BANDS + first_band + ${b}u) * QUADS + quad] = sum$b;
#endfor
}
