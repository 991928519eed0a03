{% if in_half %}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
{% endif %}
{% if dispatched %}
#define ENTRY(x, y, z) static __attribute__((noinline))
#define WORK_ITEM , const uint id0, const uint id1, const uint id2
#define GLOBAL_ID(axis) id##axis
{% else %}
#define ENTRY(x, y, z) __kernel __attribute__((reqd_work_group_size(x, y, z)))
#define WORK_ITEM
#define GLOBAL_ID(axis) get_global_id(axis)
{% endif %}

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define WITHIN(position, extent) ((uint)(position) < (uint)(extent))

#define LOAD_ALIGNED(T, N, p) (*(__global const T##N *)(p))
#define STORE_ALIGNED(T, N, p, v) (*(__global T##N *)(p) = (v))

#if {{ is_cpu | int }} && defined(__clang__)
// PoCL calls its built-in functions without inlining them, which spills every live vector register.
#define UNALIGNED(T, N) typedef T##N unaligned_##T##N __attribute__((aligned(sizeof(T))));
#define UNALIGNED_ALL(T) UNALIGNED(T, 2) UNALIGNED(T, 4) UNALIGNED(T, 8) UNALIGNED(T, 16)
UNALIGNED_ALL(float) UNALIGNED_ALL(long) UNALIGNED_ALL(int) UNALIGNED_ALL(uint)
UNALIGNED_ALL(short) UNALIGNED_ALL(ushort) UNALIGNED_ALL(char) UNALIGNED_ALL(uchar)
#define LOAD(T, N, p) (*(__global const unaligned_##T##N *)(p))
#define STORE(T, N, p, v) (*(__global unaligned_##T##N *)(p) = (v))
#define CONVERT(T, v) __builtin_convertvector(v, T)
{% include "inline_math.cl" %}
#else
#define LOAD(T, N, p) vload##N(0, p)
#define STORE(T, N, p, v) vstore##N(v, 0, p)
#define CONVERT(T, v) convert_##T(v)
#define EXP exp
#define TANH tanh
#endif

#if {{ is_cpu | int }} && defined(__clang__) && defined(__F16C__)
#define LOAD_HALF8(function, p) __builtin_ia32_vcvtph2ps256(LOAD(short, 8, p))
#define STORE_HALF8(function, p, v) STORE(short, 8, p, __builtin_ia32_vcvtps2ph256(v, 0))
#define LOAD_HALF1(function, p) __builtin_load_halff(p)
#else
#define LOAD_HALF8(function, p) function(0, p)
#define STORE_HALF8(function, p, v) function(v, 0, p)
#define LOAD_HALF1 LOAD_HALF8
#endif
