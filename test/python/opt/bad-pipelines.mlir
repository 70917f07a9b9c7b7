// RUN: not rabbet-opt %s --no-such-pass 2>&1 | FileCheck %s --check-prefix=PASS
// PASS: rabbet-opt: error: --no-such-pass is neither a flag nor a pass

// RUN: not rabbet-opt %s --rabbet-lower=fast=1 2>&1 | FileCheck %s --check-prefix=OPTION
// OPTION: 'rabbet-lower' has no option 'fast': its options are arch, precision, shapes, to

// RUN: not rabbet-opt %s --rabbet-lower=shapes=n=x 2>&1 | FileCheck %s --check-prefix=VALUE
// VALUE: bad value 'n=x' for 'shapes' of 'rabbet-lower'

// RUN: not rabbet-opt %s -p 'builtin.module(func.func(rabbet-inline-calls))' 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ANCHOR
// ANCHOR: 'rabbet-inline-calls' runs on a whole module: move it out of 'func.func(...)'

// RUN: not rabbet-opt %s -p 'builtin.module(cse' 2>&1 | FileCheck %s --check-prefix=BRACKET
// BRACKET: unbalanced brackets

// RUN: not rabbet-opt %s -p 'builtin.module(cse)' --cse 2>&1 | FileCheck %s --check-prefix=BOTH
// BOTH: --cse cannot be combined with --pass-pipeline

// RUN: not rabbet-opt %t.missing 2>&1 | FileCheck %s --check-prefix=FILE
// FILE: rabbet-opt: error: {{.*}}.missing: No such file
