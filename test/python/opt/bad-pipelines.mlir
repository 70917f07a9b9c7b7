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

// RUN: not rabbet-opt %s --cse --mlir-print-ir-after=csee 2>&1 | FileCheck %s --check-prefix=DUMP
// DUMP: 'csee' is not a pass

// RUN: cp %s %t.onnx && not rabbet-opt %t.onnx 2>&1 | FileCheck %s --check-prefix=ONNX
// ONNX: is not MLIR: `rabbet compile {{.*}} --emit rabbet

// RUN: not rabbet-opt %s --load-pass-plugin=passes.so 2>&1 | FileCheck %s --check-prefix=LIBRARY
// LIBRARY: passes.so is not a .py file

// RUN: echo '1 / 0' > %t.py && not rabbet-opt %s --load-pass-plugin=%t.py 2>&1 \
// RUN:   | FileCheck %s --check-prefix=PLUGIN --implicit-check-not=Traceback
// PLUGIN: .py:1: the plugin failed: ZeroDivisionError
