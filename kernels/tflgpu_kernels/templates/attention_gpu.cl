{# A work-group takes a tile of queries through all the keys, a block at a time. A block's keys and then its
   values pass through one local tile. The work-items of a line share queries, and split first the keys and
   then the width among them. #}
{% extends "kernel.cl" %}
{% from "attention.cl" import strided, logit, weight with context %}
{% block body %}
{% set deep, wide = depth // lanes, width // lanes %}
{% set owned = (wide + tile.across - 1) // tile.across %}
{% set each_query = "_Pragma(\"unroll\") for (int i = 0; i < %d; ++i)" % tile.queries %}
{% set each_key = "_Pragma(\"unroll\") for (int j = 0; j < %d; ++j)" % tile.keys %}
{% set each_vector = "_Pragma(\"unroll\") for (int j = 0; j < %d; ++j)" % owned %}
{# Neighbouring work-items read neighbouring addresses. #}
{% macro fetch(pointer, start, steps, count) %}
    for (uint i = item; i < {{ tile.block * count }}; i += {{ local_size[0] }}) {
{% if steps[1] == 1 %}
      const int key = i / {{ count }}, part = i % {{ count }};
{% else %}
      const int key = i % {{ tile.block }}, part = i / {{ tile.block }};
{% endif %}
      const int at = {{ start }} + MIN(first + key, {{ keys - 1 }}) * {{ steps[0] }} + part * {{ lanes * steps[1] }};
      const {{ vector }} fetched = {{ strided(pointer, "at", steps[1], lanes) }};
      block[key][part] = first + key < {{ keys }} ? fetched : ({{ vector }})0;
    }
{% endmacro %}
  const uint item = get_local_id(0);
  const int set = GROUP_ID({{ local_size[0] }}) / {{ tiles }}, first_query = GROUP_ID({{ local_size[0] }}) % {{ tiles }} * {{ tile.height }};
  const int top = item / {{ tile.across }} * {{ tile.queries }}, x = item % {{ tile.across }};
  // Odd pitches spread a column over the banks.
  __local {{ vector }} tile_q[{{ tile.height }}][{{ deep // 2 * 2 + 1 }}], block[{{ tile.block }}][{{ [deep, wide] | max // 2 * 2 + 1 }}];
  __local float weights[{{ tile.height }}][{{ tile.block + 1 }}], parts[{{ tile.height }}][{{ tile.across }}];
  float peaks[{{ tile.queries }}], totals[{{ tile.queries }}];
  {{ vector }} sums[{{ tile.queries }}][{{ owned }}];

  for (uint i = item; i < {{ tile.height * deep }}; i += {{ local_size[0] }}) {
    const int query = MIN(first_query + (int)(i / {{ deep }}), {{ queries - 1 }});
    const int at = {{ starts[0] }} + (int)(i % {{ deep }}) * {{ lanes * strides[0] }};
    tile_q[i / {{ deep }}][i % {{ deep }}] = {{ strided("q", "at", strides[0], lanes) }} * {{ scale }};
  }
  {{ each_query }} {
    peaks[i] = -FLT_MAX;
    totals[i] = 0;
    {{ each_vector }} sums[i][j] = 0;
  }

  #pragma unroll 1
  for (int first = 0; first < {{ keys }}; first += {{ tile.block }}) {
{{ fetch("k", starts[1], strides[1], deep) }}    barrier(CLK_LOCAL_MEM_FENCE);
    float scores[{{ tile.queries }}][{{ tile.keys }}];
    {{ each_query }} {{ each_key }} scores[i][j] = 0;
    #pragma unroll 2
    for (int d = 0; d < {{ deep }}; ++d) {
      {{ each_query }} {{ each_key }} {
        const {{ vector }} left = tile_q[top + i][d], right = block[x + j * {{ tile.across }}][d];
{% for index in range(lanes) %}
        scores[i][j] += {{ lane("left", index, lanes) }} * {{ lane("right", index, lanes) }};
{% endfor %}
      }
    }
    {{ each_query }} {
      const int query = MIN(first_query + top + i, {{ queries - 1 }}), row = {{ row_of_query }};
      float highest = peaks[i];
      {{ each_key }} {
        const int key = first + x + j * {{ tile.across }}, col = MIN(key, {{ keys - 1 }});
        const float head = scores[i][j];
{{ logit(8) }}
        scores[i][j] = key < {{ keys }} ? logit : -INFINITY;
        highest = MAX(scores[i][j], highest);
      }
      parts[top + i][x] = highest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

{{ fetch("v", starts[2], strides[2], wide) }}    {{ each_query }} {
      const int query = MIN(first_query + top + i, {{ queries - 1 }}), row = {{ row_of_query }};
      float peak = peaks[i];
      #pragma unroll 4
      for (int other = 0; other < {{ tile.across }}; ++other) peak = MAX(parts[top + i][other], peak);
      const float fade = EXP(peaks[i] - peak);
      peaks[i] = peak;
      totals[i] *= fade;
      {{ each_vector }} sums[i][j] *= fade;
      {{ each_key }} {
        const int col = MIN(first + x + j * {{ tile.across }}, {{ keys - 1 }});
        const float head = EXP(scores[i][j] - peak);
{{ weight(8) }}
        weights[top + i][x + j * {{ tile.across }}] = weight;
        totals[i] += head;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll 4
    for (int key = 0; key < {{ tile.block }}; ++key) {
      {{ each_vector }} {
        const {{ vector }} value = block[key][MIN(x + j * {{ tile.across }}, {{ wide - 1 }})];
        {{ each_query }} sums[i][j] += weights[top + i][key] * value;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  {{ each_query }} parts[top + i][x] = totals[i];
  barrier(CLK_LOCAL_MEM_FENCE);
  {{ each_query }} {
    const int query = first_query + top + i;
    float total = 0;
    for (int other = 0; other < {{ tile.across }}; ++other) total += parts[top + i][other];
    {{ each_vector }} {
      const int col = (x + j * {{ tile.across }}) * {{ lanes }};
      if (query < {{ queries }} && col < {{ width }}) {{ finish(row_of_query, "col", "sums[i][j] * (1 / total)") }}
    }
  }
{% endblock %}
