{# A work-item takes a tile of queries through all the keys, a block at a time. It packs the block's keys
   and values on its stack. Then each strip of queries gets its scores, their weights and their share of the
   sums, all from register tiles. If the lanes do not divide the keys, the first two vectors overlap. #}
{% extends "kernel.cl" %}
{% from "attention.cl" import strided, logit, weight with context %}
{% block body %}
{% set scores = vector_of("float", key_lanes) %}
{% set spare = -keys % key_lanes %}
{% set key_step, depth_step = strides[1] %}
{% set value_step, width_step = strides[2] %}
{% set padded = vectors + -vectors % value_panel %}
{# Sets `target`, for each `i` below `count`, to the vector that starts at `at + i * down`. #}
{% macro pack(target, pointer, count, down, size, across) %}
{% set kind = vector_of("float", size) %}
{% if across != 1 and down == 1 and count == size > 1 %}
{# Each round of taking even and odd lanes rotates the bits of an element's position by one. #}
{% for i in range(size) %}
        const {{ kind }} t0_{{ i }} = {{ strided(pointer, "at + %d" % (i * across), 1, size) }};
{% endfor %}
{% for round in range(1, size.bit_length()) %}
{% for i in range(size) %}
{% set first, half = i * 2 % size, "even" if i * 2 < size else "odd" %}
        const {{ kind }} t{{ round }}_{{ i }} = ({{ kind }})(t{{ round - 1 }}_{{ first }}.{{ half }}, t{{ round - 1 }}_{{ first + 1 }}.{{ half }});
{% endfor %}
{% endfor %}
{% for i in range(size) %}
        {{ target % i }} = t{{ size.bit_length() - 1 }}_{{ i }};
{% endfor %}
{% else %}
        for (int i = 0; i < {{ count }}; ++i) {{ target % "i" }} = {{ strided(pointer, "at + i * %d" % down, across, size) }};
{% endif %}
{% endmacro %}
{# Combines the lanes of `whole` into the float `result`. #}
{% macro fold(result, whole, combiner) %}
        const {{ scores }} {{ result }}{{ key_lanes if key_lanes > 1 }} = {{ whole }};
{% for size in (8, 4, 2, 1) if size < key_lanes %}
{% set wider = result ~ size * 2 %}
        const {{ vector_of("float", size) }} {{ result }}{{ size if size > 1 }} = {{ combine(combiner, wider ~ ".lo", wider ~ ".hi", size) }};
{% endfor %}
{% endmacro %}
  const int set = {{ global_id(1) }}, first_query = {{ global_id(0) }} * {{ tile }};
  const int live = MIN({{ tile }}, {{ queries }} - first_query);
  float packed_q[{{ tile }}][{{ depth }}], peaks[{{ tile }}];
  {{ scores }} packed_k[{{ block // key_panel }}][{{ depth }}][{{ key_panel }}], totals[{{ tile }}];
  {{ vector }} packed_v[{{ block * key_lanes }}][{{ padded }}], sums[{{ tile }}][{{ padded }}];
  union { {{ scores }} vectors[{{ block }}]; float each[{{ block * key_lanes }}]; } weights[{{ strip }}];

  #pragma unroll 1
  for (int i = 0; i < {{ tile }}; ++i) {
    const int query = first_query + MIN(i, live - 1), at = {{ starts[0] }};
    for (int d = 0; d < {{ depth }}; ++d) packed_q[i][d] = {{ load("q", "at + d * %d" % strides[0], 1) }} * {{ scale }};
    for (int j = 0; j < {{ padded }}; ++j) sums[i][j] = 0;
    peaks[i] = -FLT_MAX;
    totals[i] = 0;
  }

  #pragma unroll 1
  for (int first = 0; first < {{ key_vectors }}; first += {{ block }}) {
    const int count = MIN({{ block }}, {{ key_vectors }} - first), panels = (count + {{ key_panel - 1 }}) / {{ key_panel }};
    #pragma unroll 1
    for (uint j = 0; j < panels * {{ key_panel }}; ++j) {
      const int key = MAX((first + MIN((int)j, count - 1)) * {{ key_lanes }} - {{ spare }}, 0);
      #pragma unroll 1
      for (int next = 0; next < {{ depth }}; next += {{ depth_lanes }}) {
        const int d = MIN(next, {{ depth - depth_lanes }});
        const long at = {{ starts[1] }} + key * {{ key_step }} + d * {{ depth_step }};
{{ pack("packed_k[j / %d][d + %%s][j %%%% %d]" % (key_panel, key_panel), "k", depth_lanes, depth_step, key_lanes, key_step) }}      }
      #pragma unroll 1
      for (int w = 0; w < {{ padded }}; ++w) {
        const long at = {{ starts[2] }} + key * {{ value_step }} + MIN(w * {{ lanes }}, {{ width - lanes }}) * {{ width_step }};
{{ pack("packed_v[j * %d + %%s][w]" % key_lanes, "v", key_lanes, value_step, lanes, width_step) }}      }
    }
{% if spare %}
    // A key that is there twice has no weight, but that would not cancel an infinite value.
    for (int key = {{ key_lanes - spare }}; first == 0 && key < {{ key_lanes }}; ++key) {
      for (int w = 0; w < {{ padded }}; ++w) packed_v[key][w] = 0;
    }
{% endif %}

    #pragma unroll 1
    for (long top = 0; top < live; top += {{ strip }}) {
      #pragma unroll 1
      for (long panel = 0; panel < panels; ++panel) {
{% for i in range(strip) %}
        {{ scores }} {% for j in range(key_panel) %}acc{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
        #pragma unroll 2
        for (long d = 0; d < {{ depth }}; ++d) {
{% for i in range(strip) %}
{% for j in range(key_panel) %}
          acc{{ i }}_{{ j }} += packed_q[top + {{ i }}][d] * packed_k[panel][d][{{ j }}];
{% endfor %}
{% endfor %}
        }
{% for i in range(strip) %}
{% for j in range(key_panel) %}
        weights[{{ i }}].vectors[panel * {{ key_panel }} + {{ j }}] = acc{{ i }}_{{ j }};
{% endfor %}
{% endfor %}
      }

      // All the maxima come first, so that no exponential waits for one.
      float fades[{{ strip }}];
      #pragma unroll 1
      for (int i = 0; i < {{ strip }}; ++i) {
        const int query = first_query + MIN((int)top + i, live - 1), row = {{ row_of_query }};
        {{ scores }} highest = peaks[top + i];
        for (int j = 0; j < count; ++j) {
          const int col = MAX((first + j) * {{ key_lanes }} - {{ spare }}, 0);
          const {{ scores }} head = weights[i].vectors[j];
{{ logit(10) }}
          weights[i].vectors[j] = logit;
          highest = MAX(logit, highest);
        }
{% if spare %}
        const int{{ key_lanes }} twice = (int{{ key_lanes }})({{ ([0] * (key_lanes - spare) + [-1] * spare) | join(", ") }});
        if (first == 0) weights[i].vectors[0] = twice ? ({{ scores }})(-INFINITY) : weights[i].vectors[0];
{% endif %}
{{ fold("peak", "highest", "max") }}        fades[i] = EXP_FLUSHED(peaks[top + i] - peak);
        peaks[top + i] = peak;
      }
      #pragma unroll 1
      for (int i = 0; i < {{ strip }}; ++i) {
        const int query = first_query + MIN((int)top + i, live - 1), row = {{ row_of_query }};
        const float peak = peaks[top + i];
        {{ scores }} total = totals[top + i] * fades[i];
        #pragma unroll 1
        for (int j = 0; j < count; ++j) {
          const int col = MAX((first + j) * {{ key_lanes }} - {{ spare }}, 0);
          const {{ scores }} head = EXP_FLUSHED(weights[i].vectors[j] - peak);
{{ weight(10) }}
          weights[i].vectors[j] = weight;
          total += head;
        }
        totals[top + i] = total;
      }

      #pragma unroll 1
      for (long w = 0; w < {{ padded }}; w += {{ value_panel }}) {
{% for i in range(strip) %}
        {{ vector }} {% for j in range(value_panel) %}acc{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
        #pragma unroll 2
        for (long key = 0; key < count * {{ key_lanes }}; ++key) {
{% for i in range(strip) %}
{% for j in range(value_panel) %}
          acc{{ i }}_{{ j }} += weights[{{ i }}].each[key] * packed_v[key][w + {{ j }}];
{% endfor %}
{% endfor %}
        }
{% for i in range(strip) %}
{% for j in range(value_panel) %}
        sums[top + {{ i }}][w + {{ j }}] = sums[top + {{ i }}][w + {{ j }}] * fades[{{ i }}] + acc{{ i }}_{{ j }};
{% endfor %}
{% endfor %}
      }
    }
  }

  #pragma unroll 1
  for (int i = 0; i < live; ++i) {
        const int query = first_query + i, row = {{ row_of_query }};
{{ fold("total", "totals[i]", "add") }}        const float share = 1 / total;
        #pragma unroll 1
        for (int w = 0; w < {{ vectors }}; ++w) {{ finish("row", "MIN(w * %d, %d)" % (lanes, width - lanes), "sums[i][w] * share") }}
  }
{% endblock %}
