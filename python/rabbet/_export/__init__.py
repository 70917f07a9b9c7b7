"""Makes a program into a C library. Its fixed part is runtime/export/, which model.h describes."""
