// RUN: not rabbet-opt %s --load-pass-plugin=%S/Inputs/faulty_plugin.py \
// RUN:   -p 'builtin.module(cse, func.func(keep-result))' --mlir-print-ir-after-failure \
// RUN:   --mlir-pass-pipeline-crash-reproducer=%t.mlir 2>&1 | FileCheck %s --check-prefixes=DUMP,CHECK,SAVED
// RUN: not rabbet-opt --run-reproducer %t.mlir 2>&1 | FileCheck %s --implicit-check-not=replay

// DUMP-NOT: IR Dump
// DUMP: IR Dump After Pattern Failed (keep-result)
// DUMP: rabbet.exp
// CHECK: error: the pass 'keep-result' failed: {{.*}} returned the op's own result
// SAVED: To replay the failure: rabbet-opt --run-reproducer {{.*}}.mlir
func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = rabbet.exp %x : tensor<2xf32>
  return %0 : tensor<2xf32>
}
