{# Depthwise convolution and pooling. A `row` of the grid is a strip of outputs within one line. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% from "strips.cl" import locate_strip, finish_strip with context %}
{% block body %}
{% set _, height, width, channels = op.image %}
{% set window = op.window %}
{% set index = "int" if grid.work_group else "long" %}
{% call each_vector(grid, locate_strip(window, strip, strips)) %}
{% for output in range(strip) %}
      {{ vector }} acc{{ output }} = {{ neutral(combiner) }};
{% endfor %}
      #pragma unroll {{ unrolled_lines }}
      for (int ky = 0; ky < {{ window.size[0] }}; ++ky) {
        const int iy = top + ky * {{ window.dilation[0] }};
{% if grid.work_group or not window.leaves(0, height) %}
{# A branch would keep a GPU from issuing the loads of several lines together. #}
        const bool inside = {{ "WITHIN(iy, %d)" % height if window.leaves(0, height) else "true" }};
{% else %}
        if (!WITHIN(iy, {{ height }})) continue;
        const bool inside = true;
{% endif %}
{% if grid.work_group %}
        #pragma unroll 1
{% endif %}
        for (int kx = 0; kx < {{ window.size[1] }}; kx += {{ unrolled }}) {
          const int ix = left + kx * {{ window.dilation[1] }};
          const {{ index }} at = ({{ "(int)((uint)" if ring }}(image * {{ height }} + iy){{ " %% %d)" % ring if ring }} * {{ width }} + ix) * {{ channels }} + col;
{% if weighted %}
          const {{ index }} tap = (ky * {{ window.size[1] }} + kx) * {{ channels }} + col;
{% for tap in range(unrolled) %}
          const {{ vector }} w{{ tap }} = {{ load_factor("weights", "tap + %d" % (tap * channels)) }};
{% endfor %}
{% endif %}
          {{ vector }} value;
{% for column, readers in columns %}
          value = inside{{ " && WITHIN(ix + %d, %d)" % (column, width) if column in guarded else "" }}
              ? {{ load_factor("x", "at + %d" % (column * channels)) }} : ({{ vector }})({{ neutral(combiner) }});
{% for output, tap in readers %}
{% if weighted %}
          acc{{ output }} += value * w{{ tap }};
{% else %}
          acc{{ output }} = {{ combine(combiner, "acc%d" % output, "value") }};
{% endif %}
{% endfor %}
{% endfor %}
        }
      }
{{ finish_strip(window, strip) -}}
{% endcall %}
{% endblock %}
