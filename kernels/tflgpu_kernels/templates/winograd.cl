{# A work-item takes a chunk of 2×2 tiles. It transforms their 4×4 patches once, and then for each block of
   filters does 16 small matrix products and transforms the results back. All of that stays in its cache. #}
{% extends "kernel.cl" %}
{% block body %}
{% set out_height, out_width = op.window.output %}
{% set inputs = vector_of("float", channel_lanes) %}
{% set channels = channel_vectors * channel_lanes %}
{% macro locate() %}
const int tile = MIN(first_tile + t, {{ tiles - 1 }}), line = (uint)tile / {{ across }}, image = (uint)line / {{ down }};
const int oy = (line - image * {{ down }}) * 2, ox = (tile - line * {{ across }}) * 2;
{%- endmacro %}
  {{ inputs }} patches[16][{{ chunk * channel_vectors + 1 }}];
  {{ vector }} sums[{{ chunk }}][{{ block }}][16];
  const int first_tile = {{ global_id(0) }} * {{ chunk }}, count = MIN({{ chunk }}, {{ tiles }} - first_tile);
  #pragma unroll 1
  for (int t = 0; t < (count + {{ strip - 1 }}) / {{ strip }} * {{ strip }}; ++t) {
    {{ locate() | indent(4) }}
    const int top = oy - {{ op.window.before[0] }}, left = ox - {{ op.window.before[1] }};
    const long at = ((image * {{ op.height }} + top) * {{ op.width }} + left) * {{ op.channels }};
{% for y in range(4) %}
{% for u in range(4) %}
    __global const {{ storage.x }} *pixel{{ y }}{{ u }} = WITHIN(top + {{ y }}, {{ op.height }}) && WITHIN(left + {{ u }}, {{ op.width }}) ? x + (at + {{ (y * op.width + u) * op.channels }}) : zeros;
{% endfor %}
{% endfor %}
    #pragma unroll 1
    for (int v = 0; v < {{ channel_vectors }}; ++v) {
      const long c = MIN(v * {{ channel_lanes }}, {{ op.channels - channel_lanes }});
{% for y in range(4) %}
{% for u in range(4) %}
      const {{ inputs }} d{{ y }}{{ u }} = {{ load("x", "c", channel_lanes, false, via="pixel%d%d" % (y, u)) }};
{% endfor %}
{% for first, sign, second in differences %}
      const {{ inputs }} e{{ y }}{{ loop.index0 }} = d{{ y }}{{ first }} {{ sign }} d{{ y }}{{ second }};
{% endfor %}
{% endfor %}
{% for first, sign, second in differences %}
{% set y = loop.index0 %}
{% for u in range(4) %}
      patches[{{ y * 4 + u }}][t * {{ channel_vectors }} + v] = e{{ first }}{{ u }} {{ sign }} e{{ second }}{{ u }};
{% endfor %}
{% endfor %}
    }
  }
  const int first_block = {{ global_id(1) }} * {{ blocks_per_item }};
  #pragma unroll 1
  for (int block = first_block; block < MIN(first_block + {{ blocks_per_item }}, {{ blocks }}); ++block) {
    #pragma unroll 1
    for (int point = 0; point < 16; ++point) {
      __global const {{ storage.weights }} *matrix = weights + (block * 16 + point) * {{ channels * block * lanes }};
      #pragma unroll 1
      for (int t = 0; t < count; t += {{ strip }}) {
        const float *rows = (const float *)&patches[point][t * {{ channel_vectors }}];
{% for i in range(strip) %}
        {{ vector }} {% for j in range(block) %}acc{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
        #pragma unroll 2
        for (long c = 0; c < {{ channels }}; ++c) {
{% for j in range(block) %}
          const {{ vector }} w{{ j }} = {{ load("weights", "c * %d + %d" % (block * lanes, j * lanes), aligned=true, via="matrix") }};
{% endfor %}
{% for i in range(strip) %}
{% for j in range(block) %}
          acc{{ i }}_{{ j }} += rows[c + {{ i * channels }}] * w{{ j }};
{% endfor %}
{% endfor %}
        }
{% for i in range(strip) %}
{% for j in range(block) %}
        sums[t + {{ i }}][{{ j }}][point] = acc{{ i }}_{{ j }};
{% endfor %}
{% endfor %}
      }
    }
    #pragma unroll 1
    for (int t = 0; t < count; ++t) {
      {{ locate() | indent(6) }}
      const int row = (image * {{ out_height }} + oy) * {{ out_width }} + ox;
      #pragma unroll 1
      for (int j = 0; j < {{ block }}; ++j) {
        const int col = MIN(MAX((block * {{ block }} + j) * {{ lanes }} - {{ -op.filters % lanes }}, 0), {{ op.filters - lanes }});
        const {{ vector }} *m = sums[t][j];
{% for u in range(4) %}
        const {{ vector }} r0{{ u }} = m[{{ u }}] + m[{{ 4 + u }}] + m[{{ 8 + u }}], r1{{ u }} = m[{{ 4 + u }}] - m[{{ 8 + u }}] - m[{{ 12 + u }}];
{% endfor %}
{% for y in range(2) %}
        if (oy + {{ y }} < {{ out_height }}) {
          {{ finish("row + %d" % (y * out_width), "col", "r%d0 + r%d1 + r%d2" % (y, y, y)) }}
          if (ox + 1 < {{ out_width }}) {{ finish("row + %d" % (y * out_width + 1), "col", "r%d1 - r%d2 - r%d3" % (y, y, y)) }}
        }
{% endfor %}
      }
    }
  }
{% endblock %}
