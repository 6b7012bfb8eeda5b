// Stores a chain's results: as one vector, unless the row's width is no multiple of RESULTS.

#include parts/epilogue
#if CACHE_BLOCKS
#include parts/slots
#endif

#if WIDTH
@bind var<storage, read_write> out: array<$PACK>;
#endif
#if CACHE_WIDTH
@bind var<storage, read_write> cache: array<$STORED>;

fn write_cache(slot: u32, quad: u32, x: vec4f) {
#if CACHE_BLOCKS
    let at = place_in_blocks(slot, quad, CACHE_WIDTH / 4u);
#else
    let at = slot * (CACHE_WIDTH / 4u) + quad;
#endif
#if COMPACT
    cache[at] = vec2u(pack2x16float(x.xy), pack2x16float(x.zw));
#else
    cache[at] = x;
#endif
}
#endif

fn write_results(place: Place, column: u32, x: vec4f) {
    if place.row >= table.stop || column >= COLUMNS {
        return;
    }
    let first = first_result(column);
#if CACHE_WIDTH
    if first >= WIDTH {
        write_cache(place.slot, (first - WIDTH) / 4u, x);
        return;
    }
#endif
#if IS_RAGGED
#for i in RESULTS
    if first + ${i}u < WIDTH {
        out[place.row * WIDTH + first + ${i}u] = x[$i];
    }
#endfor
#else
#if WIDTH
    out[(place.row * WIDTH + first) / RESULTS] = x.$PARTS;
#endif
#endif
}
