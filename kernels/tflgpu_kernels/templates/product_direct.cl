{# For products too small or too thin to fill the chip with tiles. The caches do the sharing. #}
{% extends "kernel.cl" %}
{% from "product_gpu.cl" import locate_work_group, locate_pixel, locate_tap, inputs_at, corrected, locate_weights, weights_at with context %}
{% block body %}
{% set across, down, splits = tiling.across, tiling.down, tiling.splits %}
{% set strip = tiling.strip %}
{% set inputs = vector_of(factor, quad) %}
{% set factors = vector_of(factor, lanes) %}
{% set steps = op.depth // quad %}
{{ locate_work_group(op, groups_across, groups_down) -}}
  const uint item = get_local_id(0);
  const int split = item / {{ across * down }}, mine = item % {{ across * down }};
  const int first_pixel = group_down * {{ down * strip }} + mine / {{ across }};
  const int filter = (group_across * {{ across }} + mine % {{ across }}) * {{ lanes }};
{{ locate_weights(op, "set", "first_col + MIN(filter, %d)" % (op.filters - lanes)) -}}
{% for i in range(strip) %}
{{ locate_pixel(op, i, "first_pixel + %d" % (i * down)) -}}
  {{ vector }} acc{{ i }} = 0;
{% if "zero_word" in storage %}
  int excess{{ i }} = 0;
{% endif %}
{% endfor %}
  #pragma unroll {{ tiling.unroll }}
  for (int step = 0; step < {{ -(-steps // splits) }}; ++step) {
    const int wanted = (step * {{ splits }} + split) * {{ quad }};
    const bool in_depth = {{ "wanted < %d" % op.depth if steps % splits else "true" }};
    const int k = in_depth ? wanted : 0;
{{ locate_tap(op, "k") -}}
{% for c in range(quad) %}
    const {{ factors }} w{{ c }} = in_depth ? {{ weights_at(op, "k", c) }} : ({{ factors }})0;
{% endfor %}
{% for i in range(strip) %}
    const {{ inputs }} x{{ i }} = {{ inputs_at(op, i, quad, "in_depth") }};
{% if in_words %}
{% for c in range(quad) %}
    acc{{ i }} = dot_bytes{{ lanes }}(acc{{ i }}, {{ lane("x%d" % i, c, quad) }}, w{{ c }});
{% if "zero_word" in storage %}
    excess{{ i }} = dot_bytes1(excess{{ i }}, {{ lane("x%d" % i, c, quad) }}, zero_word[0]);
{% endif %}
{% endfor %}
{% else %}
{% set products %}{% for c in range(quad) %}{{ " + " if c }}{{ lane("x%d" % i, c, quad) }} * w{{ c }}{% endfor %}{% endset %}
    acc{{ i }} = acc{{ i }} + {{ convert(products, factor, scalar, lanes) }};
{% endif %}
{% endfor %}
  }
{% if splits > 1 %}
  __local {{ vector }} parts[{{ strip }}][{{ splits }}][{{ down * across }}];
{% for i in range(strip) %}
  parts[{{ i }}][split][mine] = {{ corrected(op, "acc%d" % i, none, "excess%d" % i) }};
{% endfor %}
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = split; i < {{ strip }}; i += {{ splits }}) {
    {{ vector }} total = 0;
    #pragma unroll
    for (int part = 0; part < {{ splits }}; ++part) total += parts[i][part][mine];
    if (filter < {{ op.filters }} && first_pixel + i * {{ down }} < {{ op.pixels }})
      {{ finish("first_row + first_pixel + i * %d" % down, "first_col + filter", corrected(op, "total", "first_col + filter")) }}
  }
{% else %}
{% for i in range(strip) %}
  if (filter < {{ op.filters }} && first_pixel + {{ i * down }} < {{ op.pixels }})
    {{ finish("first_row + first_pixel + %d" % (i * down), "first_col + filter", corrected(op, "acc%d" % i, "first_col + filter", "excess%d" % i)) }}
{% endfor %}
{% endif %}
{% endblock %}
