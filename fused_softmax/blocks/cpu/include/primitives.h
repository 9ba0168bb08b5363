// What every generated CPU kernel includes.
#pragma once
#include "amx.h"
#include "columns.h"
#include "functions.h"
#include "matmul.h"
#include "mmla.h"
#include "panels.h"
#include "rows.h"
#include "staging.h"
#include "thin_amx.h"
#include "thin_matmul.h"

// Generated code calls these by the C library's names. g++ can vectorise ours.
#define exp2f(x) exp2_scaled<float>(x, 1)
#define exp(x) exp_of(x)
#define expf(x) exp_of(x)
#define logf(x) log_of<float>(x)
#define log1pf(x) log1p_of(x)
#define powf(x, y) pow_of(x, y)
#define tanhf(x) tanh_of(x)

// A thread-local array. Hiding the pointer's origin stops g++ from looking it up again in inner loops.
#ifdef __SANITIZE_ADDRESS__  // which does not watch thread-local arrays
#define SCRATCH(Type, name, size) alignas(64) Type name[size]
#else
#define SCRATCH(Type, name, size)                                \
  alignas(64) static thread_local Type name##_storage[size];     \
  Type* __restrict name = name##_storage;                        \
  asm("" : "+r"(name))
#endif

// One argument of a call, as runtime/launching/cpu.py packs it.
union Word {
  int64_t integer;
  double real;
};
