{# `splits` work-items share a row. Each keeps a running maximum and a sum relative to it, so one tree joins both. #}
{% extends "kernel.cl" %}
{% block body %}
{% set each = "for (int col = split * %d; active && col < %d; col += %d)" % (lanes, op.extent, splits * lanes) %}
{% set term = load("x", "row * %d + col" % op.extent) %}
  const uint item = get_local_id(0);
  const int row = GROUP_ID({{ local_size[0] }}) * {{ local_size[0] // splits }} + item / {{ splits }}, split = item % {{ splits }};
  const bool active = row < {{ op.rows }};
  __local float peaks[{{ local_size[0] }}], sums[{{ local_size[0] }}];
  float peak = -FLT_MAX, sum = 0;
  {{ each }} {
    const {{ vector }} value = {{ term }};
    const float before = peak;
{% for index in range(lanes) %}
    peak = MAX(peak, {{ lane("value", index, lanes) }});
{% endfor %}
    const {{ vector }} weights = EXP(value - peak);
    sum = sum * EXP(before - peak){% for index in range(lanes) %} + {{ lane("weights", index, lanes) }}{% endfor %};
  }
  peaks[item] = peak;
  sums[item] = sum;
{% for level in range(1, splits.bit_length()) %}
{% set other = "item + %d" % (splits // 2 ** level) %}
  barrier(CLK_LOCAL_MEM_FENCE);
  if (split < {{ splits // 2 ** level }}) {
    const float mine = peaks[item], theirs = peaks[{{ other }}], both = MAX(mine, theirs);
    sums[item] = sums[item] * EXP(mine - both) + sums[{{ other }}] * EXP(theirs - both);
    peaks[item] = both;
  }
{% endfor %}
  barrier(CLK_LOCAL_MEM_FENCE);
  const float top = peaks[item - split], scale = 1 / sums[item - split];
  {{ each }} {{ finish("row", "col", "EXP(%s - top) * scale" % term) }}
{% endblock %}
