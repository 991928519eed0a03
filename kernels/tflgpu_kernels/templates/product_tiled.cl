{# Two stages of local memory: while one is multiplied, the next is fetched into registers.
   A work-item's outputs are 4×4 blocks spread across the tile, so that local reads do not conflict.
   In half arithmetic only the sums of one stage are halves.
   If 4 does not divide the filters, the last vector moves back to end with them, and stores its own lanes. #}
{% extends "kernel.cl" %}
{% from "product_gpu.cl" import locate_work_group, locate_pixel, locate_tap, inputs_at, corrected, locate_weights, weights_at with context %}
{% block body %}
{% set factors = factor + "4" %}
{% set sums = "acc" if factor == scalar else "part" %}
{% set items = tiling.work_group %}
{% set across = tiling.filters // tiling.item_filters %}
{% set down = tiling.pixels // tiling.item_pixels %}
{% set quads, vectors = tiling.step // 4, tiling.filters // 4 %}
{% set x_fetches = -(-tiling.pixels * quads // items) %}
{% set w_fetches = -(-tiling.step * vectors // items) %}
{% set row_blocks, col_blocks = tiling.item_pixels // 4, tiling.item_filters // 4 %}
{% set stages = -(-op.depth // tiling.step) %}
  __local {{ factors }} x_tile[2][{{ tiling.step }}][{{ tiling.pixels // 4 + 1 }}];
  __local {{ factors }} w_tile[2][{{ tiling.step }}][{{ vectors }}];
{{ locate_work_group(op, groups_across, groups_down) -}}
  const uint item = get_local_id(0);
  const int x_k = item % {{ quads }} * 4, x_pixel = item / {{ quads }};
  const int w_k = item / {{ vectors }}, w_vector = item % {{ vectors }};
  const int my_across = item % {{ across }}, my_down = item / {{ across }};
{{ locate_weights(op, "set", "first_col + MIN(group_across * %d + w_vector * 4, %d)" % (tiling.filters, op.filters - 4)) -}}
{% for i in range(x_fetches) %}
{{ locate_pixel(op, i, "group_down * %d + x_pixel + %d" % (tiling.pixels, i * items // quads)) -}}
  {{ factors }} x_next{{ i }};
{% endfor %}
{% for i in range(w_fetches) %}
  {{ factors }} w_next{{ i }};
{% endfor %}
{% macro zeros(type, stem) %}
{% for i in range(tiling.item_pixels) %}
  {{ type }} {% for j in range(col_blocks) %}{{ stem }}{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endmacro %}
{{ zeros(scalar + "4", "acc") -}}
{% for i in range(tiling.item_pixels) if "zero_word" in storage %}
  int excess{{ i }} = 0;
{% endfor %}

{% macro fetch(stage) %}
    const int k = {{ stage }} * {{ tiling.step }} + x_k;
{{ locate_tap(op, "k") -}}
{% for i in range(x_fetches) %}
    x_next{{ i }} = {{ inputs_at(op, i, 4, "k < %d" % op.depth) }};
{% endfor %}
{% for i in range(w_fetches) %}
{% set k = "(%s * %d + w_k + %d)" % (stage, tiling.step, i * items // vectors) %}
    w_next{{ i }} = {{ k }} < {{ op.depth }} ? {{ weights_at(op, k, width=4) }} : ({{ factors }})0;
{% endfor %}
{% endmacro %}
  {
{{ fetch("0") -}}
  }
  #pragma unroll 1
  for (int stage = 0; stage < {{ stages }}; ++stage) {
    const int side = stage & 1;
{% for i in range(x_fetches) %}
    {{ "if (x_pixel + %d < %d) " % (i * items // quads, tiling.pixels) if tiling.pixels * quads % items else "" }}{
{% for c in range(4) %}
      ((__local {{ factor }} *)x_tile[side][x_k + {{ c }}])[x_pixel + {{ i * items // quads }}] = x_next{{ i }}.s{{ c }};
{% endfor %}
    }
{% endfor %}
{% for i in range(w_fetches) %}
    {{ "if (w_k + %d < %d) " % (i * items // vectors, tiling.step) if tiling.step * vectors % items else "" -}}
    w_tile[side][w_k + {{ i * items // vectors }}][w_vector] = w_next{{ i }};
{% endfor %}
    barrier(CLK_LOCAL_MEM_FENCE);
{{ fetch("(stage + 1)") -}}
{% if sums != "acc" %}
{{ zeros(factors, sums) -}}
{% endif %}
    #pragma unroll
    for (int c = 0; c < {{ tiling.step }}; ++c) {
{% for j in range(col_blocks) %}
      const {{ factors }} w{{ j }} = w_tile[side][c][my_across + {{ j * across }}];
{% endfor %}
{% for b in range(row_blocks) %}
      const {{ factors }} x{{ b }} = x_tile[side][c][my_down + {{ b * down }}];
{% for i in range(4) %}
{% for j in range(col_blocks) %}
{% if in_words %}
      acc{{ b * 4 + i }}_{{ j }} = dot_bytes4(acc{{ b * 4 + i }}_{{ j }}, x{{ b }}.s{{ i }}, w{{ j }});
{% else %}
      {{ sums }}{{ b * 4 + i }}_{{ j }} += x{{ b }}.s{{ i }} * w{{ j }};
{% endif %}
{% endfor %}
{% if "zero_word" in storage %}
      excess{{ b * 4 + i }} = dot_bytes1(excess{{ b * 4 + i }}, x{{ b }}.s{{ i }}, zero_word[0]);
{% endif %}
{% endfor %}
{% endfor %}
    }
{% for i in range(tiling.item_pixels) if sums != "acc" %}
{% for j in range(col_blocks) %}
    acc{{ i }}_{{ j }} += {{ convert("part%d_%d" % (i, j), factor, scalar, 4) }};
{% endfor %}
{% endfor %}
  }

  const int first_pixel = group_down * {{ tiling.pixels }} + my_down * 4;
  const int first_filter = group_across * {{ tiling.filters }} + my_across * 4;
{% for i in range(tiling.item_pixels) %}
{% for j in range(col_blocks) %}
{% set pixel = "first_pixel + %d" % (i // 4 * down * 4 + i % 4) %}
{% set filter = "first_filter + %d" % (j * across * 4) %}
{% for part in range(4 // lanes) %}
{% set col = filter if lanes == 4 else "MIN(%s, %d) + %d" % (filter, op.filters - 4, part) %}
{% set sum = "acc%d_%d%s" % (i, j, "" if lanes == 4 else ".s%d" % part) %}
  if ({{ pixel }} < {{ op.pixels }} && {{ filter }} < {{ op.filters }}{{ " && %s >= %s" % (col, filter) if lanes < 4 }})
    {{ finish("first_row + " + pixel, "first_col + " + col, corrected(op, sum, "first_col + " + col, "excess%d" % i)) }}
{% endfor %}
{% endfor %}
{% endfor %}
{% endblock %}
