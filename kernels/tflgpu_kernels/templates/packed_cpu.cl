{# A work-item takes bands of column vectors over strips of rows. A scale multiplies either the sums of its
   block, if there are registers for those or only one block, or else each weight. #}
{% extends "kernel.cl" %}
{% from "packed.cl" import column_start with context %}
{% block body %}
{% set scales_sums = strip <= 2 or op.blocks == 1 %}
{% set sums = "part" if scales_sums and op.blocks > 1 else "acc" %}
{# A step is left in the top bits of its word, since a mask is cheaper than a second shift. #}
{% set low = 32 - op.bits %}
{% set words_per_block = op.block // op.per_word %}
{# Load it where it is used: LLVM 14 takes a vector of halves apart to carry it past a loop. #}
{% macro scale(j) %}{{ load("scales", "blocks%d + block * %d" % (j, panel)) }} * 0x1p-{{ low }}f{% endmacro %}
{% macro zeros(stem) %}
{% for i in range(strip) %}
      {{ vector }} {% for j in range(width) %}{{ stem }}{{ i }}_{{ j }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endmacro %}
  const int first_band = {{ global_id(0) }} * {{ bands_per_item }}, first_strip = {{ global_id(1) }} * {{ strips_per_item }};
  const int set = {{ global_id(2) if op.batch > 1 else 0 }};
  #pragma unroll 1
  for (int band = first_band; band < MIN(first_band + {{ bands_per_item }}, {{ bands }}); ++band) {
{% for j in range(width) %}
    const int col{{ j }} = MIN((band * {{ width }} + {{ j }}) * {{ lanes }}, {{ op.columns - lanes }});
    const long words{{ j }} = {{ column_start("set * %d + col%d" % (op.columns, j), op.words) }};
    const long blocks{{ j }} = {{ column_start("set * %d + col%d" % (op.columns, j), op.blocks) }};
{% endfor %}
    #pragma unroll 1
    for (int strip = first_strip; strip < MIN(first_strip + {{ strips_per_item }}, {{ strips }}); ++strip) {
      const int wanted = set * {{ op.rows }} + strip * {{ strip }}, row = MIN(wanted, set * {{ op.rows }} + {{ op.rows - strip }});
{{ zeros("acc") -}}
      #pragma unroll 1
      for (long block = 0; block < {{ op.blocks }}; ++block) {
{% for j in range(width) %}
{% if not scales_sums %}
        const {{ vector }} scale{{ j }} = {{ scale(j) }};
{% endif %}
{% if op.has_zero_points %}
        const {{ vector }} zero{{ j }} = {{ load_factor("zero_points", "blocks%d + block * %d" % (j, panel)) }} * 0x1p{{ low }}f;
{% endif %}
{% endfor %}
{{ zeros(sums) if sums != "acc" -}}
        #pragma unroll 1
        for (long word = block * {{ words_per_block }}; word < (block + 1) * {{ words_per_block }}; ++word) {
          __global const {{ storage.x }} *inputs = x + (long)row * {{ op.depth }} + word * {{ op.per_word }};
{% for j in range(width) %}
          const int{{ lanes }} word{{ j }} = {{ load("weights", "words%d + word * %d" % (j, panel)) }};
{% if strips == 1 and j * lanes % panel == 0 %}
          PREFETCH(weights + words{{ j }} + word * {{ panel }} + {{ width * lanes * op.words }});
{% endif %}
{% endfor %}
{% for k in range(op.per_word) %}
          {
{% for j in range(width) %}
{% set raised = convert("word%d << %d & ~%d" % (j, low - k * op.bits, 2 ** low - 1), "int", "float", lanes) %}
            const {{ vector }} w{{ j }} = ({{ raised }}{{ " - zero%d" % j if op.has_zero_points }}){{ " * scale%d" % j if not scales_sums }};
{% endfor %}
{% for i in range(strip) %}
            const float x{{ i }} = {{ load("x", i * op.depth + k, 1, via="inputs") }};
{% for j in range(width) %}
            {{ sums }}{{ i }}_{{ j }} += x{{ i }} * w{{ j }};
{% endfor %}
{% endfor %}
          }
{% endfor %}
        }
{% for i in range(strip) if scales_sums %}
{% for j in range(width) %}
        acc{{ i }}_{{ j }} {{ "*=" if sums == "acc" else "+= part%d_%d *" % (i, j) }} ({{ scale(j) }});
{% endfor %}
{% endfor %}
      }
{% for i in range(strip) %}
      {{ "if (row == wanted) " if i < -op.rows % strip }}{
{% for j in range(width) %}
        {{ finish("row + %d" % i, "col%d" % j, "acc%d_%d" % (i, j)) }}
{% endfor %}
      }
{% endfor %}
    }
  }
{% endblock %}
