// Which instructions this CPU has, by LLVM's names for those that a program can need.
#include <string.h>

#include "model.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { YMM = 0x06, ZMM = 0xe6 }; // the registers that the operating system must also save

static const struct {
  const char *name;
  unsigned leaf, subleaf, word, bit, saved;
} FEATURES[] = {
    {"sse2", 1, 0, EDX, bit_SSE2, 0},
    {"sse3", 1, 0, ECX, bit_SSE3, 0},
    {"ssse3", 1, 0, ECX, bit_SSSE3, 0},
    {"sse4.1", 1, 0, ECX, bit_SSE4_1, 0},
    {"sse4.2", 1, 0, ECX, bit_SSE4_2, 0},
    {"popcnt", 1, 0, ECX, bit_POPCNT, 0},
    {"movbe", 1, 0, ECX, bit_MOVBE, 0},
    {"avx", 1, 0, ECX, bit_AVX, YMM},
    {"f16c", 1, 0, ECX, bit_F16C, YMM},
    {"fma", 1, 0, ECX, bit_FMA, YMM},
    {"lzcnt", 0x80000001, 0, ECX, 1u << 5, 0},
    {"bmi", 7, 0, EBX, bit_BMI, 0},
    {"bmi2", 7, 0, EBX, bit_BMI2, 0},
    {"avx2", 7, 0, EBX, bit_AVX2, YMM},
    {"avxvnni", 7, 1, EAX, 1u << 4, YMM},
    {"avx512f", 7, 0, EBX, bit_AVX512F, ZMM},
    {"avx512bw", 7, 0, EBX, bit_AVX512BW, ZMM},
    {"avx512cd", 7, 0, EBX, bit_AVX512CD, ZMM},
    {"avx512dq", 7, 0, EBX, bit_AVX512DQ, ZMM},
    {"avx512vl", 7, 0, EBX, bit_AVX512VL, ZMM},
    {"avx512vnni", 7, 0, ECX, 1u << 11, ZMM},
};

static bool has_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
  unsigned words[4];
  return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && words[word] & bit;
}

static bool saves(unsigned registers) {
  unsigned low = 0, high;
  if (registers && has_bit(1, 0, ECX, bit_OSXSAVE))
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & registers) == registers;
}

bool has_feature(const char *name) {
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; i++)
    if (strcmp(FEATURES[i].name, name) == 0)
      return has_bit(FEATURES[i].leaf, FEATURES[i].subleaf, FEATURES[i].word, FEATURES[i].bit) &&
             saves(FEATURES[i].saved);
  return false;
}

#else
#include <sys/auxv.h>

bool has_feature(const char *name) {
  return strcmp(name, "neon") == 0 ||
         (strcmp(name, "dotprod") == 0 && getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
}

#endif
