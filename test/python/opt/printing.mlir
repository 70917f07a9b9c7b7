// RUN: rabbet-opt %s --mlir-print-op-generic | FileCheck %s --check-prefix=GENERIC
// RUN: rabbet-opt %s -mlir-print-op-generic=true --emit-bytecode=0 --verify-each=false \
// RUN:   | FileCheck %s --check-prefix=GENERIC
// GENERIC: "rabbet.exp"(%arg0)

// RUN: rabbet-opt %s --mlir-print-debuginfo --mlir-print-local-scope | FileCheck %s --check-prefix=LOC
// LOC: rabbet.exp {{.*}}printing.mlir":[[#]]:8)

// RUN: rabbet-opt %s --emit-bytecode | rabbet-opt -o %t && FileCheck %s --check-prefix=BYTES < %t
// BYTES: rabbet.exp %arg0

// RUN: rabbet-opt %s --cse --rabbet-simplify --mlir-print-ir-before-all --mlir-print-ir-after-all \
// RUN:   --mlir-print-ir-module-scope --mlir-timing-display=list \
// RUN:   --mlir-timing 2>&1 >/dev/null | FileCheck %s --check-prefix=DUMP
// DUMP: IR Dump Before {{.*}} (cse)
// DUMP: rabbet.exp
// DUMP-NEXT: rabbet.exp
// DUMP: IR Dump After {{.*}} (cse)
// DUMP: rabbet.exp
// DUMP-NEXT: rabbet.add
// DUMP: IR Dump Before Simplify (rabbet-simplify)
// DUMP: IR Dump After Simplify (rabbet-simplify)
// DUMP: Execution time report
// DUMP: %) cse
// DUMP-NEXT: %) rabbet-simplify

// RUN: rabbet-opt %s --cse --canonicalize --rabbet-simplify -o /dev/null \
// RUN:   --mlir-print-ir-after=cse,rabbet-simplify 2>&1 | FileCheck %s --check-prefix=SOME
// SOME: IR Dump After {{.*}} (cse)
// SOME-NOT: canonicalize
// SOME: IR Dump After {{.*}} (rabbet-simplify)

// RUN: rabbet-opt --show-dialects | FileCheck %s --check-prefix=DIALECTS
// DIALECTS: Available Dialects: {{.*}},linalg,{{.*}},rabbet,

// RUN: rabbet-opt --help | FileCheck %s --check-prefix=HELP
// HELP: --split-input-file
// HELP: --convert-rabbet-to-linalg
// HELP: --rabbet-lower-to-nvvm
// RUN: rabbet-opt --list-passes | FileCheck %s --check-prefix=LIST
// LIST: --rabbet-simplify
// LIST: --canonicalize

func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = rabbet.exp %x : tensor<2xf32>
  %1 = rabbet.exp %x : tensor<2xf32>
  %2 = rabbet.add %0, %1 : tensor<2xf32>
  return %2 : tensor<2xf32>
}
