{# The frame of every kernel. A template fills `body`, and hands each vector it computes to `finish`. #}
static inline __attribute__((always_inline)) void {{ name }}_finish(
{% for pointer in epilogue.pointers %}
    __global const {{ storage[pointer] }} *{{ pointer }},
{% endfor %}
    __global {{ storage.out }} *out, const int row, const int col
    {%- if epilogue.head_type %}, const {{ epilogue.head_type }} head{% endif %}) {
{% for statement in statements %}
  {{ statement }}
{% endfor %}
}

{% if staged %}
{# A GPU may read a restricted pointer through a cache that does not see the stages before. #}
static __attribute__(({{ "noinline" if is_cpu else "always_inline" }})) void {{ name }}(
{% for pointer, type in storage.items() %}
    __global {{ "" if loop.last else "const " }}{{ type }} *{{ "restrict " if is_cpu }}{{ pointer }},
{% endfor %}
    {% for axis in range(local_size | length) %}const uint id{{ axis }}{{ ") {" if loop.last else ", " }}{% endfor %}

{% else %}
ENTRY({{ (local_size + (1, 1))[:3] | join(", ") }})
void {{ name }}(
{% for pointer, type in storage.items() %}
    __global {{ "" if loop.last else "const " }}{{ type }} *restrict {{ pointer }}, const int {{ pointer }}_at{{ " WORK_ITEM) {" if loop.last else "," }}
{% endfor %}
{% for pointer in storage %}
  {{ pointer }} += {{ pointer }}_at;
{% endfor %}
{% endif %}
{% block body %}{% endblock %}
}
