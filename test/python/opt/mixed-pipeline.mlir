// Our passes and upstream's mix in one pipeline, nested and with options, or as flags.
//
// RUN: rabbet-opt %s --pass-pipeline='builtin.module(rabbet-specialize-shapes{shapes=n=4,"a b"=2}, \
// RUN:   func.func(convert-rabbet-to-linalg, canonicalize{top-down=true}, cse))' | FileCheck %s
// RUN: rabbet-opt %s --rabbet-specialize-shapes='shapes={n=4,"a b"=2}' -convert-rabbet-to-linalg \
// RUN:   --canonicalize=top-down=true --cse | FileCheck %s

// CHECK-LABEL: func.func @main(%arg0: tensor<4x2xf32>)
// CHECK: math.exp
// CHECK-NOT: math.exp
// CHECK: arith.addf
!t = tensor<?x?xf32, #rabbet.shape<[n, "a b"]>>
func.func @main(%x: !t) -> !t {
  %0 = rabbet.exp %x : !t
  %1 = rabbet.exp %x : !t
  %2 = rabbet.add %0, %1 : !t
  return %2 : !t
}
