{# Two lines of the window are interleaved, so that one dot product takes a tap of each.
   Taps outside read the zero point, whose share of each sum is taken off in `starts`. #}
{% extends "kernel.cl" %}
{% from "grid.cl" import each_vector with context %}
{% from "strips.cl" import locate_strip, finish_strip with context %}
{% block body %}
{% set _, height, width, channels = op.image %}
{% set window = op.window %}
{% set per_row %}
{{ locate_strip(window, strip, strips) -}}
{% for ky in range(window.size[0]) %}
{% set start = "x + (image * %d + top + %d) * %d" % (height, ky * window.dilation[0], width * channels) %}
    __global const {{ storage.x }} *line{{ ky }} =
        {{- " WITHIN(top + %d, %d) ? %s : x_zero" % (ky * window.dilation[0], height, start) if window.leaves(0, height) else " " + start }};
{% endfor %}
{% endset %}
  const {{ vector }} outside = ((int)x_zero[0] & 0xFFFF) | (int)x_zero[0] << 16;
  const short weight_zero = {{ "weights_zero[0]" if "weights_zero" in storage else 0 }};
{% call each_vector(grid, per_row) %}
      const long at = left * {{ channels }} + col;
      {{ vector }} value, {% for output in range(strip) %}acc{{ output }} = {{ load("starts", "col") }}{{ ";" if loop.last else ", " }}{% endfor %}

{% for ky in range(0, window.size[0], 2) %}
      {
{% for tap in range(window.size[1]) %}
        const {{ vector }} w{{ tap }} = widen_char{{ lanes }}(LOAD(short, {{ lanes }}, weights + col + {{ (ky // 2 * window.size[1] + tap) * channels }}), weight_zero);
{% endfor %}
{% for column, readers in columns %}
{% set at = "at + %d" % (column * channels) %}
        value = {{ "!WITHIN(left + %d, %d) ? outside : " % (column, width) if column in guarded }}
{%- if ky + 1 == window.size[0] %}
{{ load("x", at, via="line%d" % ky) }};
{% else %}
widen_{{ storage.x }}{{ lanes }}(interleave{{ lanes }}(
            {%- for line in (ky, ky + 1) %}LOAD(uchar, {{ lanes }}, (__global const uchar *)line{{ line }} + ({{ at }})){{ ", " if loop.first }}{% endfor %}), 0);
{% endif %}
{% for output, tap in readers %}
        acc{{ output }} = dot_pairs{{ lanes }}(acc{{ output }}, value, w{{ tap }});
{% endfor %}
{% endfor %}
      }
{% endfor %}
{{ finish_strip(window, strip) -}}
{% endcall %}
{% endblock %}
