{# A work-item copies the windows of a chunk of pixels to its stack, as `patches` of shorts or of unsigned
   bytes. For each block of filters it sums register tiles over those, and then finishes them in one loop. #}
{% extends "kernel.cl" %}
{% block body %}
{% set window = op.window %}
{% set out_height, out_width = window.output %}
{% set pixel_size = op.groups * op.channels %}
{% set element, per_word = ("uchar", 4) if quads else ("short", 2) %}
{% set pitch = words * per_word %}
{% set I = "int%d" % width %}
{% macro copy(source, start, count) %}
{% set n = [16, 8, 4, 2, 1] | select("le", count) | first %}
{% set bytes = "LOAD(%s, %d, from + c)" % (storage.x, n) if n > 1 else "from[c]" %}
{% set value = convert(bytes, storage.x, element, n) ~ (" - zero" if not quads else " ^ (uchar)128" if storage.x == "char" else "") %}
{
  __global const {{ storage.x }} *from = {{ source }};
  for (int v = 0; v < {{ count }}; v += {{ n }}) {
    const int c = {{ "MIN(v, %d)" % (count - n) if count % n else "v" }};
    {{ "STORE_PRIVATE(%s, %d, patch + %s + c, %s)" % (element, n, start, value) if n > 1 else "patch[%s + c] = %s" % (start, value) }};
  }
}
{%- endmacro %}
{% macro column(vector) -%}
MIN(MAX((block * {{ block }} + {{ vector }}) * {{ width }} - {{ -op.filters % width }}, 0), {{ op.filters - width }})
{%- endmacro %}
  {{ element }} patches[{{ chunk * pitch }}] __attribute__((aligned(64)));
  int sums[{{ chunk * block * width }}] __attribute__((aligned(64)));
  const int problem = {{ global_id(2) if op.groups * op.weight_sets > 1 else 0 }};
  const int group = (uint)problem % {{ op.groups }}, set = (uint)problem / {{ op.groups }};
  const int first_pixel = {{ global_id(chunk_axis) }} * {{ chunk }}, count = MIN({{ chunk }}, {{ op.pixels }} - first_pixel);
  const int first_row = set * {{ op.pixels }} + first_pixel;
  const short zero = x_zero[0], weight_zero = {{ "weights_zero[0]" if off_centre else 0 }};
  #pragma unroll 1
  for (int p = 0; p < (count + {{ strip - 1 }}) / {{ strip }} * {{ strip }}; ++p) {
    {{ element }} *patch = patches + p * {{ pitch }};
    const uint pixel = first_row + MIN(p, count - 1);
{% for c in range(op.depth, pitch) %}
    patch[{{ c }}] = 0;
{% endfor %}
{% if op.is_pointwise %}
    {{ copy("x + (pixel * %d + group * %d)" % (pixel_size, op.channels), 0, op.channels) | indent(4) }}
{% else %}
    const int line = pixel / {{ out_width }}, image = (uint)line / {{ out_height }};
    const int top = (line - image * {{ out_height }}) * {{ window.stride[0] }} - {{ window.before[0] }};
    const int left = ((int)pixel - line * {{ out_width }}) * {{ window.stride[1] }} - {{ window.before[1] }};
    const long corner = ((image * {{ op.height }} + top) * {{ op.width }} + left) * {{ pixel_size }} + group * {{ op.channels }};
{% set run = window.size[1] * op.channels %}
{% set line_size = window.dilation[0] * op.width * pixel_size %}
{% if window.dilation[1] == op.groups == 1 and op.channels < 32 %}
    if (top >= 0 && top < {{ op.height - (window.size[0] - 1) * window.dilation[0] }} && left >= 0 && left <= {{ op.width - window.size[1] }})
      for (int ky = 0; ky < {{ window.size[0] }}; ++ky) {{ copy("x + (corner + ky * %d)" % line_size, "ky * %d" % run, run) | indent(6) }}
    else
{% endif %}
    #pragma unroll 1
    for (int tap = 0; tap < {{ window.taps }}; ++tap) {
      const int ky = (uint)tap / {{ window.size[1] }}, dx = (tap - ky * {{ window.size[1] }}) * {{ window.dilation[1] }};
      const bool inside = WITHIN(top + ky * {{ window.dilation[0] }}, {{ op.height }}) && WITHIN(left + dx, {{ op.width }});
      {{ copy("inside ? x + (corner + ky * %d + dx * %d) : x_zero" % (line_size, pixel_size), "tap * %d" % op.channels, op.channels) | indent(6) }}
    }
{% endif %}
  }
  const int first_block = {{ global_id(1 - chunk_axis) }} * {{ blocks_per_item }};
  #pragma unroll 1
  for (int block = first_block; block < MIN(first_block + {{ blocks_per_item }}, {{ blocks }}); ++block) {
{% for j in range(block) %}
    const int col{{ j }} = group * {{ op.filters }} + {{ column(j) }};
{% if not packed %}
    __global const uchar *column{{ j }} = (__global const uchar *)weights + (set * {{ op.depth * op.groups * op.filters }} + col{{ j }});
{% elif by_vector %}
    __global const {{ storage.weights }} *column{{ j }} = weights + (problem * {{ vectors }} + MIN(block * {{ block }} + {{ j }}, {{ vectors - 1 }})) * {{ words * width }};
{% else %}
    __global const {{ storage.weights }} *column{{ j }} = weights + (problem * {{ blocks }} + block) * {{ words * block * width }} + {{ j * width }};
{% endif %}
{% endfor %}
    #pragma unroll 1
    for (int p = 0; p < count; p += {{ strip }}) {
      const {{ element }} *patch = patches + p * {{ pitch }};
{% for i in range(strip) %}
      {{ I }} {% for j in range(block) %}acc{{ i }}_{{ j }} = {{ "LOAD(int, %d, starts + (set * %d + col%d))" % (width, op.groups * op.filters, j) if quads else 0 }}{{ ", " if not loop.last }}{% endfor %}{{ ", excess%d = 0" % i if quads and off_centre }};
{% endfor %}
      #pragma unroll 1
      for (long word = 0; word < {{ words }}; ++word) {
{% for j in range(block) %}
{% set at = "column%d + word * %d" % (j, width if by_vector else block * width) %}
{% set row = op.groups * op.filters %}
{% if quads %}
        const {{ I }} w{{ j }} = LOAD_ALIGNED(int, {{ width }}, {{ at }});
{% elif packed %}
        const {{ I }} w{{ j }} = widen_char{{ width }}(LOAD_ALIGNED(short, {{ width }}, {{ at }}), weight_zero);
{% else %}
        const {{ I }} w{{ j }} = widen_{{ storage.weights }}{{ width }}(interleave{{ width }}(LOAD(uchar, {{ width }}, column{{ j }} + word * {{ 2 * row }}),
            LOAD(uchar, {{ width }}, column{{ j }} + {{ "MIN(2 * word + 1, %d)" % (op.depth - 1) if op.depth % 2 else "(2 * word + 1)" }} * {{ row }})), weight_zero);
{% endif %}
{% endfor %}
{% set dot = "dot_%s%d" % ("quads" if quads else "pairs", width) %}
{% for i in range(strip) %}
        const {{ I }} x{{ i }} = as_int(*(const {{ element }}{{ per_word }} *)(patch + word * {{ per_word }} + {{ i * pitch }}));
{% for j in range(block) %}
        acc{{ i }}_{{ j }} = {{ dot }}(acc{{ i }}_{{ j }}, x{{ i }}, w{{ j }});
{% endfor %}
{% if quads and off_centre %}
        excess{{ i }} = {{ dot }}(excess{{ i }}, x{{ i }}, ({{ I }})as_int((char4)((char)weight_zero)));
{% endif %}
{% endfor %}
      }
{% for i in range(strip) %}
{% for j in range(block) %}
      *({{ I }} *)(sums + (p + {{ i }}) * {{ block * width }} + {{ j * width }}) = acc{{ i }}_{{ j }}{{ " - excess%d" % i if quads and off_centre }};
{% endfor %}
{% endfor %}
    }
    #pragma unroll 1
    for (int j = 0; j < MIN({{ block }}, {{ vectors }} - block * {{ block }}); j += {{ lanes // width }}) {
      const int col = group * {{ op.filters }} + {{ column("j") }};
      #pragma unroll 1
      for (int p = 0; p < count; ++p)
        {{ finish("first_row + p", "col", "*(%s *)(sums + p * %d + j * %d)" % (vector, block * width, width)) }}
    }
  }
{% endblock %}
