{# A work-item takes one block of filter vectors over a chunk of tiles. A tile is a strip within one line. #}
{% extends "kernel.cl" %}
{% block body %}
{% set window = op.window %}
{% set out_height, out_width = window.output %}
{% set pixel_size = op.groups * op.channels %}
{% set weight_row = lanes if by_vector else block * lanes if packed else op.groups * op.filters %}
  const int first_tile = {{ global_id(chunk_axis) }} * {{ tiles_per_item }};
  const int block = {{ global_id(1 - chunk_axis) if blocks > 1 else 0 }};
  const int group = {{ global_id(2) if op.groups > 1 else 0 }};
{% for j in range(block) %}
  const int col{{ j }} = group * {{ op.filters }} +
      MIN(MAX((block * {{ block }} + {{ j }}) * {{ lanes }} - {{ -op.filters % lanes }}, 0), {{ op.filters - lanes }});
{% endfor %}
  #pragma unroll 1
  for (int tile = first_tile; tile < MIN(first_tile + {{ tiles_per_item }}, {{ tiles }}); ++tile) {
    const int line = (uint)tile / {{ strips }};
    const int image = (uint)line / {{ out_height }};
    const int first = (tile - line * {{ strips }}) * {{ strip }};
    const int ox = MIN(first, {{ out_width - strip }});
    const int set = {{ "image" if op.weights_per_image else 0 }};
{% if by_vector %}
    const int first_weight = (set * {{ op.groups }} + group) * {{ vectors * op.depth * lanes }};
{% for j in range(block) %}
    const int vector{{ j }} = MIN(block * {{ block }} + {{ j }}, {{ vectors - 1 }}) * {{ op.depth * lanes }};
{% endfor %}
{% elif packed %}
    const int first_weight = ((set * {{ op.groups }} + group) * {{ blocks }} + block) * {{ op.depth * weight_row }};
{% else %}
    const int first_weight = set * {{ op.depth * weight_row }};
{% endif %}
{% for i in range(strip) %}
    {{ vector }} {% for j in range(block) %}acc{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
    #pragma unroll 1
    for (int ky = 0; ky < {{ window.size[0] }}; ++ky) {
      const int iy = (line - image * {{ out_height }}) * {{ window.stride[0] }} + ky * {{ window.dilation[0] }} - {{ window.before[0] }};
{% if window.leaves(0, op.height) %}
      if (!WITHIN(iy, {{ op.height }})) continue;
{% endif %}
      #pragma unroll 1
      for (int kx = 0; kx < {{ window.size[1] }}; ++kx) {
        const int ix = ox * {{ window.stride[1] }} + kx * {{ window.dilation[1] }} - {{ window.before[1] }};
        const long at = ((image * {{ op.height }} + iy) * {{ op.width }} + ix) * {{ pixel_size }} + group * {{ op.channels }};
        __global const {{ storage.weights }} *tap =
            weights + first_weight + (ky * {{ window.size[1] }} + kx) * {{ op.channels * weight_row }};
{% for i in range(strip) %}
{% set address = "x + (at + %d)" % (i * window.stride[1] * pixel_size) %}
        __global const {{ storage.x }} *pixel{{ i }} =
            {{- " WITHIN(ix + %d, %d) ? %s : %s" % (i * window.stride[1], op.width, address, "zeros" if "zeros" in storage else "x_zero") if i in guarded else " " + address }};
{% endfor %}
{% if ahead %}
        const long next = first_weight + {{ op.depth * weight_row }} + (tile * {{ op.depth }} + (ky * {{ window.size[1] }} + kx) * {{ op.channels }}) * {{ ahead }};
{% endif %}
        #pragma unroll {{ unroll }}
        for (long c = 0; c < {{ op.channels }}; ++c) {
{% if ahead %}
          PREFETCH(weights + next + c * {{ ahead }});
{% endif %}
{% for j in range(block) %}
          const {{ vector }} w{{ j }} = {{ load_factor("weights", "c * %d + %s" % (weight_row, "vector%d" % j if by_vector else j * lanes if packed else "col%d" % j), aligned=packed, via="tap") }};
{% endfor %}
{% for i in range(strip) %}
          const {{ scalar }} x{{ i }} = {{ load_factor("x", "c", 1, via="pixel%d" % i) }};
{% for j in range(block) %}
          acc{{ i }}_{{ j }} += x{{ i }} * w{{ j }};
{% endfor %}
{% endfor %}
        }
      }
    }
{% for i in range(strip) %}
    {{ "if (ox == first) " if i < -out_width % strip else "" }}{
{% for j in range(block) %}
      {{ finish("line * %d + ox + %d" % (out_width, i), "col%d" % j, "acc%d_%d" % (i, j)) }}
{% endfor %}
    }
{% endfor %}
  }
{% endblock %}
