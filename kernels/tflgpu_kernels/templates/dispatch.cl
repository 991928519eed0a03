{# The one entry point of a dispatched program. `dispatch.py` explains the table and the board. #}
#ifdef END_OF_FUNCTIONS
END_OF_FUNCTIONS
#endif
#define ARGUMENT(i) (__global void *)(buffers[command[4 + 2 * i]] + command[5 + 2 * i]), 0

#if defined(__clang__) && defined(__x86_64__)
#define PEEK(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define ADD(p, n) __atomic_add_fetch(p, n, __ATOMIC_ACQ_REL)
#define CLAIM(p, ticket) __sync_bool_compare_and_swap(p, ticket, ticket + 1)
#define CLEAR(p) __atomic_store_n(p, 0, __ATOMIC_RELAXED)
#define PUBLISH(p, n) __atomic_store_n(p, n, __ATOMIC_RELEASE)
#define CYCLES() __builtin_readcyclecounter()

// A long wait suggests that the worker it waits for has no core, so this one offers its own: sched_yield.
static void relax(const uint spins) {
  __builtin_ia32_pause();
#ifdef __linux__
  long call = 24;
  if (spins >= {{ spins }}) __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
#endif
}

// It counts pauses, since a loop on the cycle counter crashes the compiler of PoCL 3.0.
static bool rings(__global int *bell, const int ticket) {
  for (int spins = 0; spins < {{ standby }}; ++spins) {
    if (PEEK(bell) != ticket) return true;
    relax(0);
  }
  return false;
}
#else
// For checkers only: OpenCL 1.2's atomics do not promise that one work-group sees another's results.
#define PEEK(p) atomic_add(p, 0)
#define ADD(p, n) (atomic_add(p, n) + (n))
#define CLAIM(p, ticket) (atomic_cmpxchg(p, ticket, ticket + 1) == ticket)
#define CLEAR(p) atomic_xchg(p, 0)
#define PUBLISH(p, n) atomic_xchg(p, n)
#define CYCLES() 0
#define rings(bell, ticket) false
#define relax(spins)
#endif

static void copy_bytes(__global const uchar *from, int from_at, __global uchar *to, int to_at, int count) {
  int i = 0;
  for (; i + 16 <= count; i += 16) STORE(uchar, 16, to + i, LOAD(uchar, 16, from + i));
  for (; i < count; ++i) to[i] = from[i];
}

static __attribute__((noinline)) void run(__global char **buffers, __global const int *command, const uint item) {
  const uint id0 = item % command[2], id1 = item / command[2] % command[3], id2 = item / command[2] / command[3];
  switch (command[1]) {
    case {{ copy }}: copy_bytes(ARGUMENT(0), ARGUMENT(1), command[2]); break;
{% for name, arguments in functions %}
    case {{ loop.index0 }}: {{ name }}({% for i in range(arguments) %}ARGUMENT({{ i }}), {% endfor %}id0, id1, id2); break;
{% endfor %}
  }
}

static void work(__global const int *table, __global int *board, __global ulong *clock,
    __global char **buffers, const int groups) {
  __global int *arrived = board, *left = board + 1, *done = board + {{ line }}, *claimed = board + {{ 4 * line }};
  const int me = ADD(arrived, 1) - 1;
  if (me == 0) clock[0] = CYCLES();
  for (int phase = 0, base = 0; me < {{ workers }} && phase < table[0]; ++phase) {
    __global const int *entry = table + 1 + 3 * phase;
    const int items = entry[2], share = (items + {{ workers - 1 }}) / {{ workers }}, end = base + share;
    int finished = 0;
    for (int other = 0; other < {{ workers }}; ++other) {
      const int owner = (me + other) % {{ workers }};
      __global int *next = claimed + owner * {{ line }};
      for (int ticket = PEEK(next); ticket < end; ticket = PEEK(next)) {
        if (!CLAIM(next, ticket)) continue;
        const int item = owner * share + ticket - base;
        for (int at = entry[0]; item < items && at < entry[1]; at += table[at]) run(buffers, table + at, item);
        ++finished;
      }
    }
    base = end;
    if (finished && ADD(done, finished) == end * {{ workers }}) clock[phase + 1] = CYCLES();
    for (uint spins = 0; PEEK(done) < end * {{ workers }}; ++spins) relax(spins);
  }
  if (ADD(left, 1) == groups) {
    CLEAR(arrived), CLEAR(left), CLEAR(done);
    for (int owner = 0; owner < {{ workers }}; ++owner) CLEAR(claimed + owner * {{ line }});
  }
}

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void dispatch(__global const int *table, __global int *board, __global ulong *clock
    {%- for i in range(buffers) %}, __global char *buffer{{ i }}{% endfor %}) {
  __global char *buffers[] = { {%- for i in range(buffers) %}buffer{{ i }}, {% endfor -%} };
  __global int *bell = board + {{ bell }}, *served = board + {{ served }};
  const int groups = get_global_size(0);
  int ticket;
  do {
    ticket = PEEK(bell);
    work(table, board, clock, buffers, groups);
    if (groups > 1 || ticket == PEEK(served)) break;
    PUBLISH(served, ticket);
  } while (rings(bell, ticket));
}
