{# A work-item rounds a chunk of rows to 16 bits, with a scale for each slab of the depth. It then unpacks
   one slab of a band of columns at a time, and sums register tiles of the two in integers.
   A short of the input pairs with the one that is half a word of weights further on.
   A row's slab that 16 bits cannot hold gets the step size 0, and is summed in float. #}
{% extends "kernel.cl" %}
{% from "packed.cl" import column_start with context %}
{% block body %}
{% set slabs, half_word, I = op.depth // slab, op.per_word // 2, "int%d" % lanes %}
{% set n = [8, op.per_word] | max %}
{% set order %}{% for at in range(0, n, op.per_word) %}{% for k in range(half_word) %}{{ "%x%x" % (at + k, at + k + half_word) }}{% endfor %}{% endfor %}{% endset %}
{% set columns = width * lanes %}
{% macro scales_of(j) -%}
{{ load("scales", column_start("set * %d + first_col + %d" % (op.columns, j * lanes), op.blocks) + " + block") }}
{%- endmacro %}
  short steps[{{ chunk * op.depth }}] __attribute__((aligned(64)));
  int pairs[{{ slab // 2 * columns }}] __attribute__((aligned(64)));
  float step_sizes[{{ slabs }}][{{ chunk }}];
  bool has_floats[{{ slabs }}];
  for (int s = 0; s < {{ slabs }}; ++s) has_floats[s] = false;
  {{ vector }} totals[{{ chunk }}][{{ width }}];
  const int set = {{ global_id(2) if op.batch > 1 else 0 }}, first = {{ global_id(1) }} * {{ chunk }};
  const int first_row = set * {{ op.rows }} + first, count = MIN({{ chunk }}, {{ op.rows }} - first);
  #pragma unroll 1
  for (int p = 0; p < (count + {{ strip - 1 }}) / {{ strip }} * {{ strip }}; ++p) {
    #pragma unroll 1
    for (int s = 0; s < {{ slabs }}; ++s) {
      __global const {{ storage.x }} *inputs = x + (long)(first_row + MIN(p, count - 1)) * {{ op.depth }} + s * {{ slab }};
      // As integers, magnitudes keep their order and a NaN is the largest. The least is 2^-100.
      int{{ n }} peaks = 27 << 23;
      for (int k = 0; k < {{ slab }}; k += {{ n }}) {
        const int{{ n }} magnitudes = as_int{{ n }}({{ load("x", "k", n, false, via="inputs") }}) & 0x7FFFFFFF;
        peaks = MAX(peaks, magnitudes);
      }
      const int8 eight = {{ "MAX(peaks.lo, peaks.hi)" if n == 16 else "peaks" }};
      const int4 four = MAX(eight.lo, eight.hi);
      const int2 two = MAX(four.lo, four.hi);
      const int top = MAX(two.lo, two.hi);
      // The peak is an outlier if it is 2^6 times those of half the lanes. Zeros lose nothing by it.
      const int8 dwarfed = (eight > 27 << 23) & (eight < top - (6 << 23));
      const int4 halves = dwarfed.lo + dwarfed.hi;
      const bool in_float = halves.x + halves.y + halves.z + halves.w <= -4 || top >= 255 << 23;
      const float peak = as_float(top), inverse = 32767 / peak;
      step_sizes[s][p] = in_float ? 0 : peak * (1.0f / 32767);
      has_floats[s] |= in_float;
      // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
      for (int k = 0; k < {{ slab }}; k += {{ n }})
        *(short{{ n }} *)(steps + (s * {{ chunk }} + p) * {{ slab }} + k) =
            CONVERT(short{{ n }}, as_int{{ n }}({{ load("x", "k", n, false, via="inputs") }} * inverse + 12582912.0f)).s{{ order }};
    }
  }
  const int first_band = {{ global_id(0) }} * {{ bands_per_item }};
  #pragma unroll 1
  for (int band = first_band; band < MIN(first_band + {{ bands_per_item }}, {{ bands }}); ++band) {
    const int first_col = MIN(band * {{ columns }}, {{ op.columns - columns }});
    for (int p = 0; p < {{ chunk }}; ++p)
      for (int j = 0; j < {{ width }}; ++j) totals[p][j] = 0;
    #pragma unroll 1
    for (int s = 0; s < {{ slabs }}; ++s) {
      const int block = s / {{ op.block // slab }} * {{ panel }};
      #pragma unroll 1
      for (int c = 0; c < {{ columns }}; c += 8) {
{% set column = "set * %d + first_col + c" % op.columns %}
        __global const int *words = weights + {{ column_start(column, op.words) }} + s * {{ slab // op.per_word * panel }};
{% if op.has_zero_points %}
        const short16 zero = CONVERT(short8, {{ load("zero_points", column_start(column, op.blocks) + " + block", 8) }}).s0011223344556677;
{% endif %}
        for (int word = 0; word < {{ slab // op.per_word }}; ++word) {
          const short16 fields = as_short16(LOAD_ALIGNED(int, 8, words + word * {{ panel }}));
          PREFETCH(words + (word + {{ slab // op.per_word }}) * {{ panel }});
{% for k in range(half_word) %}
          *(int8 *)(pairs + (word * {{ half_word }} + {{ k }}) * {{ columns }} + c) =
              as_int8((fields << (short){{ 16 - (k + 1) * op.bits }} >> (short){{ 16 - op.bits }}){{ " - zero" if op.has_zero_points }});
{% endfor %}
        }
      }
      #pragma unroll 1
      for (int p = 0; p < count; p += {{ strip }}) {
        const short *rows = steps + (s * {{ chunk }} + p) * {{ slab }};
{% for i in range(strip) %}
        {{ I }} {% for j in range(width) %}acc{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
        #pragma unroll 1
        for (long k = 0; k < {{ slab // 2 }}; ++k) {
{% for j in range(width) %}
          const {{ I }} w{{ j }} = *({{ I }} *)(pairs + k * {{ columns }} + {{ j * lanes }});
{% endfor %}
{% for i in range(strip) %}
          const {{ I }} x{{ i }} = as_int(*(const short2 *)(rows + 2 * k + {{ i * slab }}));
{% for j in range(width) %}
          acc{{ i }}_{{ j }} = dot_pairs{{ lanes }}(acc{{ i }}_{{ j }}, x{{ i }}, w{{ j }});
{% endfor %}
{% endfor %}
        }
{% for j in range(width) %}
        const {{ vector }} scale{{ j }} = {{ scales_of(j) }};
{% for i in range(strip) %}
        totals[p + {{ i }}][{{ j }}] += CONVERT({{ vector }}, acc{{ i }}_{{ j }}) * scale{{ j }} * step_sizes[s][p + {{ i }}];
{% endfor %}
{% endfor %}
      }
      #pragma unroll 1
      for (int p = 0; has_floats[s] && p < count; ++p) {
        if (step_sizes[s][p] != 0) continue;
        __global const {{ storage.x }} *inputs = x + (long)(first_row + p) * {{ op.depth }} + s * {{ slab }};
        {{ vector }} {% for j in range(width) %}sum{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

        #pragma unroll 1
        for (int k = 0; k < {{ slab // 2 }}; ++k) {
          const int at = k + k / {{ half_word }} * {{ half_word }};
          const float low = {{ load("x", "at", 1, via="inputs") }}, high = {{ load("x", "at + %d" % half_word, 1, via="inputs") }};
{% for j in range(width) %}
          const {{ I }} w{{ j }} = *({{ I }} *)(pairs + k * {{ columns }} + {{ j * lanes }});
          sum{{ j }} += low * CONVERT({{ vector }}, w{{ j }} << 16 >> 16) + high * CONVERT({{ vector }}, w{{ j }} >> 16);
{% endfor %}
        }
{% for j in range(width) %}
        totals[p][{{ j }}] += sum{{ j }} * {{ scales_of(j) }};
{% endfor %}
      }
    }
    #pragma unroll 1
    for (int j = (band * {{ columns }} - first_col) / {{ lanes }}; j < {{ width }}; ++j) {
      #pragma unroll 1
      for (int p = 0; p < count; ++p) {{ finish("first_row + p", "first_col + j * %d" % lanes, "totals[p][j]") }}
    }
  }
{% endblock %}
