{# What the templates share whose `row` is a strip of a window's outputs within one line. #}

{% macro locate_strip(window, strip, strips) %}
{% set out_height, out_width = window.output %}
    const int line = (uint)row / {{ strips }};
    const int image = (uint)line / {{ out_height }};
    const int first = (row - line * {{ strips }}) * {{ strip }};
    const int ox = MIN(first, {{ out_width - strip }});
    const int top = (line - image * {{ out_height }}) * {{ window.stride[0] }} - {{ window.before[0] }};
    const int left = ox * {{ window.stride[1] }} - {{ window.before[1] }};
{% endmacro %}

{% macro finish_strip(window, strip) %}
{% for output in range(strip) %}
      {{ "if (ox == first) " if output < -window.output[1] % strip else "" -}}
      {{ finish("line * %d + ox + %d" % (window.output[1], output), "col", "acc%d" % output) }}
{% endfor %}
{% endmacro %}
