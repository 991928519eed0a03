{# For products too small or too thin to fill the chip with tiles, and for phones. The caches do the sharing. #}
{% extends "kernel.cl" %}
{% from "product_gpu.cl" import locate_work_group, locate_pixel, locate_tap, inputs_at, corrected, locate_weights, weights_at with context %}
{% block body %}
{% set across, down, splits = tiling.across, tiling.down, tiling.splits %}
{% set strip, block = tiling.strip, tiling.block %}
{% set inputs = vector_of(factor, quad) %}
{% set factors = vector_of(factor, lanes) %}
{% set steps = op.depth // quad %}
{{ locate_work_group(op, groups_across, groups_down) -}}
  const uint item = get_local_id(0);
  const int split = item / {{ across * down }}, mine = item % {{ across * down }};
  const int first_pixel = group_down * {{ down * strip }} + mine / {{ across }};
  const int filter = (group_across * {{ across }} + mine % {{ across }}) * {{ block * lanes }};
{{ locate_weights(op, "set", "first_col + MIN(filter, %d)" % (op.filters - block * lanes)) -}}
{% for i in range(strip) %}
{{ locate_pixel(op, i, "first_pixel + %d" % (i * down)) -}}
  {{ vector }} {% for j in range(block) %}acc{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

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
{% for i in range(strip) %}
    const {{ inputs }} x{{ i }} = {{ inputs_at(op, i, quad, "in_depth") }};
{% for c in range(quad) if "zero_word" in storage %}
    excess{{ i }} = dot_bytes1(excess{{ i }}, {{ lane("x%d" % i, c, quad) }}, zero_word[0]);
{% endfor %}
{% endfor %}
{% for j in range(block) %}
{% for c in range(quad) %}
    const {{ factors }} w{{ c }}_{{ j }} = in_depth ? {{ weights_at(op, "k", c, j * lanes) }} : ({{ factors }})0;
{% endfor %}
{% for i in range(strip) %}
{% set acc = "acc%d_%d" % (i, j) %}
{% if in_words %}
{% for c in range(quad) %}
    {{ acc }} = dot_bytes{{ lanes }}({{ acc }}, {{ lane("x%d" % i, c, quad) }}, w{{ c }}_{{ j }});
{% endfor %}
{% else %}
{% set products %}{% for c in range(quad) %}{{ " + " if c }}{{ lane("x%d" % i, c, quad) }} * w{{ c }}_{{ j }}{% endfor %}{% endset %}
    {{ acc }} = {{ acc }} + {{ convert(products, factor, scalar, lanes) }};
{% endif %}
{% endfor %}
{% endfor %}
  }
{% if splits > 1 %}
  __local {{ vector }} parts[{{ strip * block }}][{{ splits }}][{{ down * across }}];
{% for i in range(strip) %}
{% for j in range(block) %}
  parts[{{ i * block + j }}][split][mine] = {{ corrected(op, "acc%d_%d" % (i, j), none, "excess%d" % i) }};
{% endfor %}
{% endfor %}
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int i = split; i < {{ strip * block }}; i += {{ splits }}) {
    {{ vector }} total = 0;
    #pragma unroll {{ [splits, 8] | min }}
    for (int part = 0; part < {{ splits }}; ++part) total += parts[i][part][mine];
    const int pixel = first_pixel + i / {{ block }} * {{ down }}, col = first_col + filter + i % {{ block }} * {{ lanes }};
    if (filter < {{ op.filters }} && pixel < {{ op.pixels }}) {{ finish("first_row + pixel", "col", corrected(op, "total", "col")) }}
  }
{% else %}
{% for i in range(strip) %}
{% for j in range(block) %}
{% set col = "first_col + filter + %d" % (j * lanes) %}
  if (filter < {{ op.filters }} && first_pixel + {{ i * down }} < {{ op.pixels }})
    {{ finish("first_row + first_pixel + %d" % (i * down), col, corrected(op, "acc%d_%d" % (i, j), col, "excess%d" % i)) }}
{% endfor %}
{% endfor %}
{% endif %}
{% endblock %}
