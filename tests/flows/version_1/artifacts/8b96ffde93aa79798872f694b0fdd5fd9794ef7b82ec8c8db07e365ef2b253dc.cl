#define ENTRY(x, y, z) static __attribute__((noinline))
#define WORK_ITEM , const uint id0, const uint id1, const uint id2
#define GLOBAL_ID(axis) id##axis

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define WITHIN(position, extent) ((uint)(position) < (uint)(extent))

#define LOAD_ALIGNED(T, N, p) (*(__global const T##N *)(p))
#define STORE_ALIGNED(T, N, p, v) (*(__global T##N *)(p) = (v))

#if 1 && defined(__clang__)
// PoCL calls its built-in functions without inlining them, which spills every live vector register.
#define UNALIGNED(T, N) typedef T##N unaligned_##T##N __attribute__((aligned(sizeof(T))));
#define UNALIGNED_ALL(T) UNALIGNED(T, 2) UNALIGNED(T, 4) UNALIGNED(T, 8) UNALIGNED(T, 16)
UNALIGNED_ALL(float) UNALIGNED_ALL(long) UNALIGNED_ALL(int) UNALIGNED_ALL(uint)
UNALIGNED_ALL(short) UNALIGNED_ALL(ushort) UNALIGNED_ALL(char) UNALIGNED_ALL(uchar)
#define LOAD(T, N, p) (*(__global const unaligned_##T##N *)(p))
#define STORE(T, N, p, v) (*(__global unaligned_##T##N *)(p) = (v))
#define CONVERT(T, v) __builtin_convertvector(v, T)
#define OVERLOAD static inline __attribute__((always_inline, overloadable))
// Splits x into n ln 2 + r, and gives exp(r) - 1. Adding 1.5 * 2^23 leaves n in the low bits.
OVERLOAD float exp_fraction(const float x, int *n) {
  const float shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  *n = __builtin_astype(shifted, int) - 0x4B400000;
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}
OVERLOAD float two_to(const int n) { return __builtin_astype((n + 127) << 23, float); }
OVERLOAD float EXP(const float x) {
  int n;
  const float fraction = exp_fraction(x < -104.0f ? (float)(-104.0f) : x > 89.0f ? (float)89.0f : x, &n);
  return (fraction + 1.0f) * two_to(n >> 1) * two_to(n - (n >> 1));
}
OVERLOAD float TANH(const float x) {
  int n;
  const float fraction = exp_fraction(2.0f * (x < -9.1f ? (float)(-9.1f) : x > 9.1f ? (float)9.1f : x), &n);
  const float less_one = fraction * two_to(n) + (two_to(n) - 1.0f);
  return less_one / (less_one + 2.0f);
}
// Splits x into n ln 2 + r, and gives exp(r) - 1. Adding 1.5 * 2^23 leaves n in the low bits.
OVERLOAD float2 exp_fraction(const float2 x, int2 *n) {
  const float2 shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const float2 r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  *n = __builtin_astype(shifted, int2) - 0x4B400000;
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}
OVERLOAD float2 two_to(const int2 n) { return __builtin_astype((n + 127) << 23, float2); }
OVERLOAD float2 EXP(const float2 x) {
  int2 n;
  const float2 fraction = exp_fraction(x < -104.0f ? (float2)(-104.0f) : x > 89.0f ? (float2)89.0f : x, &n);
  return (fraction + 1.0f) * two_to(n >> 1) * two_to(n - (n >> 1));
}
OVERLOAD float2 TANH(const float2 x) {
  int2 n;
  const float2 fraction = exp_fraction(2.0f * (x < -9.1f ? (float2)(-9.1f) : x > 9.1f ? (float2)9.1f : x), &n);
  const float2 less_one = fraction * two_to(n) + (two_to(n) - 1.0f);
  return less_one / (less_one + 2.0f);
}
// Splits x into n ln 2 + r, and gives exp(r) - 1. Adding 1.5 * 2^23 leaves n in the low bits.
OVERLOAD float4 exp_fraction(const float4 x, int4 *n) {
  const float4 shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const float4 r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  *n = __builtin_astype(shifted, int4) - 0x4B400000;
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}
OVERLOAD float4 two_to(const int4 n) { return __builtin_astype((n + 127) << 23, float4); }
OVERLOAD float4 EXP(const float4 x) {
  int4 n;
  const float4 fraction = exp_fraction(x < -104.0f ? (float4)(-104.0f) : x > 89.0f ? (float4)89.0f : x, &n);
  return (fraction + 1.0f) * two_to(n >> 1) * two_to(n - (n >> 1));
}
OVERLOAD float4 TANH(const float4 x) {
  int4 n;
  const float4 fraction = exp_fraction(2.0f * (x < -9.1f ? (float4)(-9.1f) : x > 9.1f ? (float4)9.1f : x), &n);
  const float4 less_one = fraction * two_to(n) + (two_to(n) - 1.0f);
  return less_one / (less_one + 2.0f);
}
// Splits x into n ln 2 + r, and gives exp(r) - 1. Adding 1.5 * 2^23 leaves n in the low bits.
OVERLOAD float8 exp_fraction(const float8 x, int8 *n) {
  const float8 shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const float8 r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  *n = __builtin_astype(shifted, int8) - 0x4B400000;
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}
OVERLOAD float8 two_to(const int8 n) { return __builtin_astype((n + 127) << 23, float8); }
OVERLOAD float8 EXP(const float8 x) {
  int8 n;
  const float8 fraction = exp_fraction(x < -104.0f ? (float8)(-104.0f) : x > 89.0f ? (float8)89.0f : x, &n);
  return (fraction + 1.0f) * two_to(n >> 1) * two_to(n - (n >> 1));
}
OVERLOAD float8 TANH(const float8 x) {
  int8 n;
  const float8 fraction = exp_fraction(2.0f * (x < -9.1f ? (float8)(-9.1f) : x > 9.1f ? (float8)9.1f : x), &n);
  const float8 less_one = fraction * two_to(n) + (two_to(n) - 1.0f);
  return less_one / (less_one + 2.0f);
}
// Splits x into n ln 2 + r, and gives exp(r) - 1. Adding 1.5 * 2^23 leaves n in the low bits.
OVERLOAD float16 exp_fraction(const float16 x, int16 *n) {
  const float16 shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const float16 r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  *n = __builtin_astype(shifted, int16) - 0x4B400000;
  return r + r * r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040))))));
}
OVERLOAD float16 two_to(const int16 n) { return __builtin_astype((n + 127) << 23, float16); }
OVERLOAD float16 EXP(const float16 x) {
  int16 n;
  const float16 fraction = exp_fraction(x < -104.0f ? (float16)(-104.0f) : x > 89.0f ? (float16)89.0f : x, &n);
  return (fraction + 1.0f) * two_to(n >> 1) * two_to(n - (n >> 1));
}
OVERLOAD float16 TANH(const float16 x) {
  int16 n;
  const float16 fraction = exp_fraction(2.0f * (x < -9.1f ? (float16)(-9.1f) : x > 9.1f ? (float16)9.1f : x), &n);
  const float16 less_one = fraction * two_to(n) + (two_to(n) - 1.0f);
  return less_one / (less_one + 2.0f);
}
#else
#define LOAD(T, N, p) vload##N(0, p)
#define STORE(T, N, p, v) vstore##N(v, 0, p)
#define CONVERT(T, v) convert_##T(v)
#define EXP exp
#define TANH tanh
#endif

#if 1 && defined(__clang__) && defined(__F16C__)
#define LOAD_HALF8(function, p) __builtin_ia32_vcvtph2ps256(LOAD(short, 8, p))
#define STORE_HALF8(function, p, v) STORE(short, 8, p, __builtin_ia32_vcvtps2ph256(v, 0))
#define LOAD_HALF1(function, p) __builtin_load_halff(p)
#else
#define LOAD_HALF8(function, p) function(0, p)
#define STORE_HALF8(function, p, v) function(v, 0, p)
#define LOAD_HALF1 LOAD_HALF8
#endif

static inline __attribute__((always_inline)) void map_0_finish(
    __global const float *in0,
    __global const float *in1,
    __global float *out, const int row, const int col) {
  const float8 v0 = LOAD_ALIGNED(float, 8, in0 + (col));
  const float8 v1 = (float8)(in1[0]);
  const float8 v2 = v0 * v1;
  STORE_ALIGNED(float, 8, out + (col), v2);
}

ENTRY(1, 1, 1)
void map_0(
    __global const float *restrict in0, const int in0_at,
    __global const float *restrict in1, const int in1_at,
    __global float *restrict out, const int out_at WORK_ITEM) {
  in0 += in0_at;
  in1 += in1_at;
  out += out_at;
  const int first_row = GLOBAL_ID(1) * 1;
  const int first_vector = 0;
  for (int row = first_row; row < MIN(first_row + 1, 1); ++row) {
    #pragma unroll 1
    for (int v = first_vector; v < MIN(first_vector + 2, 2); ++v) {
      const int col = v * 8;
      map_0_finish(in0, in1, out, row, col);
    }
  }
}

#define PEEK(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define ADD(p, n) __atomic_add_fetch(p, n, __ATOMIC_ACQ_REL)
#define ARGUMENT(i) (__global void *)(buffers[command[4 + 2 * i]] + command[5 + 2 * i]), 0

// A long wait suggests that the worker it waits for has no core, so this one offers its own: sched_yield.
static void relax(const uint spins) {
  __builtin_ia32_pause();
#ifdef __linux__
  long call = 24;
  if (spins >= 1024) __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
#endif
}

static void copy_bytes(__global const uchar *from, int from_at, __global uchar *to, int to_at, int count) {
  int i = 0;
  for (; i + 16 <= count; i += 16) STORE(uchar, 16, to + i, LOAD(uchar, 16, from + i));
  for (; i < count; ++i) to[i] = from[i];
}

static __attribute__((noinline)) void run(__global char **buffers, __global const int *command, const uint item) {
  const uint id0 = item % command[2], id1 = item / command[2] % command[3], id2 = item / command[2] / command[3];
  switch (command[1]) {
    case -1: copy_bytes(ARGUMENT(0), ARGUMENT(1), command[2]); break;
    case 0: map_0(ARGUMENT(0), ARGUMENT(1), ARGUMENT(2), id0, id1, id2); break;
  }
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void dispatch(__global const int *table, __global int *board, __global ulong *clock, __global char *buffer0, __global char *buffer1, __global char *buffer2, __global char *buffer3, __global char *buffer4, __global char *buffer5, __global char *buffer6, __global char *buffer7, __global char *buffer8, __global char *buffer9, __global char *buffer10, __global char *buffer11, __global char *buffer12, __global char *buffer13, __global char *buffer14, __global char *buffer15, __global char *buffer16, __global char *buffer17, __global char *buffer18, __global char *buffer19, __global char *buffer20, __global char *buffer21, __global char *buffer22, __global char *buffer23, __global char *buffer24, __global char *buffer25, __global char *buffer26, __global char *buffer27, __global char *buffer28, __global char *buffer29, __global char *buffer30, __global char *buffer31, __global char *buffer32, __global char *buffer33, __global char *buffer34, __global char *buffer35, __global char *buffer36, __global char *buffer37, __global char *buffer38, __global char *buffer39, __global char *buffer40, __global char *buffer41, __global char *buffer42, __global char *buffer43, __global char *buffer44, __global char *buffer45, __global char *buffer46, __global char *buffer47) {
  __global char *buffers[] = {buffer0, buffer1, buffer2, buffer3, buffer4, buffer5, buffer6, buffer7, buffer8, buffer9, buffer10, buffer11, buffer12, buffer13, buffer14, buffer15, buffer16, buffer17, buffer18, buffer19, buffer20, buffer21, buffer22, buffer23, buffer24, buffer25, buffer26, buffer27, buffer28, buffer29, buffer30, buffer31, buffer32, buffer33, buffer34, buffer35, buffer36, buffer37, buffer38, buffer39, buffer40, buffer41, buffer42, buffer43, buffer44, buffer45, buffer46, buffer47, };
  __global int *arrived = board, *left = board + 1, *done = board + 32, *claimed = board + 64;
  const int me = ADD(arrived, 1) - 1;
  if (me == 0) clock[0] = __builtin_readcyclecounter();
  for (int phase = 0, base = 0; me < 2 && phase < table[0]; ++phase) {
    __global const int *entry = table + 1 + 3 * phase;
    const int items = entry[2], share = (items + 1) / 2, end = base + share;
    int finished = 0;
    for (int other = 0; other < 2; ++other) {
      const int owner = (me + other) % 2;
      __global int *next = claimed + owner * 32;
      for (int ticket = PEEK(next); ticket < end; ticket = PEEK(next)) {
        if (!__sync_bool_compare_and_swap(next, ticket, ticket + 1)) continue;
        const int item = owner * share + ticket - base;
        for (int at = entry[0]; item < items && at < entry[1]; at += table[at]) run(buffers, table + at, item);
        ++finished;
      }
    }
    base = end;
    if (finished && ADD(done, finished) == end * 2) clock[phase + 1] = __builtin_readcyclecounter();
    for (uint spins = 0; PEEK(done) < end * 2; ++spins) relax(spins);
  }
  if (ADD(left, 1) == get_global_size(0)) {
    *arrived = *left = *done = 0;
    for (int owner = 0; owner < 2; ++owner) claimed[owner * 32] = 0;
  }
}
