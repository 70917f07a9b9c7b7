// A call's random keys, which are those of rabbet_runtime/seeds.py: BLAKE2b (RFC 7693) of a tuple.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "model.h"

static const uint64_t IV[8] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                               0xa54ff53a5f1d36f1, 0x510e527fade682d1, 0x9b05688c2b3e6c1f,
                               0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};
// The order in which each round takes the message's words, from the highest digit.
static const uint64_t SIGMA[10] = {0x0123456789abcdef, 0xea489fd61c02b753, 0xb8c052fdae367194,
                                   0x7931dcbe265a40f8, 0x905724afe1bc683d, 0x2c6a0b834d75fe19,
                                   0xc51fed4a0763928b, 0xdb7ec13950f4862a, 0x6fe9b308c2d714a5,
                                   0xa2847615fb9e3cd0};

static uint64_t rotated(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }

// The 8-byte hash of a text that fits in one block.
static uint64_t digest(const char *text) {
  uint64_t message[16] = {0}, v[16], first = IV[0] ^ 0x01010008;
  memcpy(message, text, strlen(text));
  memcpy(v, IV, sizeof IV), memcpy(v + 8, IV, sizeof IV);
  v[0] = first, v[12] ^= strlen(text), v[14] = ~v[14];
  for (int round = 0; round < 12; round++)
    for (int step = 0; step < 16; step++) { // Each of four columns, then diagonals, takes two.
      int lane = step / 2 % 4, slant = step / 8;
      uint64_t *a = v + lane, *b = v + 4 + (lane + slant) % 4;
      uint64_t *c = v + 8 + (lane + 2 * slant) % 4, *d = v + 12 + (lane + 3 * slant) % 4;
      *a += *b + message[SIGMA[round % 10] >> (60 - 4 * step) & 15];
      *d = rotated(*d ^ *a, step % 2 ? 16 : 32);
      *c += *d;
      *b = rotated(*b ^ *c, step % 2 ? 63 : 24);
    }
  return first ^ v[0] ^ v[8];
}

void draw_keys(struct context *c) {
  char text[64];
  snprintf(text, sizeof text, "(%" PRId64 ", %" PRIu64 ")", c->seed, c->calls);
  if (c->is_seeded)
    c->keys[0] = digest(text);
  else if (getrandom(c->keys, sizeof *c->keys, 0) != sizeof *c->keys)
    fail(c, "the system gives no random bytes; give the context a seed");
  snprintf(text, sizeof text, "(%" PRIu64 ",)", c->calls);
  c->keys[1] = digest(text);
  int64_t last = c->program->group_count + c->program->input_count;
  c->sized[last].shape[0] = 2;
  c->registers[c->program->sized[last].position] = (int64_t)c->keys;
}
